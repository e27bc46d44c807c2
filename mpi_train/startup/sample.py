"""Samples of the data, the same at every start, for the passes beside training."""

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of
from mpi_train.records import Integers

MOST_FRAMES = 512
MOST_FRAMES_FOR_NEW_WEIGHTS = 64  # whose energies the first steps change anyway
MOST_EDGES = 1_000_000
FEWEST_FRAMES = 16
FRAMES_PER_ELEMENT = 8
SMALL_SAMPLE_EDGES, SMALL_SAMPLE_FRAMES = 25_000, 4
HELD_OUT_PART, MOST_HELD_OUT = 0.1, 32  # of the replay frames, which are scored after every epoch


def draw_sample(subset: Subset, most_frames: int = MOST_FRAMES) -> Subset:
    """Random frames, and a few with an energy for each element, however rare."""
    data = subset.dataset
    order = np.random.RandomState(0).permutation(subset.rows)
    within_edges = np.searchsorted(np.cumsum(data.edge_count[order[:most_frames]]), MOST_EDGES)
    chosen = order[: max(within_edges, FEWEST_FRAMES)]
    for element in subset.elements():
        has_element = np.logical_or.reduceat(data.numbers == element, data.atom_start[:-1])
        is_useful = has_element & data.has_label[:, 0] & (data.weights[:, 0] > 0)
        chosen = np.union1d(chosen, order[is_useful[order]][:FRAMES_PER_ELEMENT])
    return Subset(data, chosen)


def sample_within(frames: Subset, edges: float, fewest: int, most: int | None = None) -> Subset:
    """Random frames that have about so many `edges` in all."""
    order = np.random.RandomState(0).permutation(frames.rows)[:most]
    fitting = int(np.searchsorted(np.cumsum(cost_of(frames.dataset, order)), edges))
    return Subset(frames.dataset, order[: max(fitting, fewest)])


def sample_of(frames: Subset) -> Subset:
    """A small one, to measure on."""
    return sample_within(frames, SMALL_SAMPLE_EDGES, SMALL_SAMPLE_FRAMES)


def split_replay(replay: Subset) -> tuple[Subset, Subset]:
    """The frames to hold the model to, and those that show its drift. There are at least two."""
    order = np.random.RandomState(0).permutation(replay.rows)
    count = int(np.clip(HELD_OUT_PART * len(order), 1, MOST_HELD_OUT))
    return Subset(replay.dataset, order[count:]), Subset(replay.dataset, np.sort(order[:count]))


def typical_batch(train: Subset, size: int) -> Integers:
    """One with frames from all over the range of sizes."""
    by_cost = train.rows[np.argsort(cost_of(*train))]
    return by_cost[((np.arange(size) + 0.5) * len(by_cost) / size).astype(int)]
