"""The step of `source/basis.py`, and its tables."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpi_train.kernels.tape import Step, Tensors
from mpi_train.kernels.triton.launch import launch

RADIAL, CHANNELS, MOMENTS = 4, 16, 64  # the kernels' basis sizes; smaller models are padded

ONE, X, Y, Z = np.eye(4)
ROOT_3, ROOT_5 = np.sqrt([3, 5])
# On the unit sphere, each real harmonic up to degree 3 is a product of three linear factors.
# By degree, as (square of a coefficient, factors). The squares of a degree's harmonics sum to 1.
HARMONICS = (
    [(1, ONE, ONE, ONE)],
    [(1, axis, ONE, ONE) for axis in (X, Y, Z)],
    [
        (3, X, Y, ONE),
        (3, Y, Z, ONE),
        (3, X, Z, ONE),
        (3 / 4, X - Y, X + Y, ONE),
        (1 / 4, ROOT_3 * Z - ONE, ROOT_3 * Z + ONE, ONE),
    ],
    [
        (5 / 8, Y, ROOT_3 * X - Y, ROOT_3 * X + Y),
        (5 / 8, X, X - ROOT_3 * Y, X + ROOT_3 * Y),
        (15, X, Y, Z),
        (15 / 4, Z, X - Y, X + Y),
        (3 / 8, Y, ROOT_5 * Z - ONE, ROOT_5 * Z + ONE),
        (3 / 8, X, ROOT_5 * Z - ONE, ROOT_5 * Z + ONE),
        (1 / 4, Z, ROOT_5 * Z - ROOT_3 * ONE, ROOT_5 * Z + ROOT_3 * ONE),
    ],
)


class BasisTables(NamedTuple):
    radial: Tensor  # [1 + RADIAL, 2 RADIAL]
    moments: Tensor  # [22, MOMENTS]
    moment_channel: Tensor  # [CHANNELS, MOMENTS], 1 where a moment belongs to a channel


def moment_table(degrees: list[int], of_channels: Tensor) -> tuple[Tensor, Tensor]:
    """`moments` and `moment_channel`, from each channel's degree and its column of `of_channels`.

    That has 1 / the three-body cutoff, the Bessel function's frequency, and the coefficients of
    r^-1 to r^-4 before its sine and then its cosine. The harmonic's factors follow below them.
    """
    table = np.zeros((len(of_channels) + 12, MOMENTS))
    moment_channel = np.zeros((CHANNELS, MOMENTS))
    moments = [
        (channel, one) for channel, degree in enumerate(degrees) for one in HARMONICS[degree]
    ]
    for moment, (channel, (square, first, *others)) in enumerate(moments):
        column = [of_channels[:, channel].numpy(), np.sqrt(square) * first, *others]
        table[:, moment] = np.concatenate(column)
        moment_channel[channel, moment] = 1
    return torch.from_numpy(table), torch.from_numpy(moment_channel)


class TritonBasis(Step):
    """vector to radial basis [RADIAL, edges] and the three-body tensor's terms [edges, MOMENTS].

    Those are 0 beyond the three-body cutoff. Keeping such edges saves the three-body update a
    scatter and two copies of all edges.
    """

    def __init__(self, centre: Tensor, atoms: int, tables: BasisTables) -> None:
        self.centre, self.atoms, self.tables, self.rows = centre, atoms, tables, len(centre)

    def forward(self, vector: Tensor) -> Tensors:
        self.vector = vector.mT.contiguous()
        radial, self.slopes = (vector.new_empty(RADIAL, self.rows) for _ in range(2))
        reads = {"vector": self.vector, "table": self.tables.radial}
        writes = {"radial": radial, "slopes": self.slopes}
        launch("basis.radial_forward", self.rows, 2 * RADIAL, reads, writes=writes)

        self.given, self.taken = (vector.new_empty(4, self.rows, MOMENTS) for _ in range(2))
        reads = {"vector": self.vector, "table": self.tables.moments}
        writes = {"given": self.given, "taken": self.taken}
        launch("basis.moment_terms", self.rows, MOMENTS, reads, writes=writes)
        self.sums = self._sums(terms=self.given[0])
        return radial, self._pairs(given=self.given[0], taken=self.taken[0])

    def adjoint(self, radial: Tensor, pairs: Tensor) -> Tensors:
        reads = {
            "radial": radial,
            "pairs": pairs,
            "sums_adjoint": self._sums(terms=self.taken[0], factor=pairs),
            "vector": self.vector,
            "slopes": self.slopes,
            "given": self.given,
            "taken": self.taken,
            "sums": self.sums,
            "centre": self.centre,
        }
        vector = pairs.new_empty(3, self.rows)
        launch("basis.basis_backward", self.rows, MOMENTS, reads, writes={"to_vector": vector})
        return (vector.mT.contiguous(),)

    def tangent(self, vector: Tensor) -> Tensors:
        direction, radial = vector.mT.contiguous(), torch.empty_like(self.slopes)
        reads = {"vector": self.vector, "direction": direction, "slopes": self.slopes}
        launch("basis.radial_tangent", self.rows, 1, reads, writes={"d_radial": radial})
        d_sums = self._sums(terms=self.given, direction=direction)
        pairs = self._pairs(given=self.given, taken=self.taken, direction=direction, d_sums=d_sums)
        del self.given, self.taken
        return radial, pairs

    def _sums(self, **reads: Tensor) -> Tensor:
        sums = self.vector.new_zeros(self.atoms, MOMENTS)
        reads["centre"] = self.centre
        launch("basis.moment_sums", self.rows, MOMENTS, reads, changes={"sums": sums})
        return sums

    def _pairs(self, **reads: Tensor) -> Tensor:
        pairs = self.vector.new_empty(self.rows, MOMENTS)
        reads |= {"sums": self.sums, "centre": self.centre}
        launch("basis.pairs_forward", self.rows, MOMENTS, reads, writes={"pairs": pairs})
        return pairs
