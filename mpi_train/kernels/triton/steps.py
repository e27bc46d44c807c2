"""The steps of `hidden.py`, `channels.py` and `readout.py` in `source/`, and a joint product."""

import math

import torch
from torch import Tensor

from mpi_train.kernels.linear import Linear
from mpi_train.kernels.tape import Step, Tensors, Weight
from mpi_train.kernels.triton.basis import CHANNELS, RADIAL
from mpi_train.kernels.triton.launch import launch, tile_width
from mpi_train.tensors import Graphs


class Pass:
    """What the Triton steps of one tape share."""

    def __init__(self, graphs: Graphs, units: int, blocks: int, storage: torch.dtype) -> None:
        """`storage` is the type of the MLPs' operands."""
        self.centre, self.neighbour = graphs.centre.int(), graphs.neighbour.int()
        self.atoms, self.edges = len(graphs.numbers), len(graphs.centre)
        self.units, self.storage = units, storage
        of_atoms, of_weights = self.atoms * (8 * units + CHANNELS), (3 * (RADIAL + 2) + 4) * units
        self._sums_of_a_sweep = blocks * (of_atoms + of_weights)
        self._zeros = graphs.vector.new_empty(0)

    def zeros(self, *shape: int) -> Tensor:
        """For sums, in float32. One kernel clears as many as a whole sweep needs."""
        size = math.prod(shape)
        if size > len(self._zeros):
            self._zeros = self._zeros.new_zeros(max(size, self._sums_of_a_sweep))
        taken, self._zeros = self._zeros[:size], self._zeros[size:]
        return taken.view(shape)


