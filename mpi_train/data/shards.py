"""Dividing structures among ranks, and a rank's share into passes."""

from typing import Any, NamedTuple

import numpy as np

from mpi_train.data.dataset import Dataset
from mpi_train.records import Floats, Integers

CPU_MICRO_BATCH_EDGES = 8192
# What a pass costs whatever its size, in edges. A card's is an estimate: it takes some 20 ms to
# launch a step's operations, and 1 µs for an edge.
CPU_PASS_EDGES, CARD_PASS_EDGES = 400, 20_000
MOST_SWAPS = 8
FEW_PER_RANK = 16  # structures; with more, the shares are even without swaps


class PassCosts(NamedTuple):
    """Each is [ranks], in edges."""

    limit: Floats
    fixed: Floats

    def added_to(self, loads: Any, ranks: Any = slice(None)) -> Floats:
        return loads + self.fixed[ranks] * np.ceil(loads / self.limit[ranks])


def cost_of(dataset: Dataset, structures: Integers) -> Integers:
    """In edges. An atom takes about as much arithmetic as an edge."""
    return dataset.edge_count[structures] + dataset.atom_count[structures]


def shard_batch(
    costs: Integers, speeds: Floats, micro_batches: PassCosts | None = None
) -> Integers:
    """Each structure's rank: the largest goes first, to the rank that would finish it soonest."""
    ranks, loads = np.zeros(len(costs), np.int64), np.zeros(len(speeds))
    if len(speeds) == 1:
        return ranks
    micro_batches = micro_batches or PassCosts(np.ones(len(speeds)), np.zeros(len(speeds)))
    for structure in np.argsort(-costs, kind="stable"):
        rank = ranks[structure] = np.argmin(
            micro_batches.added_to(loads + costs[structure]) / speeds
        )
        loads[rank] += costs[structure]
    for _ in range(MOST_SWAPS if 0 < len(costs) <= FEW_PER_RANK * len(speeds) else 0):
        if not _relieve_the_last(ranks, costs, speeds, micro_batches):
            break
    return ranks


def _relieve_the_last(
    ranks: Integers, costs: Integers, speeds: Floats, micro_batches: PassCosts
) -> bool:
    """Makes the swap of two structures that helps the last rank to finish most, if any does."""
    loads = np.bincount(ranks, costs, len(speeds))
    ends = micro_batches.added_to(loads) / speeds
    last = ends.argmax()
    own = np.flatnonzero(ranks == last)
    moved = costs[own, None] - costs  # [own structures, structures]
    swapped = np.maximum(
        micro_batches.added_to(loads[last] - moved, last) / speeds[last],
        micro_batches.added_to(loads[ranks] + moved, ranks) / speeds[ranks],
    )
    given, taken = np.unravel_index(swapped.argmin(), swapped.shape)
    if is_better := bool(swapped[given, taken] < ends[last]):
        ranks[own[given]], ranks[taken] = ranks[taken], last
    return is_better


def share_in_order(costs: Integers, speeds: Floats) -> list[slice]:
    """A run of neighbouring structures for each rank, which suits many structures at once."""
    middles = np.cumsum(costs) - costs / 2
    ends = np.searchsorted(middles, costs.sum() * np.cumsum(speeds[:-1]) / speeds.sum()).tolist()
    return [slice(*pair) for pair in zip([0, *ends], [*ends, len(costs)], strict=True)]


def split_into_micro_batches(structures: Integers, costs: Integers, limit: int) -> list[Integers]:
    """Runs that cost at most `limit`. A larger structure goes alone."""
    micro_batches, start, load = [], 0, 0
    for end, cost in enumerate(costs.tolist()):
        if load and load + cost > limit:
            micro_batches.append(structures[start:end])
            start, load = end, 0
        load += cost
    return [*micro_batches, structures[start:]] if load else micro_batches
