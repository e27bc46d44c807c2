"""The steps of `projection.h`, `encoder.h`, `three_body.h` and `edge_mlp.h`.

The edge features pass through these steps in one line, each the only reader of its input. So a
sweep works in place on one [edges, units] array, unless a later sweep needs the old content.
"""

import ctypes

import torch
from torch import Tensor

from mpi_train.kernels.linear import Linear
from mpi_train.kernels.native.calls import CHANNELS, RADIAL, Pass, Record, fields
from mpi_train.kernels.tape import Step, Tensors, Weight

OptionalTensors = tuple[Tensor | None, ...]


class ProjectionRecord(Record):
    _fields_ = fields("weight")


class EncoderRecord(Record):
    _fields_ = fields("weight radial output_adjoint gradient")


class ThreeBodyRecord(Record):
    _fields_ = fields(
        "weight tensor channel_gate branches output_adjoint input_adjoint curvature gradient"
    )


class MlpRecord(Record):
    _fields_ = (
        *fields("to_atoms is_trained predicts_only", ctypes.c_int64),
        *fields("first second bias radial_weight radial edges hidden branches"),
        *fields("output_adjoint hidden_term curvature gradient"),
    )


class BackwardRecord(Record):
    _fields_ = fields("output bypass edges radial from_centre from_neighbour deferred")


def _rows(weight: Weight) -> Tensor:
    return weight.value.flatten(0, -2).contiguous()


