"""A model evaluated one block at a time, for predictions that are made in parts.

The first block takes the edge vectors. The others take, and all but the last give, the four
tensors of `Features`. The last gives the atoms' energies [atoms, 1] in eV, without any shift.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.kernels.tape import Tape, Tensors, Weight
from mpi_train.model.m3gnet.backends.network import (
    Features,
    record_block,
    record_energies,
    record_start,
)
from mpi_train.model.m3gnet.backends.predictor import FusedPredictor
from mpi_train.model.m3gnet.model import M3GNet
from mpi_train.tensors import Graphs, Predictor


class BlockRun(NamedTuple):
    """Either function ends it. What it gave may then be overwritten by the next run."""

    outputs: Tensors
    pull_back: Callable[[Tensors], Tensors]  # from the outputs' adjoints to the inputs'
    discard: Callable[[], None]


class Blocks(Protocol):
    width: int  # of the features: the model's units, and perhaps columns of zeros

    def run(self, number: int, graphs: Graphs, inputs: Tensors) -> BlockRun:
        """It may overwrite the edge features in `inputs`, as `pull_back` may their adjoint."""


def blocks_of(model: M3GNet, predictor: Predictor) -> Blocks:
    """With the kernels of `predictor`. It serves until the weights change."""
    return FusedBlocks(predictor) if isinstance(predictor, FusedPredictor) else PlainBlocks(model)


class FusedBlocks:
    def __init__(self, predictor: FusedPredictor) -> None:
        self.predictor = predictor
        with torch.no_grad():
            parameters = predictor.parameters()
        self.weights = {name: Weight(values.detach(), False) for name, values in parameters.items()}
        self.width = parameters["embedding"].shape[1]

    @torch.no_grad()
    def run(self, number: int, graphs: Graphs, inputs: Tensors) -> BlockRun:
        tape, weights = Tape(graphs.vector, train=False), self.weights
        stages = self.predictor.stages(tape, graphs)
        given = [tape.input(tensor) for tensor in inputs] if number else [tape.vector]
        features = Features(*given) if number else record_start(tape, stages, weights, graphs)
        results = list(record_block(tape, stages, weights, number, features))
        if number == self.predictor.model.shape.num_blocks - 1:
            results = [record_energies(tape, stages, weights, graphs, results[0])]
        input_slots, output_slots = ([value.slot for value in own] for own in (given, results))

        @torch.no_grad()
        def pull_back(adjoints: Tensors) -> Tensors:
            found = tape.pull_back(dict(zip(output_slots, adjoints, strict=True)))
            return tuple(found[slot] for slot in input_slots)

        return BlockRun(tuple(value.tensor for value in results), pull_back, tape.when_done)


class PlainBlocks:
    def __init__(self, model: M3GNet) -> None:
        self.model, self.width = model, model.shape.units

    @torch.enable_grad()
    def run(self, number: int, graphs: Graphs, inputs: Tensors) -> BlockRun:
        model = self.model
        given = tuple(tensor.detach().requires_grad_() for tensor in inputs)
        features = given if number else model.first_features(given[0], graphs)
        results = (*model.blocks[number](*features, graphs, FULL_PRECISION), *features[2:])
        if number == model.shape.num_blocks - 1:
            results = (model.atom_energies(results[0], graphs).unsqueeze(1),)

        def pull_back(adjoints: Tensors) -> tuple[Tensor, ...]:
            return torch.autograd.grad(results, given, adjoints)

        return BlockRun(tuple(tensor.detach() for tensor in results), pull_back, lambda: None)
