"""Steps that are linear in their inputs, and so have no curvature. They run on any device."""

import torch
from torch import Tensor

from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.kernels.tape import Step, Tensors, Weight


class Linear(Step):
    """rows [rows, in] x weight [..., in]^T, plus a bias or a second input."""

    def __init__(
        self, weight: Weight, bias: Weight | None = None, precision: Precision = FULL_PRECISION
    ) -> None:
        self.weight, self.bias = weight, bias
        self.weights = (weight,) if bias is None else (weight, bias)
        self.rounded, self.multiply = precision.operand, precision.multiply
        self.matrix = self._as_matrix(precision.operand(weight.value))

    def forward(self, rows: Tensor, addend: Tensor | None = None) -> Tensors:
        self.has_addend = addend is not None
        self.rows = self.rounded(rows)
        if self.bias is not None:
            addend = self.bias.value.flatten().to(self.rows.dtype)
        return (self.multiply(self._product, self.rows, self.matrix.mT, addend),)

    def adjoint(self, output: Tensor) -> Tensors:
        self.output_adjoint = self.rounded(output)
        rows = self.multiply(self._product, self.output_adjoint, self.matrix)
        return (rows, output) if self.has_addend else (rows,)

    def tangent(self, rows: Tensor, addend: Tensor | None = None) -> Tensors:
        rows = self.rounded(rows)
        if self.weight.is_trained:
            self._add_to_gradient(self.output_adjoint, rows)
        del self.output_adjoint
        return (self.multiply(self._product, rows, self.matrix.mT, addend),)

    def reverse(self, output: Tensor) -> tuple[Tensor | None, ...]:
        operand = self.rounded(output)
        if self.weight.is_trained:
            self._add_to_gradient(operand, self.rows)
        if self.bias is not None and self.bias.is_trained:
            self.bias.gradient = output.sum(dim=0, dtype=self.bias.value.dtype)
        rows = (
            self.multiply(self._product, operand, self.matrix) if self.leads_to_weights[0] else None
        )
        return (rows, output) if self.has_addend else (rows,)

    def _as_matrix(self, weight: Tensor) -> Tensor:
        return weight.flatten(0, -2)

    def _product(self, rows: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
        return rows.mm(matrix) if addend is None else torch.addmm(addend, rows, matrix)

    def _add_to_gradient(self, outputs: Tensor, inputs: Tensor) -> None:
        self.weight.gradient = self.multiply(self._outer, outputs, inputs, self.weight.gradient)

    def _outer(self, outputs: Tensor, inputs: Tensor, total: Tensor | None) -> Tensor:
        return outputs.mT.mm(inputs) if total is None else total.addmm_(outputs.mT, inputs)


class BranchLinear(Linear):
    """Each half of rows [rows, 2 in] times its own half of weight [2, out, in], plus a bias."""

    def _as_matrix(self, weight: Tensor) -> Tensor:
        return weight

    def _product(self, rows: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
        result = rows.new_empty(len(rows), 2 * matrix.shape[2])
        if addend is None:
            torch.bmm(_by_branch(rows), matrix, out=_by_branch(result))
        else:
            torch.baddbmm(addend.view(2, 1, -1), _by_branch(rows), matrix, out=_by_branch(result))
        return result

    def _outer(self, outputs: Tensor, inputs: Tensor, total: Tensor | None) -> Tensor:
        left, right = _by_branch(outputs).mT, _by_branch(inputs)
        return left.bmm(right) if total is None else total.baddbmm_(left, right)


def _by_branch(joined: Tensor) -> Tensor:
    """[rows, 2 width] to [2, rows, width], as a view."""
    return joined.unflatten(1, (2, -1)).transpose(0, 1)


class Lookup(Step):
    """Rows of a weight. It has no inputs, so the adjoint and tangent sweeps pass it by."""

    def __init__(self, table: Weight, index: Tensor) -> None:
        self.table, self.index = table, index
        self.weights = (table,)

    def forward(self) -> Tensors:
        return (self.table.value.index_select(0, self.index),)

    def reverse(self, output: Tensor) -> Tensors:
        self.table.gradient = torch.zeros_like(self.table.value).index_add_(0, self.index, output)
        return ()


class Unweighted(Step):
    """A fixed linear map is its own tangent, and both backward sweeps apply its transpose."""

    def tangent(self, *inputs: Tensor) -> Tensors:
        return self.forward(*inputs)

    def reverse(self, *outputs: Tensor) -> Tensors:
        return self.adjoint(*outputs)


class Add(Unweighted):
    def forward(self, first: Tensor, second: Tensor) -> Tensors:
        return (first + second,)

    def adjoint(self, output: Tensor) -> Tensors:
        return output, output


class Halves(Unweighted):
    def forward(self, joined: Tensor) -> Tensors:
        return joined.chunk(2, dim=1)

    def adjoint(self, first: Tensor, second: Tensor) -> Tensors:
        return (torch.cat([first, second], dim=1),)


class Cast(Unweighted):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def forward(self, values: Tensor) -> Tensors:
        self.input_dtype = values.dtype
        return (values.to(self.dtype),)

    def adjoint(self, output: Tensor) -> Tensors:
        return (output.to(self.input_dtype),)


class Gather(Unweighted):
    def __init__(self, index: Tensor) -> None:
        self.index = index

    def forward(self, rows: Tensor) -> Tensors:
        self.input_shape = rows.shape
        return (rows.index_select(0, self.index),)

    def adjoint(self, output: Tensor) -> Tensors:
        return (output.new_zeros(self.input_shape).index_add_(0, self.index, output),)


class ScatterAdd(Unweighted):
    def __init__(self, index: Tensor) -> None:
        self.index = index

    def forward(self, base: Tensor, rows: Tensor) -> Tensors:
        return (base.index_add(0, self.index, rows),)

    def adjoint(self, output: Tensor) -> Tensors:
        return output, output.index_select(0, self.index)
