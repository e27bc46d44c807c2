"""An MLP's hidden layer: silu(the edge's term + its centre's + its neighbour's).

The sum is [edges, 2 UNITS], as one product gives it. The result is [2, edges, UNITS], as the
batched product of the second layer takes it.
"""

import triton
import triton.language as tl

from mpi_train.kernels.triton.source.tiles import (
    add,
    inline,
    load,
    load_index,
    offsets,
    silu,
    store,
)


@inline
def _columns(rows, UNITS: tl.constexpr, WIDTH: tl.constexpr):
    """This program's, in the joined and in the stacked layout."""
    first = tl.program_id(1) * WIDTH
    stacked = first // UNITS * rows * UNITS + first % UNITS
    return first + tl.arange(0, WIDTH), stacked + tl.arange(0, WIDTH)


@triton.jit(do_not_specialize=["rows"])
def hidden_forward(
    term,  # the edge's, or its tangent; the sum replaces it
    from_centre,  # [atoms, 2 UNITS], with rows `stride` apart
    from_neighbour,
    centre,
    neighbour,
    total,  # in the tangent sweep, the forward sweep's sum
    output,
    stride,
    rows,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    column, stacked = _columns(rows, UNITS, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        joined = offsets(row, column, 2 * UNITS)
        x = load(term + joined, row, rows)
        x += tl.load(from_centre + offsets(load_index(centre, row, rows), column, stride))
        x += tl.load(from_neighbour + offsets(load_index(neighbour, row, rows), column, stride))
        store(term + joined, x, row, rows)
        if total is None:
            y, slope, bend = silu(x)
        else:
            value, slope, bend = silu(load(total + joined, row, rows))
            y = slope * x
        store(output + offsets(row, stacked, UNITS), y, row, rows)


@triton.jit(do_not_specialize=["rows"])
def hidden_backward(
    output,
    total,
    d_total,
    output_adjoint,
    centre,
    neighbour,
    term,
    from_centre,  # [atoms, 2 UNITS], added to
    from_neighbour,
    rows,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    column, stacked = _columns(rows, UNITS, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        joined, apart = offsets(row, column, 2 * UNITS), offsets(row, stacked, UNITS)
        value, slope, bend = silu(load(total + joined, row, rows))
        x = slope * load(output + apart, row, rows)
        if d_total is not None:
            x += bend * load(d_total + joined, row, rows) * load(output_adjoint + apart, row, rows)
        store(term + joined, x, row, rows)
        add(from_centre + offsets(load_index(centre, row, rows), column, 2 * UNITS), x)
        add(from_neighbour + offsets(load_index(neighbour, row, rows), column, 2 * UNITS), x)
