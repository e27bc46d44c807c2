"""M3GNet as a `Potential`: the network, with its files, its kernels and its first weights."""

import dataclasses
import os
from typing import Any

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import CPU_PASS_EDGES
from mpi_train.devices.device import is_out_of_memory
from mpi_train.errors import InputError
from mpi_train.model.m3gnet import stock_checkpoint
from mpi_train.model.m3gnet.backends.choice import make_predictor
from mpi_train.model.m3gnet.backends.predictor import blocks_of
from mpi_train.model.m3gnet.initial_weights import draw_weights
from mpi_train.model.m3gnet.isolated_atoms import fit_readout
from mpi_train.model.m3gnet.network import Network
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.model.potential import given_shape
from mpi_train.tensors import Predictor

WEIGHTS_PER_BLOCK = 16  # times the square of the units
BYTES_PER_WEIGHT = 32  # in float64: the model, and the copies with which it is sent to the ranks
# What a pass holds at its peak, in values per edge, unit and block.
TRAINING_VALUES, NATIVE_PREDICTION_VALUES, OTHER_PREDICTION_VALUES = 120, 10, 40
EXTRA_UNITS = 32  # stand for the basis, the indices and the padding of rows


class M3GNet(Network):
    # These functions take the network first, and so serve as methods.
    as_checkpoint = stock_checkpoint.written
    predictor = make_predictor
    layers = blocks_of
    fit_isolated_atoms = fit_readout
    cpu_pass_edges = CPU_PASS_EDGES

    @property
    def citations(self) -> tuple[str, ...]:
        return ("m3gnet",)

    @property
    def description(self) -> str:
        return f"M3GNet with {self.shape.units} units, {self.shape.num_blocks} blocks"

    @classmethod
    def blank(cls, config: TrainConfig) -> "M3GNet":
        shape = _shape_for(config)
        weights = WEIGHTS_PER_BLOCK * shape.units**2 * shape.num_blocks
        # Linux grants more memory than it has, and then kills the process without a message.
        if BYTES_PER_WEIGHT * weights < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            try:
                return cls(shape).double()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
        raise InputError(
            f"--units {shape.units} and --num_blocks {shape.num_blocks} make about {weights:.1e} "
            "weights, which do not fit this host's memory. Lower them."
        )

    def suited_to(self, train: Subset, sample: Subset, config: TrainConfig) -> "M3GNet":
        return self

    def with_new_weights(self, sample: Subset, seed: int) -> "M3GNet":
        model = M3GNet(self.shape).double()
        draw_weights(model, sample, seed)
        return model

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, name: str) -> "M3GNet":
        return stock_checkpoint.read(cls, checkpoint, name)

    def values_in_training(self) -> int:
        return TRAINING_VALUES * self.shape.units * self.shape.num_blocks

    def values_in_prediction(self, predictor: Predictor) -> int:
        is_native = predictor.backend == "native"
        values = NATIVE_PREDICTION_VALUES if is_native else OTHER_PREDICTION_VALUES
        return values * (self.shape.units + EXTRA_UNITS) * self.shape.num_blocks


def _shape_for(config: TrainConfig) -> ModelShape:
    shape = ModelShape(**given_shape(config))
    if shape.threebody_cutoff <= shape.cutoff:
        return shape
    if config.threebody_cutoff is not None:
        raise InputError(f"--threebody_cutoff must not exceed the cutoff, {shape.cutoff} Å.")
    return dataclasses.replace(shape, threebody_cutoff=shape.cutoff)
