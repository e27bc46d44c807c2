"""The per-edge work from torch operations that every device has, in any dtype."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mpi_train.devices.precision import Precision
from mpi_train.kernels.linear import (
    Add,
    BranchLinear,
    Cast,
    ForkLinear,
    Gather,
    GatherEnds,
    Halves,
    Linear,
    ScatterAdd,
)
from mpi_train.kernels.pointwise import Product, Sigmoid, Silu
from mpi_train.kernels.tape import Step, Tape, Tensors, Value, Weight
from mpi_train.model.m3gnet.backends.forward_sweep import (
    MlpInputs,
    MlpWeights,
    Projections,
    Sweep,
    Weights,
)
from mpi_train.model.m3gnet.backends.predictor import FusedPredictor
from mpi_train.model.m3gnet.basis import Basis
from mpi_train.tensors import Graphs


class PortablePredictor(FusedPredictor):
    backend = "portable"

    def sweep(self, tape: Tape, graphs: Graphs) -> Sweep:
        return PortableSweep(tape, graphs, self.model.basis, self.precision)


@dataclass(frozen=True)
class PortableSweep(Sweep):
    """A gated MLP's two branches are stacked, as [2 edges, units], so that none is strided."""

    plain_basis: Basis
    precision: Precision

    def basis(self) -> list[Value]:
        # Not `self`: through the tape, that would be a cycle, which outlives a dropped prediction.
        basis, graphs = self.plain_basis, self.graphs
        step = AutogradStep(lambda vector: basis(vector, graphs), self.tape.train)
        return self.tape.record(step, self.tape.vector)

    def encode(self, radial: Value, weight: Weight) -> Value:
        return self.tape(Silu(), self.tape(Linear(weight), radial))

    def project(self, atoms: Value, block: Weights) -> Projections:
        """Each MLP gathers its own columns of [atoms, 4 units], so that no slice is strided."""
        gate = self.channel_gate(atoms, block)
        centre = self.tape(Linear(block["centre_weight"], block["centre_bias"]), atoms)
        ends = centre, self.tape(Linear(block["neighbour_weight"]), atoms)
        return Projections(gate, ends, ends)

    def add_three_body(self, edges: Value, tensor: Value, gate: Value, weight: Weight) -> Value:
        tape = self.tape
        gated = tape(Product(), tensor, tape(Gather(self.graphs.near_centre), gate))
        update = self._gate(tape(ForkLinear(weight), gated))
        return tape(ScatterAdd(self.graphs.near), edges, update)

    def update_edges(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        tape = self.tape
        decay = tape(Linear(weights.radial_weight), inputs.radial)
        return tape(Add(), inputs.edges, tape(Product(), self._mlp(0, inputs, weights), decay))

    def update_atoms(self, atoms: Value, inputs: MlpInputs, weights: MlpWeights) -> list[Value]:
        tape = self.tape
        decay = self.encode(inputs.radial, weights.radial_weight)
        messages = tape(Product(), self._mlp(1, inputs, weights), decay)
        return [tape(ScatterAdd(self.graphs.centre), atoms, messages), inputs.edges]

    def _mlp(self, number: int, inputs: MlpInputs, weights: MlpWeights) -> Value:
        """In mixed precision its inside is all 16-bit, which halves the memory traffic."""
        tape, precision, edges = self.tape, self.precision, inputs.edges
        full = edges.tensor.dtype
        inner = precision.operand_dtype or full
        centre, neighbour = self._stacked_ends[:, number]
        ends = GatherEnds(centre, neighbour, edges.tensor.shape[1], inner)
        from_atoms = tape(ends, inputs.from_centre, inputs.from_neighbour)
        edges = tape(Cast(inner), edges)
        hidden = tape(ForkLinear(weights.first_weight, None, precision), edges, from_atoms)
        second = BranchLinear(weights.second_weight, weights.second_bias, precision)
        return tape(Cast(full), self._gate(tape(second, tape(Silu(), hidden))))

    @cached_property
    def _stacked_ends(self) -> Tensor:
        """[centre or neighbour, MLP, 2 edges]: rows of a projection seen as [4 atoms, units]."""
        ends = torch.stack([self.graphs.centre, self.graphs.neighbour]).unsqueeze(1)
        rows = ends * 4 + torch.arange(4, device=ends.device).unsqueeze(1)
        return rows.view(2, 2, 2 * ends.shape[2])

    def _gate(self, branches: Value) -> Value:
        value, gate = self.tape.record(Halves(dim=0), branches)
        return self.tape(Product(), self.tape(Silu(), value), self.tape(Sigmoid(), gate))


class AutogradStep(Step):
    """A function of the edge vectors alone, differentiated by autograd.

    No weight comes before it, so the reverse sweep stops short and needs no curvature.
    """

    def __init__(self, function: Callable[[Tensor], Tensors], train: bool) -> None:
        self.function, self.train = function, train

    def forward(self, vector: Tensor) -> Tensors:
        with torch.enable_grad():
            self.vector = vector.detach().requires_grad_()
            self.outputs = self.function(self.vector)
        return tuple(output.detach() for output in self.outputs)

    def adjoint(self, *outputs: Tensor) -> Tensors:
        self.adjoints = [output.detach().requires_grad_(self.train) for output in outputs]
        (self.gradient,) = torch.autograd.grad(
            self.outputs, self.vector, self.adjoints, create_graph=self.train
        )
        return (self.gradient.detach(),)

    def tangent(self, vector: Tensor) -> Tensors:
        # The adjoint sweep is linear in the adjoints, and its transpose is the tangent sweep.
        return torch.autograd.grad(self.gradient, self.adjoints, vector)
