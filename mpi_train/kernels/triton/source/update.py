"""The update A B D, with A = silu(a), B = sigmoid(b), and the decay D = d or silu(d).

`branches` holds a and b, as [2, edges, UNITS] if STACKED, or else as [edges, 2 UNITS].
d is radial [RADIAL, edges] times weight [RADIAL, UNITS]. A factor whose input is None is 1.
The update goes to the edge itself, or with `centre`, to its centre atom.
"""

import triton
import triton.language as tl

from mpi_train.kernels.triton.source.tiles import (
    RADIAL,
    add,
    inline,
    load,
    load_component,
    load_index,
    offsets,
    sigmoid,
    silu,
    store,
    store_row_sums,
)


@inline
def _branch_offsets(branch, row, column, rows, UNITS: tl.constexpr, STACKED: tl.constexpr):
    if STACKED:
        where = offsets(row, branch * rows * UNITS + column, UNITS)
    else:
        where = offsets(row, branch * UNITS + column, 2 * UNITS)
    return where


@inline
def _load_branches(branches, bias, row, column, rows, UNITS: tl.constexpr, STACKED: tl.constexpr):
    a = load(branches + _branch_offsets(0, row, column, rows, UNITS, STACKED), row, rows)
    b = load(branches + _branch_offsets(1, row, column, rows, UNITS, STACKED), row, rows)
    if bias is not None:
        a += tl.load(bias + column)[None, :]
        b += tl.load(bias + UNITS + column)[None, :]
    return a, b


@inline
def _expand(radial, weight, row, column, rows, UNITS: tl.constexpr):
    d = load_component(radial, 0, row, rows) * tl.load(weight + column)[None, :]
    for n in tl.static_range(1, RADIAL):
        d += load_component(radial, n, row, rows) * tl.load(weight + n * UNITS + column)[None, :]
    return d


@inline
def _weight_term(n, radial, to_d, d_radial, d_adjoint, row, rows):
    term = load_component(radial, n, row, rows) * to_d
    return term + load_component(d_radial, n, row, rows) * d_adjoint


