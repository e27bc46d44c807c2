"""The distinct compositions of a data set, and the reference energies that they determine."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.linalg
from ase.data import chemical_symbols

from mpi_train.data.dataset import Subset
from mpi_train.model.record import atom_counts
from mpi_train.records import Flags, Floats, Integers

ROUNDING = 1e-7  # of a singular value of fractions, against the largest
ROWS_AT_ONCE = 4096


class Compositions(NamedTuple):
    counts: Integers  # [compositions, max_z + 1], of the reduced formula, by atomic number
    of_frame: Integers  # [frames], rows of `counts`

    @classmethod
    def of(cls, subset: Subset, size: int) -> "Compositions":
        """`size` is max_z + 1."""
        data, rows = subset
        found: dict[bytes, int] = {}
        of_frame = []
        for start in range(0, len(rows), ROWS_AT_ONCE):
            part = data.composition(rows[start : start + ROWS_AT_ONCE], np.arange(size))
            counts = part.astype(np.int32)
            counts //= np.gcd.reduce(counts, axis=1, keepdims=True)
            of_frame += [found.setdefault(row.tobytes(), len(found)) for row in counts]
        distinct = np.frombuffer(b"".join(found), np.int32).reshape(-1, size)
        return cls(distinct, np.array(of_frame, np.int64))

    @classmethod
    def joined(cls, parts: Sequence["Compositions"]) -> "Compositions":
        """A composition that several parts have is listed for each."""
        starts = np.cumsum([0, *(len(part.counts) for part in parts[:-1])])
        of_frame = [part.of_frame + start for part, start in zip(parts, starts, strict=True)]
        return cls(np.vstack([part.counts for part in parts]), np.concatenate(of_frame))

    @property
    def fractions(self) -> Floats:
        """[compositions, max_z + 1]"""
        return self.counts / self.counts.sum(axis=1, keepdims=True)

    def select(self, is_chosen: Flags) -> "Compositions":
        """Of some of the frames."""
        kept, of_frame = np.unique(self.of_frame[is_chosen], return_inverse=True)
        return Compositions(self.counts[kept], of_frame)

    def per_atom(self, by_element: Floats) -> Floats:
        """[frames]: the mean of `by_element[Z]` over each frame's atoms."""
        return (self.fractions @ by_element)[self.of_frame]

    def medians(self, by_frame: Floats) -> Floats:
        """[compositions]"""
        ordered = by_frame[np.lexsort((by_frame, self.of_frame))]
        sizes = np.bincount(self.of_frame)
        starts = np.cumsum(sizes) - sizes
        return (ordered[starts + (sizes - 1) // 2] + ordered[starts + sizes // 2]) / 2


def formula_of(counts: Integers) -> str:
    return "".join(
        chemical_symbols[number] + (str(counts[number]) if counts[number] > 1 else "")
        for number in np.flatnonzero(counts)
    )


def fractions_of(formulas: Sequence[str], size: int) -> Floats:
    """[formulas, size], by atomic number."""
    counts = np.zeros((len(formulas), len(chemical_symbols)))
    for row, formula in zip(counts, formulas, strict=True):
        by_number = atom_counts(formula)
        row[list(by_number)] = list(by_number.values())
    fractions = counts / counts.sum(axis=1, keepdims=True)
    return np.pad(fractions, ((0, 0), (0, max(0, size - counts.shape[1]))))[:, :size]


def occurring(fractions: Floats) -> Flags:
    """[max_z + 1]"""
    return np.count_nonzero(fractions, axis=0) > 0


def open_directions(fractions: Floats, is_movable: Flags) -> Floats:
    """[max_z + 1, directions], orthonormal: the changes that leave these compositions' energies."""
    basis = np.eye(len(is_movable))[:, is_movable]
    if not fractions[:, is_movable].any():
        return basis
    triangle = np.linalg.qr(fractions[:, is_movable], mode="r")  # small, however many rows
    directions = basis @ scipy.linalg.null_space(triangle, ROUNDING)
    return np.where(np.abs(directions) < ROUNDING**2 * 100, 0, directions)


def is_determined(fractions: Floats, by: Floats) -> Flags:
    """[len(fractions)]: whether the compositions `by` fix the sum of each one's references."""
    directions = open_directions(by, np.ones(by.shape[1], bool))
    return np.linalg.norm(fractions @ directions, axis=1) < ROUNDING


def least_squares(matrix: Floats, values: Floats) -> Floats:
    """The shortest solution. The cut-off is absolute, since `matrix` may be all rounding errors."""
    return scipy.linalg.pinv(matrix, atol=ROUNDING) @ values


def representatives(formulas: Sequence[str], most: int, size: int) -> tuple[str, ...]:
    """At most `most`, which is `size` or more. They determine all that `formulas` do."""
    distinct = list(dict.fromkeys(formulas))
    if len(distinct) <= most:
        return tuple(distinct)
    pivots = scipy.linalg.qr(fractions_of(distinct, size).T, mode="r", pivoting=True)[1]
    chosen = list(dict.fromkeys([*pivots[:size], *range(most)]))[:most]
    return tuple(distinct[index] for index in sorted(chosen))
