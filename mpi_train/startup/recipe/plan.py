"""The plan: which hosts train, on what batch, and how they use the link. It measures nothing."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mpi_train.parallel.link import Link, exchange_bytes
from mpi_train.startup.recipe.defaults import FEWEST_STEPS_AN_EPOCH
from mpi_train.startup.recipe.soap_settings import LARGEST_GROWTH

PLANNED_OPTIONS = ("batch_size", "exchange_dtype", "sync_every")
# Of a fast link: the part of a step that sending a gradient takes, and the latency in seconds.
# Both are generous, since busy cores make a link look slower than it is.
FAST_LINK_PART, FAST_LINK_LATENCY = 0.15, 0.01
LIKE_SPEEDS = 2.5  # a host that is slower still would hold up every step
FEWEST_STEPS = 128  # of a run, if its batch grows to fill a card
ROUND_STEPS = (8, 12, 16, 24, 32, 48, 64, 128, 256)
# The epochs that one host's error takes grow by this part with each further default batch in a
# step. Data sets differ: docs/dev/plan.md has the range.
EPOCHS_PER_GROWTH, EPOCHS_PER_GROWTH_FROM_SCRATCH = 0.15, 0.6
PER_LOCAL_STEP = 1e-4  # of a round; a stop waits for its end, so it is not longer than pays
# Of gradients. A round's change is sent as int8: int4 has tripled the error of the energies.
EPOCHS_BY_DTYPE = {"fp32": 1.0, "bf16": 1.01, "int8": 1.1, "int4": 2.0}


class HostCosts(NamedTuple):
    """Of a step by all the ranks of one host, in seconds."""

    fixed: float  # of a gradient
    per_edge: float
    update: float = 0.0
    round_end: float = 0.0  # the host's own work in an exchange

    def step(self, edges: float) -> float:
        return self.fixed + self.per_edge * edges + self.update


class Measurements(NamedTuple):
    hosts: Sequence[HostCosts]  # the first has rank 0
    link: Link | None  # None for one host
    has_cards: bool
    frames: int
    edges: float  # of a mean frame, with its atoms
    default_batch: int
    epochs: int  # that the run expects
    weights: int
    itemsize: int = 4  # bytes
    from_scratch: bool = False

    @property
    def default_steps(self) -> list[float]:
        """Each host's seconds for the default batch."""
        return [host.step(self.default_batch * self.edges) for host in self.hosts]


class Given(NamedTuple):
    """What the plan must leave as it is."""

    batch_size: int | None = None
    exchange_dtype: str | None = None
    sync_every: int | None = None
    update_batch: int | None = None  # of a stored run, whose rate was chosen for it
    all_hosts: bool = False


class Plan(NamedTuple):
    hosts: tuple[int, ...]  # that train, as numbered in the job
    batch_size: int  # over all of them
    exchange_dtype: str = "fp32"
    sync_every: int = 1

    @property
    def is_local(self) -> bool:
        return self.sync_every > 1 and len(self.hosts) > 1

    @property
    def update_batch(self) -> int:
        """The frames of one update. With local steps, each host takes its own."""
        return max(round(self.batch_size / (len(self.hosts) if self.is_local else 1)), 1)


class Planned(NamedTuple):
    """A plan, with what a run keeps of its making."""

    plan: Plan
    names: Sequence[str] = ()  # of the job's hosts; none if the run is never planned
    speeds: Sequence[float] = ()  # of those that train, if they were timed
    epochs: float = 1.0  # as in Forecast


class Forecast(NamedTuple):
    epoch: float  # seconds of an epoch's steps
    epochs: float  # that the same error takes, over those of the default batch

    @property
    def seconds(self) -> float:
        """For as much as an epoch with the default batch learns."""
        return self.epoch * self.epochs


def choose_plan(measured: Measurements, given: Given) -> Plan:
    """The least time to the same error. Of equal plans, the one that changes least."""
    if keeps_the_result(measured):
        return plain_plan(len(measured.hosts), measured.frames, measured.default_batch, given)

    return min(_candidates(measured, given), key=lambda plan: forecast(measured, plan).seconds)


