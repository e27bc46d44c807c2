"""M3GNet's blocks as `Layers`, which hand on the four tensors of `Features`."""

from functools import partial

import torch
from torch import Tensor

from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.kernels.tape import Tape, Tensors, Weight
from mpi_train.model.autograd import plain_layer_run
from mpi_train.model.m3gnet.backends.forward_sweep import (
    Features,
    record_block,
    record_energies,
    record_start,
)
from mpi_train.model.m3gnet.backends.predictor import FusedPredictor
from mpi_train.model.m3gnet.network import Network
from mpi_train.model.potential import LayerRun, Layers
from mpi_train.tensors import Graphs, Predictor


def blocks_of(model: Network, predictor: Predictor) -> Layers:
    count, units = model.shape.num_blocks, model.shape.units
    if isinstance(predictor, FusedPredictor):
        fused = FusedBlocks(predictor)
        return Layers(fused.run, count, units, fused.width)
    return Layers(partial(_run_plainly, model), count, units, units)


class FusedBlocks:
    def __init__(self, predictor: FusedPredictor) -> None:
        self.predictor = predictor
        with torch.no_grad():
            parameters = predictor.parameters()
        self.weights = {name: Weight(values.detach(), False) for name, values in parameters.items()}
        self.width = parameters["embedding"].shape[1]

    @torch.no_grad()
    def run(self, number: int, graphs: Graphs, inputs: Tensors) -> LayerRun:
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

        return LayerRun(tuple(value.tensor for value in results), pull_back, tape.when_done)


def _run_plainly(model: Network, number: int, graphs: Graphs, inputs: Tensors) -> LayerRun:
    def block(*given: Tensor) -> Tensors:
        features = given if number else model.first_features(given[0], graphs)
        results = (*model.blocks[number](*features, graphs, FULL_PRECISION), *features[2:])
        if number < model.shape.num_blocks - 1:
            return results
        return (model.atom_energies(results[0], graphs).unsqueeze(1),)

    return plain_layer_run(block, inputs)
