"""The step of `basis.h`."""

import ctypes
import itertools
import math

import numpy as np
import torch
from torch import Tensor

from mpi_train.kernels.native.calls import CHANNELS, RADIAL, Pass, Record, fields
from mpi_train.kernels.tape import Step, Tensors

MONOMIALS = [powers for powers in itertools.product(range(4), repeat=3) if sum(powers) < 4]


def legendre_table(degrees: list[int]) -> Tensor:
    """[monomials, channels]: P_degree(u . w) is the sum of entry x monomial(u) x monomial(w)."""
    table = np.zeros((len(MONOMIALS), len(degrees)))
    for channel, degree in enumerate(degrees):
        by_power = np.polynomial.legendre.leg2poly([0] * degree + [1])
        for row, powers in enumerate(MONOMIALS):
            if sum(powers) <= degree:
                orderings = math.factorial(sum(powers)) / math.prod(map(math.factorial, powers))
                table[row, channel] = orderings * by_power[sum(powers)]
    return torch.from_numpy(table)


class BasisRecord(Record):
    _fields_ = (
        ("threebody_cutoff", ctypes.c_double),
        *fields("radial_frequency radial_mixing bessel_frequency of_sine of_cosine legendre"),
        *fields("vector radial_slope bessel bessel_slope moments"),
    )


class NativeBasis(Step):
    """vector to radial basis [edges, RADIAL] and three-body tensor [near edges, CHANNELS]."""

    def __init__(self, pass_: Pass, tables: dict[str, Tensor], threebody_cutoff: float) -> None:
        self.pass_ = pass_
        self.record = BasisRecord(threebody_cutoff)
        self.record.hold(**tables)

    def forward(self, vector: Tensor) -> Tensors:
        radial_slope, bessel = self._new_outputs(vector)
        self.record.hold(
            vector=vector.contiguous(),
            radial_slope=radial_slope,
            bessel=bessel,
            bessel_slope=torch.empty_like(bessel),
            moments=vector.new_empty(self.pass_.atoms, len(MONOMIALS) * CHANNELS),
        )
        outputs = self._new_outputs(vector)
        self.pass_.run("basis_forward", self.record, *outputs)
        return outputs

    def adjoint(self, radial: Tensor, tensor: Tensor) -> Tensors:
        vector = radial.new_empty(self.pass_.edges, 3)
        self.pass_.run("basis_adjoint", self.record, radial, tensor, vector)
        return (vector,)

    def tangent(self, vector: Tensor) -> Tensors:
        outputs = self._new_outputs(vector)
        self.pass_.run("basis_tangent", self.record, vector.contiguous(), *outputs)
        return outputs

    def _new_outputs(self, like: Tensor) -> Tensors:
        pass_ = self.pass_
        return like.new_empty(pass_.edges, RADIAL), like.new_empty(pass_.near_edges, CHANNELS)
