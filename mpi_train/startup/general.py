"""The structures on which a fine-tuning holds, and then checks, the start's general predictions."""

import numpy as np

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.shards import cost_of
from mpi_train.model.potential import Potential
from mpi_train.parallel.group import Group
from mpi_train.startup.general_structures import elements_of, general_structures

HELD_OUT_PART, MOST_HELD_OUT = 0.1, 32  # of the replay frames, which are scored after every epoch


def generated(group: Group, model: Potential, count: int, stream: int) -> Subset:
    """So many general structures, the same on every rank. Collective."""
    known, favoured = elements_of(model)
    own = np.array_split(np.arange(count), group.size)[group.rank]
    parts = group.all_gather(group.each(lambda: general_structures(known, favoured, own, stream)))
    frames = [frame for part in parts for frame in part]
    return Subset.whole(group.each(lambda: dataset_from_frames(frames, model.shape.cutoff)))


def split_replay(replay: Subset) -> tuple[Subset, Subset]:
    """The frames to hold the model to, and those that show its drift. There are at least two."""
    order = np.random.RandomState(0).permutation(replay.rows)
    count = int(np.clip(HELD_OUT_PART * len(order), 1, MOST_HELD_OUT))
    return Subset(replay.dataset, order[count:]), Subset(replay.dataset, np.sort(order[:count]))


def sample_within(frames: Subset, edges: float, fewest: int, most: int | None = None) -> Subset:
    """Random frames, the same at every start."""
    order = np.random.RandomState(0).permutation(frames.rows)[:most]
    fitting = int(np.searchsorted(np.cumsum(cost_of(frames.dataset, order)), edges))
    return Subset(frames.dataset, order[: max(fitting, fewest)])
