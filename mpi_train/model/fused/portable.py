"""The per-edge work from torch operations that every device has, in any dtype."""

from dataclasses import dataclass

from mpi_train.devices.precision import Precision
from mpi_train.kernels.linear import Add, BranchLinear, Cast, Gather, Halves, Linear, ScatterAdd
from mpi_train.kernels.pointwise import Product, Sigmoid, Silu
from mpi_train.kernels.tape import Tape, Value, Weight
from mpi_train.kernels.weightless import Weightless
from mpi_train.model.basis import Basis
from mpi_train.model.fused.network import EdgeStages, MlpInputs, MlpWeights
from mpi_train.model.fused.predictor import FusedPredictor
from mpi_train.tensors import Graphs


class PortablePredictor(FusedPredictor):
    def stages(self, tape: Tape, graphs: Graphs) -> EdgeStages:
        return PortableStages(tape, graphs, self.model.basis, self.precision)


@dataclass(frozen=True)
class PortableStages:
    tape: Tape
    graphs: Graphs
    plain_basis: Basis
    precision: Precision

    def basis(self) -> list[Value]:
        # Not `self`: through the tape, that would be a cycle, which outlives a dropped prediction.
        basis, graphs = self.plain_basis, self.graphs
        step = Weightless(lambda vector: basis(vector, graphs), self.tape.train)
        return self.tape.record(step, self.tape.vector)

    def encode(self, radial: Value, weight: Weight) -> Value:
        return self.tape(Silu(), self.tape(Linear(weight), radial))

    def project(self, atoms: Value, weight: Weight, bias: Weight | None = None) -> Value:
        return self.tape(Linear(weight, bias), atoms)

    def add_three_body(self, edges: Value, tensor: Value, gate: Value, weight: Weight) -> Value:
        tape = self.tape
        gated = tape(Product(), tensor, tape(Gather(self.graphs.near_centre), gate))
        return tape(ScatterAdd(self.graphs.near), edges, self._gate(tape(Linear(weight), gated)))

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
        centre = tape(Gather(self.graphs.centre), inputs.from_centre)
        from_atoms = tape(Add(), centre, tape(Gather(self.graphs.neighbour), inputs.from_neighbour))
        full = edges.tensor.dtype
        inner = precision.operand_dtype or full
        edges, from_atoms = tape(Cast(inner), edges), tape(Cast(inner), from_atoms)
        hidden = tape(Linear(weights.first_weight, None, precision), edges, from_atoms)
        second = BranchLinear(weights.second_weight, weights.second_bias, precision)
        return tape(Cast(full), self._gate(tape(second, tape(Silu(), hidden))))

    def _gate(self, branches: Value) -> Value:
        value, gate = self.tape.record(Halves(), branches)
        return self.tape(Product(), self.tape(Silu(), value), self.tape(Sigmoid(), gate))
