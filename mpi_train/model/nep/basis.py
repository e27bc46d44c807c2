"""The functions of one edge, and their derivatives. None has a trained weight.

The edges are the last axes, so that each operation runs over long stretches of memory.
"""

import math

import numpy as np
import torch
from scipy.special import lpmv
from torch import Tensor, nn

from mpi_train.records import Floats

FOUR_BODY = -4 / 3 * math.sqrt(2 / 35) * (5 / (16 * math.pi)) ** 1.5  # times the trace of Q³
COULOMB, ZBL_SCALE, ZBL_POWER = 14.399645, 2.134563, 0.23  # eV Å, 1/Å
ZBL_TERMS = ((0.18175, 3.1998), (0.50986, 0.94229), (0.28022, 0.4029), (0.02817, 0.20162))


def radial_basis(length: Tensor, cutoff: float, size: int) -> tuple[Tensor, Tensor]:
    """The functions f_k [size + 1, ...] of lengths in Å, and their slopes in 1/Å."""
    part = (length / cutoff).clamp(max=1)
    envelope = (math.pi / 2 * part).cos().square() / 2
    envelope_slope = (math.pi * part).sin() * (-math.pi / 4 / cutoff)
    # T_k(2 s² - 1) = cos(2 k arccos(s)), which needs no recurrence.
    order = torch.arange(0, 2 * size + 1, 2, dtype=length.dtype, device=length.device)
    order, angle = order.view(-1, *[1] * length.ndim), (1 - part).acos()
    phase = order * angle
    polynomial = phase.cos().add_(1)
    slope = phase.sin_().mul_(order).mul_(envelope / (angle.sin() * -cutoff))
    return polynomial * envelope, slope.addcmul_(polynomial, envelope_slope)


def zbl_energy(length: Tensor, first: Tensor, second: Tensor, inner: float, outer: float) -> Tensor:
    """In eV, of pairs with these atomic numbers. It fades from `inner` to `outer` Å."""
    scaled = ZBL_SCALE * (first**ZBL_POWER + second**ZBL_POWER) * length
    screening = sum(weight * (-decay * scaled).exp() for weight, decay in ZBL_TERMS)
    faded = ((length - inner) / (outer - inner)).clamp(0, 1)
    return COULOMB / 2 * first * second / length * screening * (1 + (math.pi * faded).cos())


class Harmonics(nn.Module):
    """Orthonormal real spherical harmonics, from l = 0. The order within one l is immaterial."""

    raising: Tensor  # [harmonics, harmonics * 3]: Y_l from the products of Y_(l-1) and x, y, z
    gradient: Tensor  # [harmonics, 4 * harmonics]: Y itself and the gradient of r^l Y, from Y
    by_degree: Tensor  # [harmonics, l_max]: sums those of each l from 1 on
    on_sphere: Tensor  # [harmonics, points]: the cubes of these sums add to the four-body term

    def __init__(self, l_max: int) -> None:
        super().__init__()
        self.l_max = l_max
        degree = np.repeat(np.arange(l_max + 1), 2 * np.arange(l_max + 1) + 1)
        points, weights = _quadrature(2 * l_max)
        values = _harmonics(points, l_max)
        gradient = np.einsum("mp,np,ap,p->mna", values, values, points, weights)
        gradient *= ((2 * degree[:, None] + 1) * (degree[:, None] == degree + 1))[:, :, None]
        itself = np.eye(len(degree))[:, None]

        # The integral of (u Q u)³ over the sphere is 32 pi / 105 times the trace of Q³, and
        # u Q u is 8 pi / 5 times the density's part with l = 2.
        points, weights = _quadrature(6)
        weights = weights * FOUR_BODY * 105 / (32 * math.pi)
        second = _harmonics(points, l_max) * (degree == 2)[:, None] * 8 * math.pi / 5
        tables = {
            "raising": gradient / np.maximum(degree, 1)[:, None, None],  # Euler's theorem
            "gradient": np.concatenate([itself, gradient.transpose(0, 2, 1)], axis=1),
            "by_degree": degree[:, None] == np.arange(1, l_max + 1),
            "on_sphere": (second * np.cbrt(2 * weights))[:, points[2] > 0],  # it is even
        }
        for name, table in tables.items():
            flat = torch.tensor(table.reshape(len(degree), -1), dtype=torch.float64)
            self.register_buffer(name, flat, persistent=False)

    def forward(self, direction: Tensor) -> Tensor:
        """[3, ...] of unit vectors to [harmonics, ...]."""
        flat = direction.flatten(1)
        values = flat.new_empty((self.l_max + 1) ** 2, flat.shape[1])
        values[0] = 0.5 / math.sqrt(math.pi)
        for degree in range(1, self.l_max + 1):
            below, start, end = (degree - 1) ** 2, degree**2, (degree + 1) ** 2
            products = (values[below:start, None] * flat).flatten(0, 1)
            torch.mm(
                self.raising[start:end, 3 * below : 3 * start], products, out=values[start:end]
            )
        return values.view(len(values), *direction.shape[1:])


def _quadrature(degree: int) -> tuple[Floats, Floats]:
    """Points [3, points] on the unit sphere, and weights that integrate such polynomials."""
    heights, weights = np.polynomial.legendre.leggauss(degree // 2 + 1)
    z, angle = np.meshgrid(heights, np.linspace(0, 2 * np.pi, degree + 1, endpoint=False))
    radius = np.sqrt(1 - z * z)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle), z]).reshape(3, -1)
    return points, np.tile(weights, degree + 1) * 2 * np.pi / (degree + 1)


def _harmonics(points: Floats, l_max: int) -> Floats:
    """[harmonics, points]"""
    rows, angle = [], np.arctan2(points[1], points[0])
    for degree in range(l_max + 1):
        for order in range(-degree, degree + 1):
            m = abs(order)
            square = (2 * degree + 1) / (4 * np.pi) / math.perm(degree + m, 2 * m) * (2 if m else 1)
            wave = np.sin(m * angle) if order < 0 else np.cos(m * angle)
            rows.append(math.sqrt(square) * lpmv(m, degree, points[2]) * wave)
    return np.array(rows)
