"""The per-edge work from torch operations that every device has, in any dtype."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mpi_train.devices.precision import Precision
from mpi_train.kernels.autograd_step import AutogradStep
from mpi_train.kernels.linear import (
    Add,
    BranchLinear,
    Cast,
    ForkLinear,
    Gather,
    Halves,
    Linear,
    ScatterAdd,
    Split,
)
from mpi_train.kernels.pointwise import Product, Sigmoid, Silu
from mpi_train.kernels.tape import Tape, Value, Weight
from mpi_train.model.backends.network import EdgeStages, MlpInputs, MlpWeights
from mpi_train.model.backends.predictor import FusedPredictor
from mpi_train.model.basis import Basis
from mpi_train.tensors import Graphs


class PortablePredictor(FusedPredictor):
    def stages(self, tape: Tape, graphs: Graphs) -> EdgeStages:
        return PortableStages(tape, graphs, self.model.basis, self.precision)


@dataclass(frozen=True)
class PortableStages:
    """A gated MLP's two branches are stacked, as [2 edges, units], so that none is strided."""

    tape: Tape
    graphs: Graphs
    plain_basis: Basis
    precision: Precision

    def basis(self) -> list[Value]:
        # Not `self`: through the tape, that would be a cycle, which outlives a dropped prediction.
        basis, graphs = self.plain_basis, self.graphs
        step = AutogradStep(lambda vector: basis(vector, graphs), self.tape.train)
        return self.tape.record(step, self.tape.vector)

    def encode(self, radial: Value, weight: Weight) -> Value:
        return self.tape(Silu(), self.tape(Linear(weight), radial))

    def project(self, atoms: Value, weight: Weight, bias: Weight | None = None) -> Value:
        return self.tape(Linear(weight, bias), atoms)

    def add_three_body(self, edges: Value, tensor: Value, gate: Value, weight: Weight) -> Value:
        tape = self.tape
        gated = tape(Product(), tensor, tape(Gather(self.graphs.near_centre), gate))
        update = self._gate(tape(ForkLinear(weight), gated))
        return tape(ScatterAdd(self.graphs.near), edges, update)

    def update_edges(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        tape = self.tape
        decay = tape(Linear(weights.radial_weight), inputs.radial)
        return tape(Add(), inputs.edges, tape(Product(), self._mlp(inputs, weights), decay))

    def update_atoms(self, atoms: Value, inputs: MlpInputs, weights: MlpWeights) -> list[Value]:
        tape = self.tape
        decay = self.encode(inputs.radial, weights.radial_weight)
        messages = tape(Product(), self._mlp(inputs, weights), decay)
        return [tape(ScatterAdd(self.graphs.centre), atoms, messages), inputs.edges]

    def _mlp(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        """In mixed precision its inside is all 16-bit, which halves the memory traffic."""
        tape, precision, edges = self.tape, self.precision, inputs.edges
        centre, neighbour = self._stacked_ends
        from_centre = tape(Gather(centre), tape(Split(), inputs.from_centre))
        from_neighbour = tape(Gather(neighbour), tape(Split(), inputs.from_neighbour))
        from_atoms = tape(Add(), from_centre, from_neighbour)
        full = edges.tensor.dtype
        inner = precision.operand_dtype or full
        edges, from_atoms = tape(Cast(inner), edges), tape(Cast(inner), from_atoms)
        hidden = tape(ForkLinear(weights.first_weight, None, precision), edges, from_atoms)
        second = BranchLinear(weights.second_weight, weights.second_bias, precision)
        return tape(Cast(full), self._gate(tape(second, tape(Silu(), hidden))))

    @cached_property
    def _stacked_ends(self) -> list[Tensor]:
        """For centres and for neighbours, [2 edges]: the rows of `Split`, branch after branch."""
        rows = (2 * self.graphs.centre, 2 * self.graphs.neighbour)
        return [torch.cat([first, first + 1]) for first in rows]

    def _gate(self, branches: Value) -> Value:
        value, gate = self.tape.record(Halves(dim=0), branches)
        return self.tape(Product(), self.tape(Silu(), value), self.tape(Sigmoid(), gate))
