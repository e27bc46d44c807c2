"""The readout's activations, on flat arrays: silu(x), or with GATED, value times sigmoid(gate).

With GATED, x is [2, rows]: the values and then the gates.
"""

import triton
import triton.language as tl

from mpi_train.kernels.triton.source.tiles import sigmoid, silu


@triton.jit(do_not_specialize=["rows"])
def activation_forward(
    x, d_x, output, rows, GATED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        inside = row < rows
        first = tl.load(x + row, inside, 0.0)
        if GATED:
            s, slope, bend = sigmoid(tl.load(x + rows + row, inside, 0.0))
            y = first * s
            if d_x is not None:
                y = s * tl.load(d_x + row, inside, 0.0)
                y += first * slope * tl.load(d_x + rows + row, inside, 0.0)
        else:
            y, slope, bend = silu(first)
            if d_x is not None:
                y = slope * tl.load(d_x + row, inside, 0.0)
        tl.store(output + row, y, inside)


@triton.jit(do_not_specialize=["rows"])
def activation_backward(
    output,
    x,
    d_x,
    output_adjoint,
    to_x,
    rows,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        inside = row < rows
        first, y = tl.load(x + row, inside, 0.0), tl.load(output + row, inside, 0.0)
        if d_x is not None:
            adjoint = tl.load(output_adjoint + row, inside, 0.0)
            d_first = tl.load(d_x + row, inside, 0.0)
        if GATED:
            s, slope, bend = sigmoid(tl.load(x + rows + row, inside, 0.0))
            to_first, to_gate = y * s, y * first * slope
            if d_x is not None:
                d_gate = tl.load(d_x + rows + row, inside, 0.0)
                to_first += adjoint * slope * d_gate
                to_gate += adjoint * (slope * d_first + first * bend * d_gate)
            tl.store(to_x + rows + row, to_gate, inside)
        else:
            value, slope, bend = silu(first)
            to_first = y * slope
            if d_x is not None:
                to_first += adjoint * bend * d_first
        tl.store(to_x + row, to_first, inside)
