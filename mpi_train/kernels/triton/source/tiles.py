"""What the kernels share. `row` is [ROWS] and `column` is [WIDTH]."""

import triton
import triton.language as tl

RADIAL = tl.constexpr(4)


def inline(function):
    """For what kernels call. The interpreter can call Python's own, several times as fast."""
    compiled = triton.jit(function)
    return compiled if isinstance(compiled, triton.JITFunction) else function


@inline
def offsets(row, column, stride):
    return row[:, None] * stride + column[None, :]


@inline
def load(pointers, row, rows):
    return tl.load(pointers, mask=row[:, None] < rows, other=0.0).to(tl.float32)


@inline
def store(pointers, values, row, rows):
    tl.store(pointers, values, mask=row[:, None] < rows)


@inline
def load_index(index, row, rows):
    return tl.load(index + row, mask=row < rows, other=0)


@inline
def load_component(array, component, row, rows):
    """[ROWS, 1], from an array [components, rows]."""
    return tl.load(array + component * rows + row, mask=row < rows, other=0.0)[:, None]


@inline
def store_row_sums(array, component, values, row, rows):
    """To an array [components, rows]."""
    tl.store(array + component * rows + row, tl.sum(values, axis=1), mask=row < rows)


@inline
def add(pointers, values):
    tl.atomic_add(pointers, values, sem="relaxed")


@inline
def sigmoid(x):
    """With its first and second derivatives."""
    s = 1.0 / (1.0 + tl.exp(-x))
    slope = s * (1.0 - s)
    return s, slope, slope * (1.0 - 2.0 * s)


@inline
def silu(x):
    """With its first and second derivatives."""
    s, slope, bend = sigmoid(x)
    return x * s, s + x * slope, 2.0 * slope + x * bend