@triton.jit(do_not_specialize=["rows"])
def update_forward(
    base,  # [edges, UNITS], to which the update is added; or its tangent
    branches,
    radial,
    d_branches,
    d_radial,
    bias,
    weight,
    centre,
    output,  # with `centre`, [atoms, UNITS], added to
    rounded,  # the output again, in 16 bits
    rows,
    STACKED: tl.constexpr,
    SILU_DECAY: tl.constexpr,
    TANGENT: tl.constexpr,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        gate, d_gate, decay, d_decay = 1.0, 0.0, 1.0, 0.0
        if branches is not None:
            a, b = _load_branches(branches, bias, row, column, rows, UNITS, STACKED)
            A, slope_a, bend_a = silu(a)
            B, slope_b, bend_b = sigmoid(b)
            gate = A * B
            if TANGENT:
                d_a, d_b = _load_branches(d_branches, None, row, column, rows, UNITS, STACKED)
                d_gate = slope_a * d_a * B + A * slope_b * d_b
        if radial is not None:
            decay, slope_d = _expand(radial, weight, row, column, rows, UNITS), 1.0
            if SILU_DECAY:
                decay, slope_d, bend_d = silu(decay)
            if TANGENT:
                d_decay = slope_d * _expand(d_radial, weight, row, column, rows, UNITS)
        if TANGENT:
            y = d_gate * decay + gate * d_decay
        else:
            y = gate * decay

        if centre is not None:
            # Beyond the last edge, the decay and its tangent are 0.
            add(output + offsets(load_index(centre, row, rows), column, UNITS), y)
        else:
            here = offsets(row, column, UNITS)
            if base is not None:
                y += load(base + here, row, rows)
            store(output + here, y, row, rows)
            if rounded is not None:
                store(rounded + here, y, row, rows)


@triton.jit(do_not_specialize=["rows"])
def update_backward(
    output,
    rounded,  # the part of `output` that came by way of the 16-bit copy
    branches,
    radial,
    d_branches,
    d_radial,
    output_adjoint,  # in the reverse sweep, the adjoint sweep's `output` and `rounded` together
    bias,
    weight,
    centre,
    to_base,  # `output` and `rounded` together
    to_branches,
    to_radial,  # [UNITS / WIDTH, RADIAL, edges], in the adjoint sweep: each program's part
    to_bias,  # added to, in the reverse sweep
    to_weight,  # likewise
    rows,
    STACKED: tl.constexpr,
    SILU_DECAY: tl.constexpr,
    UNITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    zeros = tl.zeros((ROWS, WIDTH), tl.float32)
    sum_a, sum_b, sum_0, sum_1, sum_2, sum_3 = zeros, zeros, zeros, zeros, zeros, zeros
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        # Beyond the last edge, y or the decay is 0, and so is the radial basis. So are the sums.
        if centre is not None:
            here = offsets(load_index(centre, row, rows), column, UNITS)
            y = tl.load(output + here)
            if output_adjoint is not None:
                adjoint = tl.load(output_adjoint + here)
        else:
            here = offsets(row, column, UNITS)
            y = load(output + here, row, rows)
            if rounded is not None:
                y += load(rounded + here, row, rows)
                store(to_base + here, y, row, rows)
            if output_adjoint is not None:
                adjoint = load(output_adjoint + here, row, rows)

        gate, d_gate, decay, slope_d, bend_d, d_d = 1.0, 0.0, 1.0, 1.0, 0.0, 0.0
        if radial is not None:
            decay = _expand(radial, weight, row, column, rows, UNITS)
            if SILU_DECAY:
                decay, slope_d, bend_d = silu(decay)
            if output_adjoint is not None:
                d_d = _expand(d_radial, weight, row, column, rows, UNITS)

        if branches is not None:
            a, b = _load_branches(branches, bias, row, column, rows, UNITS, STACKED)
            A, slope_a, bend_a = silu(a)
            B, slope_b, bend_b = sigmoid(b)
            gate, to_gate = A * B, y * decay
            if output_adjoint is not None:
                to_gate += adjoint * slope_d * d_d
            to_a, to_b = to_gate * slope_a * B, to_gate * A * slope_b
            if output_adjoint is not None:
                d_a, d_b = _load_branches(d_branches, None, row, column, rows, UNITS, STACKED)
                d_gate = slope_a * d_a * B + A * slope_b * d_b
                gate_adjoint, mixed = adjoint * decay, slope_a * slope_b
                to_a += gate_adjoint * (bend_a * B * d_a + mixed * d_b)
                to_b += gate_adjoint * (A * bend_b * d_b + mixed * d_a)
            first = _branch_offsets(0, row, column, rows, UNITS, STACKED)
            second = _branch_offsets(1, row, column, rows, UNITS, STACKED)
            store(to_branches + first, to_a, row, rows)
            store(to_branches + second, to_b, row, rows)
            if to_bias is not None:
                sum_a += to_a
                sum_b += to_b

        if to_radial is not None:
            to_d = y * gate * slope_d
            for n in tl.static_range(RADIAL):
                terms = to_d * tl.load(weight + n * UNITS + column)[None, :]
                store_row_sums(to_radial, tl.program_id(1) * RADIAL + n, terms, row, rows)
        if to_weight is not None:
            to_d = (y * gate + adjoint * d_gate) * slope_d + adjoint * gate * bend_d * d_d
            d_adjoint = adjoint * gate * slope_d
            sum_0 += _weight_term(0, radial, to_d, d_radial, d_adjoint, row, rows)
            sum_1 += _weight_term(1, radial, to_d, d_radial, d_adjoint, row, rows)
            sum_2 += _weight_term(2, radial, to_d, d_radial, d_adjoint, row, rows)
            sum_3 += _weight_term(3, radial, to_d, d_radial, d_adjoint, row, rows)

    if to_bias is not None:
        add(to_bias + column, tl.sum(sum_a, axis=0))
        add(to_bias + UNITS + column, tl.sum(sum_b, axis=0))
    if to_weight is not None:
        add(to_weight + column, tl.sum(sum_0, axis=0))
        add(to_weight + UNITS + column, tl.sum(sum_1, axis=0))
        add(to_weight + 2 * UNITS + column, tl.sum(sum_2, axis=0))
        add(to_weight + 3 * UNITS + column, tl.sum(sum_3, axis=0))