def plain_plan(hosts: int, frames: int, default_batch: int, given: Given) -> Plan:
    """What a run does without measurements."""
    size, sync_every = given.update_batch or default_batch, given.sync_every or 1
    if sync_every > 1:  # a whole batch for each host, as far as the data allows
        size = max(size, min(size * hosts, frames // FEWEST_STEPS_AN_EPOCH))
    dtype = given.exchange_dtype or "fp32"
    return Plan(tuple(range(hosts)), given.batch_size or size, dtype, sync_every)


def keeps_the_result(measured: Measurements) -> bool:
    """CPUs of similar speed on a fast link need no plan, and keep the result of one rank."""
    if measured.has_cards or measured.link is None:
        return not measured.has_cards
    steps = measured.default_steps
    sending = measured.weights * measured.itemsize / measured.link.bandwidth
    is_fast = sending <= FAST_LINK_PART * min(steps) and measured.link.latency <= FAST_LINK_LATENCY
    return is_fast and max(steps) <= LIKE_SPEEDS * min(steps)


def plain_exchange_seconds(measured: Measurements) -> float:
    return _exchange_seconds(measured, "fp32", len(measured.hosts))


def forecast_alone(measured: Measurements, given: Given) -> Forecast:
    """Of the fastest host, with its own plan."""
    fastest = measured.hosts[int(np.argmin(measured.default_steps))]
    alone = measured._replace(hosts=[fastest], link=None)
    return forecast(alone, choose_plan(alone, given))


def forecast(measured: Measurements, plan: Plan) -> Forecast:
    hosts = [measured.hosts[number] for number in plan.hosts]
    steps = math.ceil(measured.frames / plan.batch_size)
    exchange = _exchange_seconds(measured, plan.exchange_dtype, len(hosts))
    growth = min(plan.update_batch, measured.frames) / measured.default_batch
    if plan.is_local:
        speeds = np.array([1 / host.step(plan.update_batch * measured.edges) for host in hosts])
        rounds = math.ceil(steps / plan.sync_every)
        computing = measured.frames / plan.update_batch / speeds.sum()
        meeting = exchange + max(host.round_end for host in hosts)
        side_by_side = speeds.sum() / speeds.max()
        # Hosts drift apart within a round, which tells in a run of few rounds.
        apart = (side_by_side - 1) / (rounds * measured.epochs) + PER_LOCAL_STEP * steps / rounds
        return Forecast(
            computing + rounds * meeting, _epochs(measured, growth * side_by_side) + apart
        )
    epochs, update = _epochs(measured, growth), max(host.update for host in hosts)
    if len(hosts) > 1:
        epochs *= EPOCHS_BY_DTYPE[plan.exchange_dtype]
        exchange += max(host.round_end for host in hosts)
        if all(host.update for host in hosts) and not plan.exchange_dtype.startswith("int"):
            update = 1 / sum(1 / host.update for host in hosts)  # among the owners
    gradient = _gradient_seconds(hosts, min(plan.batch_size, measured.frames), measured.edges)
    return Forecast(measured.frames / plan.batch_size * (gradient + update + exchange), epochs)


def _epochs(measured: Measurements, growth: float) -> float:
    part = EPOCHS_PER_GROWTH_FROM_SCRATCH if measured.from_scratch else EPOCHS_PER_GROWTH
    return 1 + part * max(growth - 1, 0)


def _exchange_seconds(measured: Measurements, dtype: str, hosts: int) -> float:
    size = exchange_bytes(dtype, measured.weights, measured.itemsize)
    return measured.link.exchange_seconds(size, hosts) if measured.link else 0.0


def _gradient_seconds(hosts: Sequence[HostCosts], frames: int, edges: float) -> float:
    """Until the last host is done, if each frame goes to the one that would finish it soonest."""
    counts = np.arange(1, frames + 1)
    ends = np.concatenate([host.fixed + host.per_edge * edges * counts for host in hosts])
    return float(np.partition(ends, frames - 1)[frames - 1])


def _update_batches(measured: Measurements) -> list[int]:
    """The default is the best for a CPU. A card takes a larger one in hardly more time."""
    most = measured.frames * measured.epochs / FEWEST_STEPS if measured.has_cards else 0
    larger = (measured.default_batch << power for power in range(1, LARGEST_GROWTH.bit_length()))
    return [measured.default_batch, *(size for size in larger if size <= most)]


def _candidates(measured: Measurements, given: Given) -> Iterator[Plan]:
    """Rank 0's host has the run folder, so it always trains. The fastest others join it."""
    steps, everyone = measured.default_steps, len(measured.hosts)
    others = sorted(range(1, everyone), key=lambda number: steps[number])
    sizes = [given.update_batch] if given.update_batch else _update_batches(measured)
    intervals = [given.sync_every] if given.sync_every else [1, *ROUND_STEPS]
    counts = range(everyone if given.all_hosts else 1, everyone + 1)
    for count, size, interval in itertools.product(counts, sizes, intervals):
        is_local = interval > 1 and count > 1
        batch_size = given.batch_size or size * (count if is_local else 1)
        has_steps = measured.frames > (FEWEST_STEPS_AN_EPOCH - 1) * batch_size
        is_usual = batch_size == (given.batch_size or sizes[0])
        is_least = size == sizes[0] and count == counts[0] and interval == intervals[0]
        if not (is_least or ((has_steps or is_usual) and batch_size >= count)):
            continue
        dtypes = ["int8"] if is_local else list(EPOCHS_BY_DTYPE)
        for dtype in [given.exchange_dtype] if given.exchange_dtype else dtypes:
            yield Plan((0, *sorted(others[: count - 1])), batch_size, dtype, interval)
