"""The padding and the number of sizes that captured graphs need for a training set.

python -m tools.capture_padding FILE...
"""

import dataclasses
import sys
from collections import Counter

import numpy as np
import torch

from mpi_train.config.reading import ReadOptions
from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.ladder import Ladder, Sizes
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.devices.device import Device
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.startup.recipe.defaults import default_batch_size
from mpi_train.step.capture import fitted_ladder
from mpi_train.tables import format_table

EPOCHS = 10
SHAPE = ModelShape()


@dataclasses.dataclass
class Padding:
    steps: int
    sizes: int
    added: Sizes  # as parts of what the batches have
    added_cost: float  # of edges and atoms together


def read_set(path: str) -> Subset:
    frames = list(read_frames(find_sources([path]), ReadOptions(), ReadNotes()))
    return Subset.whole(dataset_from_frames(frames, SHAPE.cutoff))


def padding_of(train: Subset, batch_size: int, epochs: int = EPOCHS) -> Padding:
    references = np.zeros(SHAPE.max_z + 1)
    batcher = Batcher(train.dataset, SHAPE.threebody_cutoff, references, Device(), torch.float32)
    ladder = Ladder(SHAPE.cutoff, SHAPE.threebody_cutoff)
    ladder = fitted_ladder(ladder, batcher, train, batch_size, limit=10**6)
    alone = np.array([batcher.sizes_of(row) for row in train.rows[:, None]])
    random, used = np.random.RandomState(1), []
    for _ in range(epochs):
        order = random.permutation(len(alone))
        batches = np.split(order, range(batch_size, len(order), batch_size))
        used += [Sizes(*alone[batch].sum(axis=0).tolist()) for batch in batches]
    slots = [ladder.slots_for(sizes) or sizes for sizes in used]
    padded, plain = Sizes(*np.sum(slots, axis=0)), Sizes(*np.sum(used, axis=0))
    cost = (padded.edges + padded.atoms) / (plain.edges + plain.atoms) - 1
    return Padding(len(used), len(Counter(slots)), Sizes(*np.divide(padded, plain) - 1), cost)


if __name__ == "__main__":
    rows = []
    for path in sys.argv[1:]:
        train = read_set(path)
        for size in sorted({default_batch_size(train, from_scratch=False), 4}):
            found = padding_of(train, size)
            parts = (found.added_cost, *found.added[:3])
            rows.append([path, size, found.steps, found.sizes, *(f"{part:.1%}" for part in parts)])
    header = ["set", "batch", "steps", "sizes", "edges and atoms", "edges", "near edges", "atoms"]
    print(format_table(header, rows))