class Projection(Linear):
    """atoms [atoms, units] to [atoms, 4 units]."""

    def __init__(self, pass_: Pass, weight: Weight, bias: Weight | None) -> None:
        super().__init__(weight, bias)
        self.pass_, self.record = pass_, ProjectionRecord()
        self.record.hold(weight=_rows(weight))

    def _product(self, rows: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
        kernel = "projection_backward" if matrix is self.matrix else "projection_forward"
        result = rows.new_empty(len(rows), matrix.shape[1])
        bias = None if addend is None else addend.unsqueeze(0)
        self.pass_.run(kernel, self.record, rows, bias, result)
        return result

    def _add_to_gradient(self, outputs: Tensor, inputs: Tensor) -> None:
        if self.weight.gradient is None:
            self.weight.gradient = inputs.new_zeros(self.matrix.shape)
        self.pass_.run("projection_gradient", outputs, inputs, self.weight.gradient)


class Encoder(Step):
    """radial to edges."""

    def __init__(self, pass_: Pass, weight: Weight) -> None:
        self.pass_, self.weights = pass_, (weight,)
        self.record = EncoderRecord()
        self.record.hold(weight=weight.value.mT.contiguous())

    def forward(self, radial: Tensor) -> Tensors:
        edges = self.pass_.edge_rows()
        self.record.hold(radial=radial)
        self.pass_.run("encoder_forward", self.record, edges)
        return (edges,)

    def adjoint(self, edges: Tensor) -> Tensors:
        radial = edges.new_empty(len(edges), RADIAL)
        self.record.hold(output_adjoint=edges)
        self.pass_.run("encoder_adjoint", self.record, radial)
        return (radial,)

    def tangent(self, radial: Tensor) -> Tensors:
        edges, gradient = self.pass_.edge_rows(), radial.new_zeros(RADIAL, self.pass_.units)
        self.weights[0].gradient = gradient.mT
        self.record.hold(gradient=gradient)
        self.pass_.run("encoder_tangent", self.record, radial, edges)
        return (edges,)

    def reverse(self, edges: Tensor) -> OptionalTensors:
        self.pass_.run("encoder_reverse", self.record, edges)
        return (None,)


class ThreeBodyUpdate(Step):
    """(edges, three-body tensor, the atoms' channel gate) to edges."""

    def __init__(self, pass_: Pass, weight: Weight) -> None:
        self.pass_, self.weights = pass_, (weight,)
        self.record = ThreeBodyRecord()
        self.record.hold(weight=_rows(weight))

    def forward(self, edges: Tensor, tensor: Tensor, channel_gate: Tensor) -> Tensors:
        output = self.pass_.edge_rows() if self.pass_.train else edges
        self.record.hold(tensor=tensor, channel_gate=channel_gate, branches=self._branch_rows())
        self.pass_.run("three_body_forward", self.record, edges, output)
        return (output,)

    def adjoint(self, edges: Tensor) -> Tensors:
        tensor = edges.new_empty(self.pass_.near_edges, CHANNELS)
        channel_gate = edges.new_zeros(self.pass_.atoms, CHANNELS)
        self.record.hold(output_adjoint=edges, input_adjoint=torch.empty_like(tensor))
        self.pass_.run("three_body_adjoint", self.record, tensor, channel_gate)
        return edges, tensor, channel_gate

    def tangent(self, edges: Tensor, tensor: Tensor, channel_gate: Tensor) -> Tensors:
        gradient = edges.new_zeros(CHANNELS, 2 * self.pass_.units)
        self.weights[0].gradient = gradient.mT
        self.gate_curvature = torch.zeros_like(channel_gate)
        self.record.hold(gradient=gradient, curvature=self._branch_rows())
        self.pass_.run(
            "three_body_tangent", self.record, edges, tensor, channel_gate, self.gate_curvature
        )
        return (edges,)

    def reverse(self, edges: Tensor) -> OptionalTensors:
        self.pass_.run("three_body_reverse", self.record, edges, self.gate_curvature)
        return edges, None, self.gate_curvature

    def _branch_rows(self) -> Tensor:
        return self.pass_.workspace.take_rows(self.pass_.near_edges, 2 * self.pass_.units)


class EdgeMlp(Step):
    """The inputs begin with edges, radial, and the two atom projections [atoms, 2 units]."""

    to_atoms: bool

    def __init__(
        self, pass_: Pass, first: Weight, second: Weight, bias: Weight, radial: Weight
    ) -> None:
        self.pass_, self.weights = pass_, (first, second, bias, radial)
        is_trained = first.is_trained or second.is_trained
        self.record = MlpRecord(self.to_atoms, is_trained, not pass_.train)
        self.record.hold(
            first=_rows(first),
            second=_rows(second),
            bias=bias.value.reshape(1, -1),
            radial_weight=radial.value.mT.contiguous(),
        )

    def _forward(self, edges: Tensor, radial: Tensor, *projections_and_output: Tensor) -> None:
        hidden, branches = self.pass_.edge_rows(2), self.pass_.edge_rows(2)
        self.record.hold(edges=edges, radial=radial, hidden=hidden, branches=branches)
        self.pass_.run("edge_mlp_forward", self.record, *projections_and_output)

    def _adjoint(self, output: Tensor, bypass: Tensor | None) -> Tensors:
        train = self.pass_.train
        edges = self.pass_.edge_rows() if train or bypass is None else bypass
        radial = output.new_empty(self.pass_.edges, RADIAL)
        hidden_term = self.pass_.edge_rows(2) if train else None
        self.record.hold(output_adjoint=output, hidden_term=hidden_term)
        return edges, radial, *self._backward("edge_mlp_adjoint", output, bypass, edges, radial)

    def _tangent(self, *inputs_and_output: Tensor) -> None:
        units = self.pass_.units
        sizes = (2 * units, 2 * units, 2, RADIAL)  # as in MlpGradient
        gradient = inputs_and_output[0].new_zeros(sum(sizes), units)
        first, second, bias, radial = gradient.split(sizes)
        for weight, part in zip(self.weights, (first, second, bias, radial.mT), strict=True):
            weight.gradient = part
        self.record.hold(gradient=gradient, curvature=self.pass_.edge_rows(2))
        self.pass_.run("edge_mlp_tangent", self.record, *inputs_and_output)

    def _reverse(self, output: Tensor, bypass: Tensor | None) -> OptionalTensors:
        edges = self.pass_.edge_rows() if bypass is None else bypass
        return edges, None, *self._backward("edge_mlp_reverse", output, bypass, edges, None)

    def _backward(
        self,
        kernel: str,
        output: Tensor,
        bypass: Tensor | None,
        edges: Tensor,
        radial: Tensor | None,
    ) -> Tensors:
        centre, neighbour = output.new_zeros(2, self.pass_.atoms, 2 * self.pass_.units)
        arrays = BackwardRecord()
        arrays.hold(output=output, bypass=bypass, edges=edges, radial=radial)
        arrays.hold(from_centre=centre, from_neighbour=neighbour, deferred=self.pass_.deferred)
        self.pass_.run(kernel, self.record, arrays)
        return centre, neighbour


class EdgeUpdate(EdgeMlp):
    """The output is the new edges."""

    to_atoms = False

    def forward(self, edges: Tensor, *others: Tensor) -> Tensors:
        output = self.pass_.edge_rows() if self.pass_.train else edges
        self._forward(edges, *others, output)
        return (output,)

    def adjoint(self, edges: Tensor) -> Tensors:
        return self._adjoint(edges, edges)

    def tangent(self, edges: Tensor, *others: Tensor) -> Tensors:
        self._tangent(edges, *others, edges)
        return (edges,)

    def reverse(self, edges: Tensor) -> OptionalTensors:
        return self._reverse(edges, edges)


class AtomUpdate(EdgeMlp):
    """The last input is the atoms. The outputs are the new atoms, and the edges, handed on."""

    to_atoms = True

    def forward(self, edges: Tensor, *others: Tensor) -> Tensors:
        atoms = others[-1].clone()
        self._forward(edges, *others[:-1], atoms)
        return atoms, edges

    def adjoint(self, atoms: Tensor, edges: Tensor | None) -> Tensors:
        return *self._adjoint(atoms, edges), atoms

    def tangent(self, edges: Tensor, *others: Tensor) -> Tensors:
        atoms = others[-1].clone()
        self._tangent(edges, *others[:-1], atoms)
        return atoms, edges

    def reverse(self, atoms: Tensor, edges: Tensor | None) -> OptionalTensors:
        return *self._reverse(atoms, edges), atoms
