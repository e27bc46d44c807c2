"""Which rank computes what of a batch. Every rank works out the same plan."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpi_train.data.batching import HostBatch
from mpi_train.data.cuts import Cut, faster_cut
from mpi_train.data.dataset import Dataset
from mpi_train.data.shards import PassCosts, cost_of, shard_batch
from mpi_train.inference.micro_batches import MicroBatches, Shard
from mpi_train.loss import label_counts
from mpi_train.records import Floats, Integers
from mpi_train.step.capture import StepCapture
from mpi_train.step.state import TrainingState
from mpi_train.step.timer import StepTimer

SPEED_MEMORY = 0.8  # of the running sums, a step
IDLE_OPTIMISM = 1.02  # a step, so that a rank which once seemed too slow is tried again


class Speeds:
    """Each rank's measured speed, by which batches are shared. All ranks hold the same numbers."""

    def __init__(self, ranks: int, is_measured: bool, expected: Sequence[float] = ()) -> None:
        """`expected` [ranks] hold until the first are timed."""
        self._is_measured = is_measured
        self._expected = np.array(expected if len(expected) == ranks else np.ones(ranks))
        self._has_worked = np.zeros(ranks, bool)
        self._cost = np.zeros(ranks)
        self._seconds = np.zeros(ranks)

    @property
    def relative(self) -> Floats:
        """[ranks]. One that has not been timed yet is taken to be as fast as the fastest."""
        is_known = self._seconds > 0
        speeds = np.ones(len(is_known))
        if self._is_measured and not is_known.any():
            return self._expected / self._expected.max()
        if self._is_measured:
            known = self._cost[is_known] / self._seconds[is_known]
            speeds[is_known] = known / known.max()
        return speeds

    def note_step(self, costs: Floats, seconds: Floats) -> None:
        """Both are [ranks]. A rank's first step is not timed, since it loads and compiles."""
        is_timed = (costs > 0) & self._has_worked
        self._has_worked |= costs > 0
        is_behind = (costs == 0) & (self.relative * IDLE_OPTIMISM < 1)
        self._cost[is_behind] *= IDLE_OPTIMISM
        self._cost[is_timed] = SPEED_MEMORY * self._cost[is_timed] + costs[is_timed]
        self._seconds[is_timed] = SPEED_MEMORY * self._seconds[is_timed] + seconds[is_timed]


class Division(NamedTuple):
    """Of a batch, among the ranks that exchange gradients."""

    batch: Integers
    ranks: Integers  # [batch], of whole structures, counted among these ranks
    cut: Cut | None  # if there is one, it is used instead
    costs: Floats  # [these ranks], in edges, with the passes' fixed costs


def divide_batch(
    dataset: Dataset, batch: Integers, speeds: Floats, passes: PassCosts, may_split: bool
) -> Division:
    sizes = cost_of(dataset, batch)
    ranks = shard_batch(sizes, speeds, passes)
    loads = np.bincount(ranks, sizes, len(speeds)).astype(np.float64)
    cut = faster_cut(dataset, batch, loads, speeds, passes) if may_split else None
    costs = cut.loads + passes.fixed * (cut.loads > 0) if cut else passes.added_to(loads)
    return Division(batch, ranks, cut, costs)


class Plan(NamedTuple):
    division: Division
    counts: Floats  # [LABELS], of the division's batch
    shard: Shard
    prepared: Future[list[HostBatch]]


@dataclass
class Planner:
    state: TrainingState
    dataset: Dataset
    micro_batches: MicroBatches
    capture: StepCapture
    speeds: Speeds
    pass_costs: PassCosts
    rank: int  # among those that exchange gradients
    may_split: bool
    timer: StepTimer

    def plans(self, batches: Sequence[Integers]) -> Iterator[Plan]:
        """Each batch's tensors are being built by the time the one before it is handed out."""
        previous = None
        for batch in batches:
            with self.timer("data"):
                upcoming = self._plan(self.divide(batch))
            if previous is not None:
                yield previous
            previous = upcoming
        if previous is not None:
            yield previous

    def with_whole_structures(self, plan: Plan) -> Plan:
        return self._plan(plan.division._replace(cut=None))

    def divide(self, batch: Integers) -> Division:
        speeds = self.speeds.relative
        return divide_batch(self.dataset, batch, speeds, self.pass_costs, self.may_split)

    def _plan(self, division: Division) -> Plan:
        batch, ranks, cut, _ = division
        own = batch[cut.structures_of(self.rank) if cut else ranks == self.rank]
        counts = label_counts(self.dataset, batch)
        shard = Shard(self.capture.next_batcher(), own, self.state.loss.coefficient(counts))
        prepared = self.micro_batches.prepare(shard, in_one_pass=cut is not None)
        return Plan(division, counts, shard, prepared)
