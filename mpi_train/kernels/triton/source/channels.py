"""The three-body tensor [edges, WIDTH] times sigmoid(its centre's gate [atoms, WIDTH])."""

import triton
import triton.language as tl

from mpi_train.kernels.triton.source.tiles import add, load, load_index, offsets, sigmoid, store


@triton.jit(do_not_specialize=["rows"])
def channels_forward(
    tensor,
    gate,
    d_tensor,
    d_gate,
    centre,
    output,
    stride,
    d_stride,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    column = tl.arange(0, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        here, atom = offsets(row, column, WIDTH), load_index(centre, row, rows)
        t = load(tensor + here, row, rows)
        s, slope, bend = sigmoid(tl.load(gate + offsets(atom, column, stride)))
        if d_tensor is None:
            y = t * s
        else:
            d_s = slope * tl.load(d_gate + offsets(atom, column, d_stride))
            y = load(d_tensor + here, row, rows) * s + t * d_s
        store(output + here, y, row, rows)


@triton.jit(do_not_specialize=["rows"])
def channels_backward(
    output,
    tensor,
    gate,
    d_tensor,
    d_gate,
    output_adjoint,
    centre,
    to_tensor,  # in the adjoint sweep only: no weight comes before the tensor
    to_gate,  # added to
    stride,
    d_stride,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    column = tl.arange(0, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        here, atom = offsets(row, column, WIDTH), load_index(centre, row, rows)
        y, t = load(output + here, row, rows), load(tensor + here, row, rows)
        s, slope, bend = sigmoid(tl.load(gate + offsets(atom, column, stride)))
        x = y * t * slope
        if d_tensor is None:
            store(to_tensor + here, y * s, row, rows)
        else:
            d_slope = bend * tl.load(d_gate + offsets(atom, column, d_stride))
            d_product = load(d_tensor + here, row, rows) * slope + t * d_slope
            x += load(output_adjoint + here, row, rows) * d_product
        add(to_gate + offsets(atom, column, WIDTH), x)
