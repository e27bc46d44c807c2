"""The step time that a job can expect, from a few timed steps and the link's cost model."""

import time
from typing import NamedTuple

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of, shard_batch
from mpi_train.evaluation.evaluator import Evaluator
from mpi_train.parallel.link_model import Link, step_seconds
from mpi_train.parallel.world import World, own_world
from mpi_train.records import Floats, Integers
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.state import TrainingState
from mpi_train.step.status import Requests
from mpi_train.step.timer import StepTimer

TIMED_SECONDS = 5.0
MOST_TIMED_STEPS = 20
PLANNED_BATCHES = 200
SETTLED_UPDATES = 1024  # by when SOAP seldom searches for its axes


class Forecast(NamedTuple):
    """Seconds a step."""

    speeds: Floats  # [ranks], edges a second
    ideal: float  # if the ranks' speeds simply added up
    compute: float  # of the rank that finishes last, with the update
    exchange: float  # of one exchange, were none of it hidden
    step: float

    @property
    def efficiency(self) -> float:
        return self.ideal / self.step


def forecast(
    world: World,
    state: TrainingState,
    evaluator: Evaluator,
    options: StepOptions,
    train: Subset,
    batch_size: int,
    link: Link | None,
) -> Forecast:
    """Collective. It changes the state, which must be a spare one."""
    settings, (dataset, rows) = state.settings, train
    random, batch_size = np.random.RandomState(0), min(batch_size, len(rows))
    order = [random.choice(rows, batch_size) for _ in range(PLANNED_BATCHES)]
    # Every rank times shares of the usual size, all at once, as they would run.
    shares = [batch[:: world.size] for batch in order[: MOST_TIMED_STEPS + 1]]
    cost, seconds, updating = _time_steps(world, state, evaluator, options, train, shares)
    speeds, update = cost.sum() / seconds.sum(axis=0), np.median(updating, axis=0).max()
    # Ranks are never quite in step, and each step lasts as long as its slowest.
    jitter = (seconds * speeds).max(axis=1).sum() / cost.sum()

    weights = speeds if settings.balance == "speed" else np.ones(world.size)
    costs = [cost_of(dataset, batch) for batch in order]
    loads = np.array([np.bincount(shard_batch(c, weights), c, world.size) for c in costs])
    compute = jitter * (loads / speeds).max(axis=1).mean() + update
    ideal = loads.sum(axis=1).mean() / speeds.sum() + update / world.size

    value_size = 2 if settings.exchange_dtype == "bf16" else state.flat.weights.element_size()
    size = value_size * len(state.flat.weights)
    exchange = link.exchange_seconds(size, world.host_count) if link else 0.0
    # Only a rank's last pass yields final gradients.
    last_pass = min(
        compute, max(evaluator.passes.limit / 2, np.concatenate(costs).mean()) / speeds.max()
    )
    step = step_seconds(compute, exchange, settings.sync_every, len(state.flat.buckets), last_pass)
    return Forecast(speeds, ideal, compute, exchange, step)


def _time_steps(
    world: World,
    state: TrainingState,
    evaluator: Evaluator,
    options: StepOptions,
    train: Subset,
    shares: list[Integers],
) -> tuple[Floats, Floats, Floats]:
    """Each step's cost [steps], and the seconds [steps, ranks] of its gradient and its update."""
    timer, timings = StepTimer(evaluator.passes.device), list[Floats]()

    def time_one() -> Floats:
        before, start = timer.seconds["data"] + timer.seconds["compute"], time.perf_counter()
        next(steps)
        timer.device.synchronize()
        gradient = timer.seconds["data"] + timer.seconds["compute"] - before
        return np.array([gradient, time.perf_counter() - start - gradient])

    state.optimizer.updates = SETTLED_UPDATES
    with own_world() as alone:
        step = world.each(lambda: build_step(alone, state, train, evaluator, timer, options))
        steps = step.take(shares, Requests)
        world.each(time_one)  # it loads and compiles
        while len(timings) + 1 < len(shares) and sum(map(np.max, timings)) <= TIMED_SECONDS:
            timings.append(world.stack(world.each(time_one)))
    costs = [cost_of(train.dataset, rows).sum() for rows in shares[1 : len(timings) + 1]]
    seconds = np.array(timings)
    return np.array(costs, np.float64), seconds[:, :, 0], seconds[:, :, 1]
