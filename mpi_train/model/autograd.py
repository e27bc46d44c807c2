"""Forces and stress from the energy's gradient with respect to the edge vectors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.kernels.tape import Tensors
from mpi_train.model.potential import LayerRun
from mpi_train.tensors import Graphs, Prediction


@dataclass(frozen=True)
class PlainPredictor:
    """The model differentiated by autograd. Every faster path must equal this one."""

    # The energies [structures] in eV, less the reference energies, from the edge vectors in Å.
    model: Callable[[Tensor, Graphs, Precision], Tensor]
    precision: Precision = FULL_PRECISION
    backend = "plain"

    def __call__(self, graphs: Graphs, *, train: bool) -> Prediction:
        with torch.enable_grad():
            vector = graphs.vector.detach().requires_grad_()
            energy = self.model(vector, graphs, self.precision)
            (gradient,) = torch.autograd.grad(energy.sum(), vector, create_graph=train)
        return prediction_from(energy if train else energy.detach(), gradient, graphs)


def plain_layer_run(layer: Callable[..., Tensors], inputs: Tensors) -> LayerRun:
    """`layer` of `inputs`, differentiated by autograd."""
    given = tuple(tensor.detach().requires_grad_() for tensor in inputs)
    with torch.enable_grad():
        results = layer(*given)
    outputs = tuple(tensor.detach() for tensor in results)
    return LayerRun(outputs, lambda adjoints: torch.autograd.grad(results, given, adjoints))


def prediction_from(energy: Tensor, edge_gradient: Tensor, graphs: Graphs) -> Prediction:
    """`edge_gradient` is [edges, 3], in eV/Å."""
    atoms, structures = len(graphs.numbers), len(energy)
    forces = edge_gradient.new_zeros(atoms, 3).index_add(0, graphs.centre, edge_gradient)
    forces = forces.index_add(0, graphs.neighbour, -edge_gradient)
    # Summing by atom and then by structure keeps each float32 sum short.
    outer = (graphs.vector.unsqueeze(2) * edge_gradient.unsqueeze(1)).flatten(1)
    per_atom = outer.new_zeros(atoms, 9).index_add(0, graphs.centre, outer)
    total = outer.new_zeros(structures, 9).index_add(0, graphs.structure, per_atom)
    stress = total * graphs.inverse_volume.unsqueeze(1)
    return Prediction(energy, forces, stress.unflatten(1, (3, 3)))
