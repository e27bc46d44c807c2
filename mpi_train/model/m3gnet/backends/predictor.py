"""Running a backend's sweeps: all four as a part of autograd's graph, or two for one block."""

from abc import ABC, abstractmethod
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.kernels.tape import Tape, Tensors, Weight
from mpi_train.model.autograd import plain_layer_run, prediction_from
from mpi_train.model.m3gnet.backends.forward_sweep import Features, Sweep
from mpi_train.model.m3gnet.network import Network
from mpi_train.model.potential import Ghosts, LayerRun, Layers
from mpi_train.tensors import Graphs, Prediction, Predictor


class FusedPredictor(ABC):
    """A training prediction can be differentiated once, and before the weights change."""

    backend: str

    def __init__(self, model: Network, precision: Precision = FULL_PRECISION) -> None:
        self.model, self.precision = model, precision
        roles = model.roles()
        on_tape = (name for name in roles if name != "shift_correction")
        self._names_by_block = [list(own) for _, own in groupby(on_tape, lambda n: roles[n].block)]

    @property
    def exchanged_units(self) -> int:
        return self.model.shape.units

    @abstractmethod
    def sweep(self, tape: Tape, graphs: Graphs) -> Sweep: ...

    def parameters(self) -> dict[str, Tensor]:
        """What the tape takes as weights. Autograd leads from these to the model's own."""
        parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        del parameters["shift_correction"]
        return parameters | {"scale": parameters["scale"].unsqueeze(1)}

    def __call__(self, graphs: Graphs, *, train: bool, ghosts: Ghosts | None = None) -> Prediction:
        is_own, exchange = ghosts or (None, None)
        with torch.set_grad_enabled(train):
            parameters = self.parameters()
            weights = {
                name: Weight(values.detach(), train and values.requires_grad)
                for name, values in parameters.items()
            }
            tape = Tape(graphs.vector, train=any(weight.is_trained for weight in weights.values()))
            with torch.no_grad():
                blocks = self.model.shape.num_blocks
                output = self.sweep(tape, graphs).network(weights, blocks, exchange)
                per_atom, edge_gradient = output.tensor, tape.adjoint(output, is_own)
            for names in self._names_by_block if tape.train else ():
                per_atom, edge_gradient = _LaterSweeps.apply(
                    (tape, [weights[name] for name in names]),
                    per_atom,
                    edge_gradient,
                    *(parameters[name] for name in names),
                )
            energy = self.model.energy_from(per_atom.squeeze(1), graphs, is_own)
            return prediction_from(energy, edge_gradient, graphs)


class _LaterSweeps(torch.autograd.Function):
    """Ties the results of the first two sweeps to one block's parameters, by way of the last two.

    With a node for each block, its gradients can leave for other hosts before the sweep has ended.
    """

    @staticmethod
    def forward(
        context: Any,
        sweeps: tuple[Tape, list[Weight]],
        per_atom: Tensor,
        edge_gradient: Tensor,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor]:
        context.pending = [sweeps]
        return per_atom.detach(), edge_gradient.detach()

    @staticmethod
    @once_differentiable
    def backward(context: Any, per_atom: Tensor, edge_gradient: Tensor) -> Any:
        if not context.pending:
            raise RuntimeError("A fused prediction can be differentiated only once.")
        tape, weights = context.pending.pop()
        tape.complete(weights, per_atom, edge_gradient)
        gradients = (
            weight.gradient.reshape_as(weight.value) if weight.is_trained else None
            for weight in weights
        )
        return None, per_atom, edge_gradient, *gradients


def blocks_of(model: Network, predictor: Predictor) -> Layers:
    """The blocks as `Layers`, which hand on the four tensors of `Features`."""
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
        sweep = self.predictor.sweep(tape, graphs)
        given = [tape.input(tensor) for tensor in inputs] if number else [tape.vector]
        features = Features(*given) if number else sweep.start(weights)
        results = list(sweep.block(weights, number, features))
        if number == self.predictor.model.shape.num_blocks - 1:
            results = [sweep.energies(weights, results[0])]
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
