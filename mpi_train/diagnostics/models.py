"""The models that are checked and timed: M3GNets with random weights."""

import numpy as np

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.model.m3gnet.backends.check import randomize
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.model.potential import Potential
from mpi_train.records import Frame

SHAPES = {"1M": ModelShape(), "5M": ModelShape(units=256, num_blocks=4)}
CUTOFF, MAX_Z = ModelShape.cutoff, ModelShape.max_z  # of all of them


def random_model(size: str) -> Potential:
    """For timing. No weight is zero or tiny, which can slow a CPU down."""
    model = M3GNet(SHAPES[size]).float()
    randomize(model, np.random.default_rng(0))
    return model


def new_model(units: int, num_blocks: int, sample: list[Frame]) -> Potential:
    """As training from scratch starts. Its messages are of order 1, so any layer's fault shows."""
    blank = M3GNet(ModelShape(units=units, num_blocks=num_blocks))
    return blank.with_new_weights(Subset.whole(dataset_from_frames(sample, CUTOFF)), seed=0).float()
