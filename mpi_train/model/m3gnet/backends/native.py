"""The per-edge work by the compiled kernels, for float32 on the CPU."""

import ctypes
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from mpi_train.devices.precision import Precision
from mpi_train.kernels.linear import Halves
from mpi_train.kernels.native.basis import NativeBasis, legendre_table
from mpi_train.kernels.native.calls import CHANNELS, RADIAL, Pass, Rounding, Workspace
from mpi_train.kernels.native.steps import (
    AtomUpdate,
    EdgeUpdate,
    Encoder,
    Projection,
    ThreeBodyUpdate,
)
from mpi_train.kernels.tape import Tape, Value, Weight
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


def rounding_for(precision: Precision) -> Rounding:
    if precision.operand_dtype is None:
        return Rounding.FP32
    if precision.operand_dtype == torch.float16:
        return Rounding.ROUNDED_FP16
    return Rounding.ROUNDED_BF16 if precision.emulated else Rounding.PAIRED_BF16


class NativePredictor(FusedPredictor):
    """Pads the model with zero weights to whole vectors, which changes none of its results."""

    backend = "native"

    def __init__(self, model: Network, library: ctypes.CDLL, rounding: Rounding) -> None:
        super().__init__(model)
        self.library, self.rounding = library, rounding
        self.units = model.shape.units + -model.shape.units % library.unit_multiple()
        self.tables = _basis_tables(model.basis)
        self.idle_workspaces: list[Workspace] = []

    def parameters(self) -> dict[str, Tensor]:
        return padded_parameters(super().parameters(), self.units, RADIAL, CHANNELS)

    def sweep(self, tape: Tape, graphs: Graphs) -> Sweep:
        workspace = self.idle_workspaces.pop() if self.idle_workspaces else Workspace()
        workspace.restart()
        # An abandoned pass takes its workspace with it, since it may have run out of memory.
        tape.when_done = functools.partial(self.idle_workspaces.append, workspace)
        pass_ = Pass(self.library, workspace, graphs, self.units, self.rounding, tape.train)
        return NativeSweep(tape, graphs, pass_, self.tables, self.model.shape.threebody_cutoff)


@dataclass(frozen=True)
class NativeSweep(Sweep):
    pass_: Pass
    tables: dict[str, Tensor]
    threebody_cutoff: float  # Å

    def basis(self) -> list[Value]:
        step = NativeBasis(self.pass_, self.tables, self.threebody_cutoff)
        return self.tape.record(step, self.tape.vector)

    def encode(self, radial: Value, weight: Weight) -> Value:
        return self.tape(Encoder(self.pass_, weight), radial)

    def project(self, atoms: Value, block: Weights) -> Projections:
        tape, pass_ = self.tape, self.pass_
        gate = self.channel_gate(atoms, block)
        centre = tape(Projection(pass_, block["centre_weight"], block["centre_bias"]), atoms)
        neighbour = tape(Projection(pass_, block["neighbour_weight"], None), atoms)
        halves = (tape.record(Halves(dim=1), projected) for projected in (centre, neighbour))
        for_edges, for_atoms = zip(*halves, strict=True)
        return Projections(gate, for_edges, for_atoms)

    def add_three_body(self, edges: Value, tensor: Value, gate: Value, weight: Weight) -> Value:
        return self.tape(ThreeBodyUpdate(self.pass_, weight), edges, tensor, gate)

    def update_edges(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        return self.tape(EdgeUpdate(self.pass_, *weights), *inputs)

    def update_atoms(self, atoms: Value, inputs: MlpInputs, weights: MlpWeights) -> list[Value]:
        return self.tape.record(AtomUpdate(self.pass_, *weights), *inputs, atoms)


def _basis_tables(basis: Basis) -> dict[str, Tensor]:
    """The plain basis's constants, in the layout of `basis.h`."""
    shape = basis.shape
    frequency, of_sine, of_cosine = bessel_series(basis)
    tables = {
        "radial_frequency": basis.radial_frequency.unsqueeze(0),
        "radial_mixing": padded(basis.radial_mixing, [RADIAL]).mT,
        "bessel_frequency": frequency,
        "of_sine": of_sine,
        "of_cosine": of_cosine,
        "legendre": legendre_table([channel // shape.max_n for channel in range(shape.channels)]),
    }
    return {name: padded(table, [CHANNELS]).float().contiguous() for name, table in tables.items()}
