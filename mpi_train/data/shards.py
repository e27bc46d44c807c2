"""Dividing structures among ranks, and a rank's share into passes."""

import numpy as np

from mpi_train.data.dataset import Dataset
from mpi_train.records import Floats, Integers

CPU_MICRO_BATCH_EDGES = 8192


def cost_of(dataset: Dataset, structures: Integers) -> Integers:
    """In edges. An atom takes about as much arithmetic as an edge."""
    return dataset.edge_count[structures] + dataset.atom_count[structures]


def shard_batch(costs: Integers, speeds: Floats) -> Integers:
    """Each structure's rank: the largest goes first, to the rank that would finish it soonest."""
    ranks = np.zeros(len(costs), np.int64)
    if len(speeds) > 1:
        loads = np.zeros(len(speeds))
        for structure in np.argsort(-costs, kind="stable"):
            rank = ranks[structure] = np.argmin((loads + costs[structure]) / speeds)
            loads[rank] += costs[structure]
    return ranks


def share_in_order(costs: Integers, speeds: Floats) -> list[slice]:
    """A run of neighbouring structures for each rank, which suits many structures at once."""
    middles = np.cumsum(costs) - costs / 2
    ends = np.searchsorted(middles, costs.sum() * np.cumsum(speeds[:-1]) / speeds.sum()).tolist()
    return [slice(*pair) for pair in zip([0, *ends], [*ends, len(costs)], strict=True)]


def split_into_passes(structures: Integers, costs: Integers, limit: int) -> list[Integers]:
    """Runs that cost at most `limit`. A structure is never split, so a larger one goes alone."""
    passes, start, load = [], 0, 0
    for end, cost in enumerate(costs.tolist()):
        if load and load + cost > limit:
            passes.append(structures[start:end])
            start, load = end, 0
        load += cost
    return [*passes, structures[start:]] if load else passes
