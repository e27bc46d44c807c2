"""The padding and the number of sizes that captured graphs need for a training set."""

import dataclasses

import numpy as np
import torch

from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Subset
from mpi_train.data.ladder import Ladder, Sizes
from mpi_train.devices.device import Device
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.startup.recipe.defaults import default_batch_size
from mpi_train.step.capture import fitted_ladder
from tools.benchmarks.runs import Benchmark, Rows, read_set

EPOCHS = 10
SHAPE = ModelShape()


@dataclasses.dataclass
class Padding:
    sizes: int
    added: Sizes  # as parts of what the batches have
    added_cost: float  # of edges and atoms together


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
    return Padding(len(set(slots)), Sizes(*np.divide(padded, plain) - 1), cost)


def padding(bench: Benchmark) -> Rows:
    """What is added at the default batch size of fine-tuning."""
    for name in bench.sets or ("alkali", "silicon", "water30"):
        train = read_set(bench.file(name), bench.flags)
        found = padding_of(train, size := default_batch_size(train, from_scratch=False))
        added = {"edges and atoms": found.added_cost} | found.added._asdict()
        del added["structures"]  # which cost next to nothing
        row = {"data": name, "batch": size, "sizes": found.sizes}
        yield row | {kind: f"{part:.1%}" for kind, part in added.items()}


CASES = (padding,)
