"""The radial basis, and the three-body tensor before its sum over each channel's moments.

For each of the WIDTH moments, an edge gives P = envelope x Bessel function x harmonic to its
centre's sum M, and takes Q (M - P) from it, with Q = envelope x harmonic. `given` and `taken` are
[4, edges, WIDTH]: P or Q, then its derivatives by the edge vector. Vectors are [3, edges].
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
    store,
    store_row_sums,
)

# The rows of `table`, which `moment_table` in `../basis.py` makes.
INVERSE_CUTOFF, FREQUENCY = tl.constexpr(0), tl.constexpr(1)
OF_SINE, OF_COSINE, FACTORS = tl.constexpr(2), tl.constexpr(6), tl.constexpr(10)


@inline
def _entry(table, number, WIDTH: tl.constexpr):
    return tl.load(table + number * WIDTH + tl.arange(0, WIDTH))[None, :]


@inline
def _series(table, first, p, WIDTH: tl.constexpr):
    """The sum of coefficient x p^k for k from 1 to 4, and its derivative by r = 1 / p."""
    c1, c2 = _entry(table, first, WIDTH), _entry(table, first + 1, WIDTH)
    c3, c4 = _entry(table, first + 2, WIDTH), _entry(table, first + 3, WIDTH)
    slope = -p * p * (c1 + p * (2.0 * c2 + p * (3.0 * c3 + p * 4.0 * c4)))
    return p * (c1 + p * (c2 + p * (c3 + p * c4))), slope


@inline
def _factor(table, first, x, y, z, WIDTH: tl.constexpr):
    """A linear factor of the harmonics, and its part that depends on the direction."""
    varying = _entry(table, first + 1, WIDTH) * x + _entry(table, first + 2, WIDTH) * y
    varying += _entry(table, first + 3, WIDTH) * z
    return _entry(table, first, WIDTH) + varying, varying


@inline
def _length(vector, row, rows):
    """[ROWS, 1]. Beyond the last edge, it is beyond any cutoff."""
    x = tl.load(vector + row, mask=row < rows, other=1000.0)[:, None]
    y, z = load_component(vector, 1, row, rows), load_component(vector, 2, row, rows)
    return tl.sqrt(x * x + y * y + z * z)


@inline
def _dot(first, second, COMPONENTS: tl.constexpr, row, rows):
    """[ROWS], from two arrays [COMPONENTS, rows]."""
    total = tl.load(first + row, row < rows, 0.0) * tl.load(second + row, row < rows, 0.0)
    for n in tl.static_range(1, COMPONENTS):
        at = n * rows + row
        total += tl.load(first + at, row < rows, 0.0) * tl.load(second + at, row < rows, 0.0)
    return total


@inline
def _along(terms, direction, here, row, rows, WIDTH: tl.constexpr):
    """The tangent of P or Q."""
    total = load(terms + rows * WIDTH + here, row, rows) * load_component(direction, 0, row, rows)
    for axis in tl.static_range(1, 3):
        slope = load(terms + (axis + 1) * rows * WIDTH + here, row, rows)
        total += slope * load_component(direction, axis, row, rows)
    return total


@triton.jit(do_not_specialize=["rows"])
def radial_forward(
    vector,
    table,  # [1 + RADIAL, WIDTH]: frequencies, then each function's share of sin(frequency r) / r
    radial,
    slopes,  # [RADIAL, edges], the derivatives by r, over r
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        r, frequency = _length(vector, row, rows), _entry(table, 0, WIDTH)
        p = 1.0 / r
        wave = tl.sin(frequency * r) * p
        slope = (frequency * tl.cos(frequency * r) - wave) * (p * p)
        for n in tl.static_range(RADIAL):
            store_row_sums(radial, n, wave * _entry(table, 1 + n, WIDTH), row, rows)
            store_row_sums(slopes, n, slope * _entry(table, 1 + n, WIDTH), row, rows)


@triton.jit(do_not_specialize=["rows"])
def radial_tangent(
    vector, direction, slopes, d_radial, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        stretch = _dot(vector, direction, 3, row, rows)
        for n in tl.static_range(RADIAL):
            slope = tl.load(slopes + n * rows + row, mask=row < rows, other=0.0)
            tl.store(d_radial + n * rows + row, slope * stretch, mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def moment_terms(vector, table, given, taken, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    column = tl.arange(0, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        here, r = offsets(row, column, WIDTH), _length(vector, row, rows)
        p = 1.0 / r

        inverse_cutoff = _entry(table, INVERSE_CUTOFF, WIDTH)
        q = tl.minimum(r * inverse_cutoff, 1.0)
        rest = 1.0 - q
        envelope = rest * rest * rest * (1.0 + q * (3.0 + 6.0 * q))
        envelope_slope = -30.0 * q * q * rest * rest * inverse_cutoff

        frequency = _entry(table, FREQUENCY, WIDTH)
        sine, cosine = tl.sin(frequency * r), tl.cos(frequency * r)
        s, s_slope = _series(table, OF_SINE, p, WIDTH)
        c, c_slope = _series(table, OF_COSINE, p, WIDTH)
        bessel = s * sine + c * cosine
        bessel_slope = (s_slope - frequency * c) * sine + (c_slope + frequency * s) * cosine

        x, y = load_component(vector, 0, row, rows) * p, load_component(vector, 1, row, rows) * p
        z = load_component(vector, 2, row, rows) * p
        f, f_varying = _factor(table, FACTORS, x, y, z, WIDTH)
        g, g_varying = _factor(table, FACTORS + 4, x, y, z, WIDTH)
        h, h_varying = _factor(table, FACTORS + 8, x, y, z, WIDTH)
        harmonic, outward = f * g * h, f_varying * g * h + f * g_varying * h + f * g * h_varying
        Q = envelope * harmonic
        store(taken + here, Q, row, rows)
        store(given + here, bessel * Q, row, rows)
        for axis in tl.static_range(1, 4):
            u = load_component(vector, axis - 1, row, rows) * p
            turn = _entry(table, FACTORS + axis, WIDTH) * g * h
            turn += _entry(table, FACTORS + 4 + axis, WIDTH) * f * h
            turn += _entry(table, FACTORS + 8 + axis, WIDTH) * f * g
            slope = envelope_slope * harmonic * u + envelope * (turn - outward * u) * p
            there = axis * rows * WIDTH + here
            store(taken + there, slope, row, rows)
            store(given + there, bessel * slope + bessel_slope * Q * u, row, rows)


@triton.jit(do_not_specialize=["rows"])
def moment_sums(
    terms, direction, factor, centre, sums, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr
):
    """Adds P or Q to the centre: as it is, or its tangent, or times `factor` [edges, WIDTH]."""
    column = tl.arange(0, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        here = offsets(row, column, WIDTH)
        if direction is None:
            term = load(terms + here, row, rows)
        else:
            term = _along(terms, direction, here, row, rows, WIDTH)
        if factor is not None:
            term *= load(factor + here, row, rows)
        add(sums + offsets(load_index(centre, row, rows), column, WIDTH), term)


@triton.jit(do_not_specialize=["rows"])
def pairs_forward(
    given,
    taken,
    sums,
    direction,
    d_sums,
    centre,
    pairs,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    column = tl.arange(0, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        here = offsets(row, column, WIDTH)
        atom = offsets(load_index(centre, row, rows), column, WIDTH)
        Q = load(taken + here, row, rows)
        others = tl.load(sums + atom) - load(given + here, row, rows)
        if direction is None:
            y = Q * others
        else:
            d_others = tl.load(d_sums + atom) - _along(given, direction, here, row, rows, WIDTH)
            y = _along(taken, direction, here, row, rows, WIDTH) * others + Q * d_others
        store(pairs + here, y, row, rows)


@triton.jit(do_not_specialize=["rows"])
def basis_backward(
    radial,  # these three are adjoints
    pairs,
    sums_adjoint,
    vector,
    slopes,
    given,
    taken,
    sums,
    centre,
    to_vector,
    rows,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
):
    column = tl.arange(0, WIDTH)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = start + tl.arange(0, ROWS)
        here = offsets(row, column, WIDTH)
        atom = offsets(load_index(centre, row, rows), column, WIDTH)
        y = load(pairs + here, row, rows)
        to_given = tl.load(sums_adjoint + atom) - y * load(taken + here, row, rows)
        to_taken = y * (tl.load(sums + atom) - load(given + here, row, rows))
        stretch = _dot(slopes, radial, RADIAL, row, rows)
        for axis in tl.static_range(3):
            there = (axis + 1) * rows * WIDTH + here
            terms = to_given * load(given + there, row, rows)
            terms += to_taken * load(taken + there, row, rows)
            component = tl.load(vector + axis * rows + row, mask=row < rows, other=0.0)
            total = tl.sum(terms, axis=1) + stretch * component
            tl.store(to_vector + axis * rows + row, total, mask=row < rows)
