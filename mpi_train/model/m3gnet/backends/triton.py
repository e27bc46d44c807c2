"""The per-edge work as the library's matrix products, with Triton kernels between them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.kernels.linear import BranchLinear, Linear
from mpi_train.kernels.tape import Slot, Tape, Value, Weight
from mpi_train.kernels.triton.basis import CHANNELS, RADIAL, BasisTables, TritonBasis, moment_table
from mpi_train.kernels.triton.steps import Activation, ChannelGate, Hidden, JointLinear, Pass
from mpi_train.kernels.triton.updates import AtomUpdate, EdgeUpdate, Encoder, ThreeBodyUpdate
from mpi_train.model.m3gnet.backends.forward_sweep import (
    MlpInputs,
    MlpWeights,
    Projections,
    Sweep,
    Weights,
)
from mpi_train.model.m3gnet.backends.padding import padded, padded_parameters
from mpi_train.model.m3gnet.backends.predictor import FusedPredictor
from mpi_train.model.m3gnet.basis import Basis, bessel_series
from mpi_train.model.m3gnet.network import Network
from mpi_train.tensors import Graphs

UNIT_MULTIPLE = 32  # so that tiles need no mask on their columns, and rows start on 64 bytes


def padded_units(units: int) -> int:
    return units + -units % UNIT_MULTIPLE


class TritonPredictor(FusedPredictor):
    """For a float32 model that is on its device already."""

    backend = "triton"

    def __init__(self, model: Network, precision: Precision = FULL_PRECISION) -> None:
        super().__init__(model, precision)
        self.units = padded_units(model.shape.units)
        tables = _basis_tables(Basis(model.shape, model.constants))
        device = model.scale.device
        self.tables = BasisTables(*(table.float().contiguous().to(device) for table in tables))

    def parameters(self) -> dict[str, Tensor]:
        return padded_parameters(super().parameters(), self.units, RADIAL, CHANNELS)

    def sweep(self, tape: Tape, graphs: Graphs) -> Sweep:
        storage = self.precision.operand_dtype or torch.float32
        pass_ = Pass(graphs, self.units, self.model.shape.num_blocks, storage)
        return TritonSweep(tape, graphs, pass_, self.tables, self.precision)


@dataclass(frozen=True)
class TritonSweep(Sweep):
    pass_: Pass
    tables: BasisTables
    precision: Precision
    # An update writes the edges a second time, as the operand of the MLP that follows it.
    operands: dict[Slot, Value] = field(default_factory=dict)

    def basis(self) -> list[Value]:
        step = TritonBasis(self.pass_.centre, self.pass_.atoms, self.tables)
        radial, terms = self.tape.record(step, self.tape.vector)
        by_channel = Linear(Weight(self.tables.moment_channel, is_trained=False))
        return [radial, self.tape(by_channel, terms)]

    def encode(self, radial: Value, weight: Weight) -> Value:
        return self.tape(Encoder(self.pass_, weight), radial)

    def project(self, atoms: Value, block: Weights) -> Projections:
        layers = [
            (block["centre_weight"], block["centre_bias"]),
            (block["neighbour_weight"], None),
            (block["channel_gate_weight"], block["channel_gate_bias"]),
        ]
        step = JointLinear(self.pass_, layers, widths=[2 * self.pass_.units] * 4 + [CHANNELS])
        *ends, gate = self.tape.record(step, atoms)
        return Projections(gate, (ends[0], ends[2]), (ends[1], ends[3]))

    def add_three_body(self, edges: Value, tensor: Value, gate: Value, weight: Weight) -> Value:
        branches = self.tape(Linear(weight), self.tape(ChannelGate(self.pass_), tensor, gate))
        return self._update_edges(ThreeBodyUpdate(self.pass_), edges, branches)

    def update_edges(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        step = EdgeUpdate(self.pass_, weights.radial_weight, weights.second_bias)
        branches = self._branches(inputs, weights)
        return self._update_edges(step, inputs.edges, branches, inputs.radial)

    def update_atoms(self, atoms: Value, inputs: MlpInputs, weights: MlpWeights) -> list[Value]:
        step = AtomUpdate(self.pass_, weights.radial_weight, weights.second_bias)
        branches = self._branches(inputs, weights)
        return [self.tape(step, atoms, branches, inputs.radial), inputs.edges]

    def readout(self, atoms: Value, weights: Weights) -> Value:
        branches = self.readout_layers(atoms, weights, lambda: Activation(False))
        return self.tape(Activation(is_gated=True), branches)

    def _update_edges(self, step: EdgeUpdate, *inputs: Value) -> Value:
        edges, operand = self.tape.record(step, *inputs)
        self.operands[edges.slot] = operand
        return edges

    def _branches(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        """[2 edges, units], without the second layer's bias."""
        tape, operand = self.tape, self.operands.pop(inputs.edges.slot)
        term = tape(Linear(weights.first_weight, None, self.precision), operand)
        hidden = tape(Hidden(self.pass_), term, inputs.from_centre, inputs.from_neighbour)
        return tape(BranchLinear(weights.second_weight, None, self.precision), hidden)


def _basis_tables(basis: Basis) -> BasisTables:
    shape = basis.shape
    radial = torch.cat([basis.radial_frequency.unsqueeze(0), basis.radial_mixing.mT])
    frequency, of_sine, of_cosine = bessel_series(basis)
    inverse_cutoff = torch.full_like(frequency, 1 / shape.threebody_cutoff)
    of_channels = torch.cat([inverse_cutoff, frequency, of_sine, of_cosine])
    degrees = [channel // shape.max_n for channel in range(shape.channels)]
    return BasisTables(
        padded(radial, [1 + RADIAL, 2 * RADIAL]), *moment_table(degrees, of_channels)
    )
