"""What the plan is made from: a few timed steps on each host, and the link's speed."""

import contextlib
import copy
import dataclasses
from functools import partial

import numpy as np

from mpi_train.config.given import with_fallbacks
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of
from mpi_train.devices.device import Device
from mpi_train.errors import Diverged
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.model.potential import Potential
from mpi_train.optim.schedule import FIRST_PLAN
from mpi_train.parallel.codecs import codec_for
from mpi_train.parallel.link import measure_link
from mpi_train.parallel.world import World
from mpi_train.records import Integers
from mpi_train.startup.device_checks import require_working_device
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.startup.recipe.defaults import explained_batch_size, optimizer_of
from mpi_train.startup.recipe.plan import HostCosts, Measurements
from mpi_train.startup.recipe.precision_trial import precision_after_trial
from mpi_train.startup.recipe.soap_settings import LARGEST_GROWTH
from mpi_train.startup.recipe.trial_step import SETTLED_UPDATES, search_seconds, trial_step
from mpi_train.startup.sample import typical_batch
from mpi_train.step.build import StepOptions
from mpi_train.step.synchronous import Requests, Stepper

TIMED_STEPS, ENOUGH_SECONDS = 5, 0.3
CAPTURING_STEPS = 8  # in which a card captures the graphs of every kind of update


def measure_hosts(
    world: World,
    device: Device,
    config: TrainConfig,
    options: StepOptions,
    start: Potential,
    train: Subset,
) -> Measurements:
    """The same on every rank. Collective. Hosts are timed at once, as they would run."""
    link = measure_link(world)
    default = min(explained_batch_size(config, train)[0], len(train.rows))
    with world.freeing_groups():
        host = world.team(world.host_of_rank[world.rank])
        step = world.each(
            lambda: _step_on(host, device, config, options, start, train), in_teams=True
        )
        costs = world.each(lambda: _costs_of(host, step, train, default), in_teams=True)
    leaders = world.all_gather(costs if world.host.is_root else None)
    weights = step.state.flat.weights
    return Measurements(
        [own for own in leaders if own],
        link,
        has_cards=world.any(device.is_accelerator),
        frames=len(train.rows),
        edges=float(cost_of(*train).mean()),
        default_batch=default,
        epochs=config.epochs or FIRST_PLAN,
        weights=len(weights),
        itemsize=weights.element_size(),
        from_scratch=config.from_scratch,
    )


def _step_on(
    host: World,
    device: Device,
    config: TrainConfig,
    options: StepOptions,
    start: Potential,
    train: Subset,
) -> Stepper:
    """Collective in the host."""
    config = with_fallbacks(config, {"batch_size": None, "sync_every": 1, "exchange_dtype": "fp32"})
    evaluator = host.each(lambda: evaluator_on(device, copy.deepcopy(start), config))
    precision = host.each(
        lambda: precision_after_trial(options.precision, evaluator, train, config)
    )
    rule = optimizer_of(config)
    host.each(lambda: require_working_device(start, device, precision, config.backend, rule))
    # With a learning rate of 0, the timed steps cannot diverge.
    frozen = dataclasses.replace(choose_recipe(config, train), lr=0.0)
    return trial_step(evaluator, train, config, options._replace(precision=precision), host, frozen)


def _costs_of(host: World, step: Stepper, train: Subset, default: int) -> HostCosts:
    """From two batches, between which the host's own will lie. Collective in the host."""
    device, optimizer = step.device, step.state.optimizer
    has_cards = host.any(device.is_accelerator)
    sizes = (default, LARGEST_GROWTH * default) if has_cards else (1, max(default, 2))
    edges, gradients, updates = [], [], []
    for size in sizes:
        rows = typical_batch(train, size)
        untimed = CAPTURING_STEPS if has_cards else 1  # it compiles, and allocates
        gradient, update = _seconds_of_a_step(host, step, rows, untimed)
        edges.append(cost_of(train.dataset, rows).sum())
        gradients.append(gradient)
        updates.append(update)
    # Noise must not make either part negative.
    slope = (gradients[1] - gradients[0]) / (edges[1] - edges[0])
    per_edge = float(np.clip(slope, 0, gradients[1] / edges[1]))
    # A card's search for axes runs beside its steps.
    searching = 0.0 if has_cards else search_seconds(optimizer, device)
    return HostCosts(
        fixed=float(gradients[1] - per_edge * edges[1]),
        per_edge=per_edge,
        update=updates[0] + searching / optimizer.soap.search_interval,
        round_end=_round_end_seconds(step),
    )


def _seconds_of_a_step(
    host: World, step: Stepper, rows: Integers, untimed: int
) -> tuple[float, float]:
    """Of its gradient and of its update. Collective in the host."""
    timer, totals, updates = step.timer, list[float](), list[float]()
    step.state.optimizer.updates = SETTLED_UPDATES  # so that no search for axes comes
    steps = step.take([rows] * (untimed + TIMED_STEPS), Requests)

    def take_one() -> None:
        with contextlib.suppress(Diverged):  # the run itself names a bad frame
            next(steps, None)

    for _ in range(untimed):
        take_one()
    while len(totals) < TIMED_STEPS and not host.any(sum(totals) > ENOUGH_SECONDS):
        before = timer.seconds["optimizer"]
        totals.append(step.device.seconds_of(take_one))
        updates.append(timer.seconds["optimizer"] - before)
    return float(np.median(np.subtract(totals, updates))), float(np.median(updates))


def _round_end_seconds(step: Stepper) -> float:
    """A round's change goes to the host and back, and is rounded twice."""
    weights = step.state.flat.weights

    def there_and_back(dtype: str) -> None:
        values = weights.to("cpu", copy=True)
        codec = codec_for(dtype, values.numpy().dtype)
        codec.decode(codec.encode(values.numpy()), len(values))
        values.to(weights.device)

    return 2 * step.device.seconds_of(partial(there_and_back, "int8"))
