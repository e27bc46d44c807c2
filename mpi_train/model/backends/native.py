"""The per-edge work by the compiled kernels, for float32 on the CPU."""

import ctypes
import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from mpi_train.devices.precision import Precision
from mpi_train.kernels.native.basis import NativeBasis, legendre_table
from mpi_train.kernels.native.calls import CHANNELS, RADIAL, Pass, Rounding
from mpi_train.kernels.native.steps import (
    AtomUpdate,
    EdgeUpdate,
    Encoder,
    Projection,
    ThreeBodyUpdate,
)
from mpi_train.kernels.native.workspace import Workspace
from mpi_train.kernels.tape import Tape, Value, Weight
from mpi_train.model.backends.network import EdgeStages, MlpInputs, MlpWeights
from mpi_train.model.backends.predictor import FusedPredictor
from mpi_train.model.basis import Basis
from mpi_train.model.m3gnet import M3GNet
from mpi_train.tensors import Graphs

# A parameter's last axes, by the end of its name: u is units, n is max_n, c is channels.
AXES = {
    "embedding": "u",
    "edge_encoder": "un",
    "radial_weight": "un",
    "channel_gate_weight": "cu",
    "channel_gate_bias": "c",
    "three_body_weight": "uc",
    "centre_weight": "uu",
    "centre_bias": "u",
    "neighbour_weight": "uu",
    "first_weight": "uu",
    "first_bias": "u",
    "second_weight": "uu",
    "second_bias": "u",
    "last_weight": "u",
    "last_bias": "",
    "scale": "",
}


def rounding_for(precision: Precision) -> Rounding:
    if precision.operand_dtype is None:
        return Rounding.FP32
    if precision.operand_dtype == torch.float16:
        return Rounding.ROUNDED_FP16
    return Rounding.ROUNDED_BF16 if precision.emulated else Rounding.PAIRED_BF16


class NativePredictor(FusedPredictor):
    """Pads the model with zero weights to whole vectors, which changes none of its results."""

    def __init__(self, model: M3GNet, library: ctypes.CDLL, rounding: Rounding) -> None:
        super().__init__(model)
        self.library, self.rounding = library, rounding
        self.units = model.shape.units + -model.shape.units % library.unit_multiple()
        self.tables = _basis_tables(model.basis)
        self.idle_workspaces: list[Workspace] = []

    def parameters(self) -> dict[str, Tensor]:
        sizes = {"u": self.units, "n": RADIAL, "c": CHANNELS}
        return {
            name: _padded(values, [sizes[axis] for axis in AXES[name.rpartition(".")[2]]])
            for name, values in super().parameters().items()
        }

    def stages(self, tape: Tape, graphs: Graphs) -> EdgeStages:
        workspace = self.idle_workspaces.pop() if self.idle_workspaces else Workspace()
        workspace.restart()
        # An abandoned pass takes its workspace with it, since it may have run out of memory.
        tape.when_done = functools.partial(self.idle_workspaces.append, workspace)
        pass_ = Pass(self.library, workspace, graphs, self.units, self.rounding, tape.train)
        return NativeStages(tape, pass_, self.tables, self.model.shape.threebody_cutoff)


@dataclass(frozen=True)
class NativeStages:
    tape: Tape
    pass_: Pass
    tables: dict[str, Tensor]
    threebody_cutoff: float  # Å

    def basis(self) -> list[Value]:
        step = NativeBasis(self.pass_, self.tables, self.threebody_cutoff)
        return self.tape.record(step, self.tape.vector)

    def encode(self, radial: Value, weight: Weight) -> Value:
        return self.tape(Encoder(self.pass_, weight), radial)

    def project(self, atoms: Value, weight: Weight, bias: Weight | None = None) -> Value:
        return self.tape(Projection(self.pass_, weight, bias), atoms)

    def add_three_body(self, edges: Value, tensor: Value, gate: Value, weight: Weight) -> Value:
        return self.tape(ThreeBodyUpdate(self.pass_, weight), edges, tensor, gate)

    def update_edges(self, inputs: MlpInputs, weights: MlpWeights) -> Value:
        return self.tape(EdgeUpdate(self.pass_, *weights), *inputs)

    def update_atoms(self, atoms: Value, inputs: MlpInputs, weights: MlpWeights) -> list[Value]:
        return self.tape.record(AtomUpdate(self.pass_, *weights), *inputs, atoms)


def _padded(values: Tensor, last_sizes: list[int]) -> Tensor:
    pairs = zip(reversed(last_sizes), reversed(values.shape), strict=False)
    margins = [margin for wanted, size in pairs for margin in (0, wanted - size)]
    return functional.pad(values, margins) if any(margins) else values


def _basis_tables(basis: Basis) -> dict[str, Tensor]:
    """The plain basis's constants, in the layout of `basis.h`."""
    shape = basis.shape
    powers = shape.cutoff ** torch.arange(1, 5, dtype=torch.float64).unsqueeze(1)
    of_sine, of_cosine = (powers * basis.bessel_terms).chunk(2, dim=1)
    tables = {
        "radial_frequency": basis.radial_frequency.unsqueeze(0),
        "radial_mixing": _padded(basis.radial_mixing, [RADIAL]).mT,
        "bessel_frequency": basis.bessel_frequency.double().unsqueeze(0) / shape.cutoff,
        "of_sine": of_sine,
        "of_cosine": of_cosine,
        "legendre": legendre_table([channel // shape.max_n for channel in range(shape.channels)]),
    }
    return {name: _padded(table, [CHANNELS]).float().contiguous() for name, table in tables.items()}
