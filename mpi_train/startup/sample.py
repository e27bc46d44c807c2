"""A bounded sample of the training data, for the passes that come before training."""

import numpy as np

from mpi_train.data.dataset import Subset

MOST_FRAMES = 512
MOST_FRAMES_FOR_NEW_WEIGHTS = 64  # whose energies the first steps change anyway
MOST_EDGES = 1_000_000
FEWEST_FRAMES = 16
FRAMES_PER_ELEMENT = 8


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