class JointLinear(Linear):
    """Several layers that read the same rows, in one product. The outputs are `widths` columns."""

    def __init__(
        self, pass_: Pass, layers: list[tuple[Weight, Weight | None]], widths: list[int]
    ) -> None:
        matrices = [weight.value.flatten(0, -2) for weight, _ in layers]
        biases = [
            pass_.zeros(len(matrix)) if bias is None else bias.value.flatten()
            for matrix, (_, bias) in zip(matrices, layers, strict=True)
        ]
        weights = tuple(weight for layer in layers for weight in layer if weight is not None)
        is_trained = any(weight.is_trained for weight in weights)
        self.joint_bias = Weight(torch.cat(biases), is_trained)
        super().__init__(Weight(torch.cat(matrices), is_trained), self.joint_bias)
        self.layers, self.widths, self.weights = layers, widths, weights
        self.heights = [len(matrix) for matrix in matrices]

    def forward(self, rows: Tensor) -> Tensors:  # type: ignore[override]
        return super().forward(rows)[0].split(self.widths, dim=1)

    def adjoint(self, *outputs: Tensor) -> Tensors:
        return super().adjoint(torch.cat(outputs, dim=1))

    def tangent(self, rows: Tensor) -> Tensors:  # type: ignore[override]
        return super().tangent(rows)[0].split(self.widths, dim=1)

    def reverse(self, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        rows = super().reverse(torch.cat(outputs, dim=1))
        for place, joint in enumerate((self.weight, self.joint_bias)):
            if joint.gradient is not None:
                for layer, part in zip(
                    self.layers, joint.gradient.split(self.heights), strict=True
                ):
                    if (weight := layer[place]) is not None:
                        weight.gradient = part
        return rows


class Hidden(Step):
    """(the edges' term [edges, 2 units], the centres', the neighbours') to [2 edges, units].

    It overwrites the edges' term, of which it is the only reader.
    """

    def __init__(self, pass_: Pass) -> None:
        self.pass_ = pass_

    def forward(self, term: Tensor, centre: Tensor, neighbour: Tensor) -> Tensors:
        self.total = term
        return self._forward(term, from_centre=centre, from_neighbour=neighbour)

    def adjoint(self, output: Tensor) -> Tensors:
        self.output_adjoint = output
        return self._backward(output=output)

    def tangent(self, term: Tensor, centre: Tensor, neighbour: Tensor) -> Tensors:
        self.d_total = term
        return self._forward(term, from_centre=centre, from_neighbour=neighbour, total=self.total)

    def reverse(self, output: Tensor) -> Tensors:
        return self._backward(
            output=output, d_total=self.d_total, output_adjoint=self.output_adjoint
        )

    def _forward(self, term: Tensor, **reads: Tensor) -> Tensors:
        output = term.new_empty(2 * self.pass_.edges, self.pass_.units)
        stride = reads["from_centre"].stride(0)
        self._launch(
            "hidden.hidden_forward", reads, {"term": term}, {"output": output}, stride=stride
        )
        return (output,)

    def _backward(self, **reads: Tensor) -> Tensors:
        pass_, term = self.pass_, torch.empty_like(self.total)
        centre, neighbour = pass_.zeros(2, pass_.atoms, 2 * pass_.units)
        sums = {"from_centre": centre, "from_neighbour": neighbour}
        self._launch("hidden.hidden_backward", reads | {"total": self.total}, sums, {"term": term})
        return term, centre, neighbour

    def _launch(
        self,
        kernel: str,
        reads: dict[str, Tensor],
        changes: dict[str, Tensor],
        writes: dict[str, Tensor],
        **numbers: int,
    ) -> None:
        centre, neighbour, units = self.pass_.centre, self.pass_.neighbour, self.pass_.units
        reads, width = reads | {"centre": centre, "neighbour": neighbour}, tile_width(units)
        numbers |= {"parts": 2 * units // width, "UNITS": units}
        launch(kernel, len(centre), width, reads, changes=changes, writes=writes, **numbers)


class ChannelGate(Step):
    """(three-body tensor, the atoms' gate before its sigmoid) to their product on each edge."""

    def __init__(self, pass_: Pass) -> None:
        self.pass_ = pass_
        self.reads = {"centre": pass_.centre}
        self.strides: dict[str, int] = {}

    def forward(self, tensor: Tensor, gate: Tensor) -> Tensors:
        self.reads |= {"tensor": tensor, "gate": gate}
        self.strides["stride"] = gate.stride(0)
        return self._forward(tensor)

    def adjoint(self, output: Tensor) -> Tensors:
        self.output_adjoint, tensor = output, torch.empty_like(output)
        return tensor, self._backward(tensor, output=output)

    def tangent(self, tensor: Tensor, gate: Tensor) -> Tensors:
        self.reads |= {"d_tensor": tensor, "d_gate": gate}
        self.strides["d_stride"] = gate.stride(0)
        return self._forward(tensor)

    def reverse(self, output: Tensor) -> tuple[None, Tensor]:
        return None, self._backward(None, output=output, output_adjoint=self.output_adjoint)

    def _forward(self, like: Tensor) -> Tensors:
        output = torch.empty_like(like)
        kernel, writes = "channels.channels_forward", {"output": output}
        launch(kernel, len(like), CHANNELS, self.reads, changes={}, writes=writes, **self.strides)
        return (output,)

    def _backward(self, tensor: Tensor | None, **reads: Tensor) -> Tensor:
        gate = self.pass_.zeros(self.pass_.atoms, CHANNELS)
        launch(
            "channels.channels_backward",
            self.pass_.edges,
            CHANNELS,
            reads | self.reads,
            changes={"to_gate": gate},
            writes={"to_tensor": tensor},
            **self.strides,
        )
        return gate


class Activation(Step):
    """SiLU. Or if `is_gated`, branches [2 atoms, 1] to the first times the second's sigmoid."""

    def __init__(self, is_gated: bool) -> None:
        self.is_gated = is_gated

    def forward(self, values: Tensor) -> Tensors:
        self.reads = {"x": values}
        return self._forward(values)

    def adjoint(self, output: Tensor) -> Tensors:
        self.output_adjoint = output.contiguous()
        return self._backward(output=self.output_adjoint)

    def tangent(self, values: Tensor) -> Tensors:
        self.reads["d_x"] = values
        return self._forward(values)

    def reverse(self, output: Tensor) -> Tensors:
        return self._backward(output=output.contiguous(), output_adjoint=self.output_adjoint)

    def _forward(self, like: Tensor) -> Tensors:
        output = like.new_empty(len(like) // 2 if self.is_gated else len(like), like.shape[1])
        kernel, writes = "readout.activation_forward", {"output": output}
        launch(kernel, output.numel(), 1, self.reads, writes=writes, GATED=self.is_gated)
        return (output,)

    def _backward(self, **reads: Tensor) -> Tensors:
        values, rows = torch.empty_like(self.reads["x"]), reads["output"].numel()
        kernel, writes = "readout.activation_backward", {"to_x": values}
        launch(kernel, rows, 1, reads | self.reads, writes=writes, GATED=self.is_gated)
        return (values,)
