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
        rows = self.multiply(self._transposed, self.output_adjoint, self.matrix)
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
            self.bias.gradient = self._sum_of_rows(output, self.bias.value.dtype)
        rows = None
        if self.leads_to_weights[0]:
            rows = self.multiply(self._transposed, operand, self.matrix)
        return (rows, output) if self.has_addend else (rows,)

    def _as_matrix(self, weight: Tensor) -> Tensor:
        return weight.flatten(0, -2)

    def _product(self, rows: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
        return rows.mm(matrix) if addend is None else torch.addmm(addend, rows, matrix)

    def _transposed(self, outputs: Tensor, matrix: Tensor) -> Tensor:
        return outputs.mm(matrix)

    def _sum_of_rows(self, outputs: Tensor, dtype: torch.dtype) -> Tensor:
        return outputs.sum(dim=0, dtype=dtype)

    def _add_to_gradient(self, outputs: Tensor, inputs: Tensor) -> None:
        self.weight.gradient = self.multiply(self._outer, outputs, inputs, self.weight.gradient)

    def _outer(self, outputs: Tensor, inputs: Tensor, total: Tensor | None) -> Tensor:
        return outputs.mT.mm(inputs) if total is None else total.addmm_(outputs.mT, inputs)


class BranchLinear(Linear):
    """Each branch of stacked rows [2 rows, in] times its own half of weight [2, out, in].

    Stacked, each branch is contiguous, where Ascend would copy a strided one before every use.
    Its `baddbmm` takes six kernels and refuses an empty batch, and its `bmm` does not split a long
    sum among the cores. So only a product with neither an addend nor a sum over rows is batched.
    """

    def _as_matrix(self, weight: Tensor) -> Tensor:
        return weight

    def _inputs_by_branch(self, rows: Tensor) -> Tensor:
        return _by_branch(rows)

    def _product(self, rows: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
        if addend is None:
            return _by_branch(rows).bmm(matrix).flatten(0, 1)
        return _products(_by_branch(rows), matrix, _by_branch(addend)).flatten(0, 1)

    def _transposed(self, outputs: Tensor, matrix: Tensor) -> Tensor:
        return _by_branch(outputs).bmm(matrix).flatten(0, 1)

    def _sum_of_rows(self, outputs: Tensor, dtype: torch.dtype) -> Tensor:
        return _by_branch(outputs).sum(dim=1, dtype=dtype)

    def _outer(self, outputs: Tensor, inputs: Tensor, total: Tensor | None) -> Tensor:
        left, right = _by_branch(outputs).mT, self._inputs_by_branch(inputs)
        if total is None:
            return _products(left, right, None)
        for branch, part in enumerate(total):
            part.addmm_(left[branch], right[branch])
        return total


class ForkLinear(BranchLinear):
    """The same rows [rows, in] times each half of weight [2, out, in], stacked as [2 rows, out]."""

    def _inputs_by_branch(self, rows: Tensor) -> Tensor:
        return rows.expand(2, -1, -1)

    def _product(self, rows: Tensor, matrix: Tensor, addend: Tensor | None = None) -> Tensor:
        addends = None if addend is None else _by_branch(addend)
        return _products(self._inputs_by_branch(rows), matrix, addends).flatten(0, 1)

    def _transposed(self, outputs: Tensor, matrix: Tensor) -> Tensor:
        first, second = _by_branch(outputs)
        return first.mm(matrix[0]).addmm_(second, matrix[1])


def _by_branch(stacked: Tensor) -> Tensor:
    """[2 rows, ...] to [2, rows, ...], as a view."""
    return stacked.unflatten(0, (2, -1))


def _products(left: Tensor, right: Tensor, addend: Tensor | None) -> Tensor:
    """`left @ right + addend`, by one plain product for each entry of their first axis."""
    result = left.new_empty(len(left), left.shape[1], right.shape[2])
    for branch, part in enumerate(result):
        if addend is None:
            torch.mm(left[branch], right[branch], out=part)
        else:
            torch.addmm(addend[branch], left[branch], right[branch], out=part)
    return result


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


class FixedLinear(Step):
    """A fixed linear map is its own tangent, and both backward sweeps apply its transpose."""

    def tangent(self, *inputs: Tensor) -> Tensors:
        return self.forward(*inputs)

    def reverse(self, *outputs: Tensor) -> Tensors:
        return self.adjoint(*outputs)


class Add(FixedLinear):
    def forward(self, first: Tensor, second: Tensor) -> Tensors:
        return (first + second,)

    def adjoint(self, output: Tensor) -> Tensors:
        return output, output


class Halves(FixedLinear):
    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, joined: Tensor) -> Tensors:
        return joined.chunk(2, self.dim)

    def adjoint(self, first: Tensor, second: Tensor) -> Tensors:
        return (torch.cat([first, second], self.dim),)


class Cast(FixedLinear):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def forward(self, values: Tensor) -> Tensors:
        self.input_dtype = values.dtype
        return (values.to(self.dtype),)

    def adjoint(self, output: Tensor) -> Tensors:
        return (output.to(self.input_dtype),)


class Gather(FixedLinear):
    def __init__(self, index: Tensor) -> None:
        self.index = index

    def forward(self, rows: Tensor) -> Tensors:
        self.input_shape = rows.shape
        return (rows.index_select(0, self.index),)

    def adjoint(self, output: Tensor) -> Tensors:
        return (output.new_zeros(self.input_shape).index_add_(0, self.index, output),)


class GatherEnds(FixedLinear):
    """The sum, in `dtype`, of rows of two tables, each seen as [rows, width]."""

    def __init__(self, first: Tensor, second: Tensor, width: int, dtype: torch.dtype) -> None:
        self.indices, self.width, self.dtype = (first, second), width, dtype

    def forward(self, *tables: Tensor) -> Tensors:
        self.table_shape, self.table_dtype = tables[0].shape, tables[0].dtype
        # Tables have far fewer rows than the result, so they are rounded first.
        first, second = (
            table.to(self.dtype).view(-1, self.width).index_select(0, index)
            for table, index in zip(tables, self.indices, strict=True)
        )
        return (first.add_(second),)

    def adjoint(self, output: Tensor) -> Tensors:
        output = output.to(self.table_dtype)
        tables = output.new_zeros(2, *self.table_shape).unbind()
        for table, index in zip(tables, self.indices, strict=True):
            table.view(-1, self.width).index_add_(0, index, output)
        return tables


class ScatterAdd(FixedLinear):
    def __init__(self, index: Tensor) -> None:
        self.index = index

    def forward(self, base: Tensor, rows: Tensor) -> Tensors:
        # Out of place, torch_npu would copy the base twice.
        return (base.clone().index_add_(0, self.index, rows),)

    def adjoint(self, output: Tensor) -> Tensors:
        return output, output.index_select(0, self.index)
