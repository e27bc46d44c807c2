"""The step time that a job can expect, from a few timed steps and the link's cost model."""

import dataclasses
import math
import time
from typing import NamedTuple

import numpy as np

from mpi_train.config.resolved import Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.model.potential import Potential
from mpi_train.parallel.allreduce import length_of
from mpi_train.parallel.link import Link, LinkSettings, step_seconds
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Integers
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.startup.recipe.precision_trial import precision_after_trial
from mpi_train.startup.recipe.soap_settings import batch_growth
from mpi_train.startup.recipe.trial_step import SETTLED_UPDATES, search_seconds, trial_step
from mpi_train.step.build import StepOptions, pass_costs_on
from mpi_train.step.owners import choose_owners
from mpi_train.step.planning import divide_batch
from mpi_train.step.splitting import can_split
from mpi_train.step.synchronous import Requests

TIMED_SECONDS = 5.0
MOST_TIMED_STEPS = 20
UNTIMED_ROUNDS = 2  # of those steps, in which a card captures their graphs
PLANNED_BATCHES = 200


class Timing(NamedTuple):
    """What does not depend on the link. Seconds per step."""

    speeds: Floats  # [ranks], edges per second
    ideal: float  # if the ranks' speeds simply added up
    gradient: float  # of the rank that finishes last
    last_pass: float  # of that, since only it yields final gradients
    update: float  # of all parameters
    steps_per_epoch: int
    batch_growth: float  # where the optimizer adapts to it


class Forecast(NamedTuple):
    """Seconds per step."""

    compute: float  # of the rank that finishes last, with its part of the update
    exchange: float  # of one exchange, were none of it hidden
    step: float


class Forecaster:
    """Times steps on this job's ranks, and adds what a link costs. All methods are collective."""

    def __init__(
        self,
        world: World,
        device: Device,
        config: TrainConfig,
        options: StepOptions,
        model: Potential,
        train: Subset,
        recipe: Recipe | None = None,
    ) -> None:
        """`model` must be a spare one. A continued run has a `recipe` already."""
        self.world, self.train, self.config = world, train, config

        def build() -> None:
            self.evaluator = evaluator_on(device, model, config)
            chosen = precision_after_trial(options.precision, self.evaluator, train, config)
            self.options = options._replace(precision=chosen)
            # With a learning rate of 0, the timed steps cannot diverge.
            frozen = dataclasses.replace(recipe or choose_recipe(config, train), lr=0.0)
            self._step = trial_step(self.evaluator, train, config, self.options, recipe=frozen)

        world.each(build)
        self.state = self._step.state

    def time(self, batch_size: int, most_steps: int = MOST_TIMED_STEPS) -> Timing:
        world, (dataset, rows) = self.world, self.train
        random, batch_size = np.random.RandomState(0), min(batch_size, len(rows))
        order = [random.choice(rows, batch_size) for _ in range(PLANNED_BATCHES)]
        # Every rank times shares of the usual size, all at once, as they would run.
        shares = [batch[:: world.size] for batch in order[: most_steps + 1]]
        loads, seconds, updating = self._time_steps(shares)
        micro_batches = pass_costs_on(world, self.evaluator)
        costs = micro_batches.added_to(loads[:, None])  # [steps, ranks]
        speeds, update = costs.sum(axis=0) / seconds.sum(axis=0), updating.mean(axis=0).max()
        # Ranks are never quite in step, and each step lasts as long as its slowest.
        jitter = (loads * (seconds * speeds / costs).max(axis=1)).sum() / loads.sum()

        device, settings = self._step.device, self.state.settings
        may_split = can_split(world, device, self.evaluator.predictor, settings)
        weights = speeds if settings.balance == "speed" else np.ones(world.size)
        planned = [
            divide_batch(dataset, batch, weights, micro_batches, may_split).costs for batch in order
        ]
        gradient = jitter * (planned / speeds).max(axis=1).mean()
        sizes = cost_of(dataset, np.array(order))  # [batches, structures]
        alone = micro_batches.added_to(sizes.sum(axis=1)[:, None]).mean(axis=0) / speeds + update
        last_pass = max(micro_batches.limit.min() / 2, sizes.mean()) / speeds.max()
        return Timing(
            loads.sum() / seconds.sum(axis=0),
            ideal=1 / (1 / alone).sum(),
            gradient=gradient,
            last_pass=min(gradient, last_pass),
            update=update,
            steps_per_epoch=math.ceil(len(rows) / batch_size),
            batch_growth=batch_growth(
                dataclasses.replace(self.config, batch_size=batch_size), self.train
            ),
        )

    def expect(self, timing: Timing, link: Link | None, settings: LinkSettings) -> Forecast:
        world, flat = self.world, self.state.flat
        weights, rule = len(flat.weights), self.state.settings.optimizer
        pieces = choose_owners(world, flat, rule, settings, self.options.has_device_buffers)
        owned = max(world.all_gather(max(map(length_of, pieces), default=weights)))
        compute = timing.gradient + timing.update * owned / weights
        size = settings.size(weights, flat.weights.element_size())
        exchange = link.exchange_seconds(size, world.host_count) if link else 0.0
        # An epoch is a whole number of rounds.
        interval = timing.steps_per_epoch / math.ceil(timing.steps_per_epoch / settings.sync_every)
        step = step_seconds(compute, exchange, interval, len(flat.buckets), timing.last_pass)
        return Forecast(compute, exchange, step)

    def _time_steps(self, shares: list[Integers]) -> tuple[Floats, Floats, Floats]:
        """Each step's load [steps], and the seconds [steps, ranks] of its gradient and update."""
        world, state, device = self.world, self.state, self._step.device
        step, timer, timings = self._step, self._step.timer, list[Floats]()
        interval = state.optimizer.soap.search_interval

        def time_one() -> Floats:
            before, start = timer.seconds["data"] + timer.seconds["compute"], time.perf_counter()
            next(steps)
            # The searches are timed apart, so the count of updates never reaches the next one.
            state.optimizer.updates = SETTLED_UPDATES + len(timings) % max(interval // 2 - 1, 1)
            device.synchronize()
            gradient = timer.seconds["data"] + timer.seconds["compute"] - before
            return np.array([gradient, time.perf_counter() - start - gradient])

        def warm_up() -> None:
            state.optimizer.updates = SETTLED_UPDATES
            for _ in range(UNTIMED_ROUNDS if self.evaluator.micro_batches.capture.is_on else 0):
                list(step.take(shares, Requests))
                state.optimizer.updates = SETTLED_UPDATES
            time_one()  # it loads and compiles

        steps = step.take(shares, Requests)
        world.each(warm_up)
        while len(timings) + 1 < len(shares) and sum(map(np.max, timings)) <= TIMED_SECONDS:
            timings.append(world.stack(world.each(time_one)))
        search = world.stack(np.array(world.each(lambda: search_seconds(state.optimizer, device))))
        loads = [cost_of(self.train.dataset, rows).sum() for rows in shares[1 : len(timings) + 1]]
        gradient, update = np.array(timings).transpose(2, 0, 1)
        searching = search.ravel() / interval
        return np.array(loads, np.float64), gradient, update + searching
