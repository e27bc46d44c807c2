"""The constants of the radial bases, laid out as in a MatterSim checkpoint.

A checkpoint's own values take precedence over these: MatterSim computes with what it loads.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from mpi_train.model.m3gnet.shape import MAX_BASIS_SIZE, ModelShape
from mpi_train.records import Floats

# The spherical Bessel function j_l(x) is a sum over k of BESSEL_TERMS[l][k] * trig(x) / x^(k+1),
# where trig is the sine if l + k is even and the cosine otherwise.
BESSEL_TERMS = ((1,), (-1, 1), (-1, -3, 3), (1, -6, -15, 15), (1, 10, -45, -105, 105))
# MatterSim stores the factor of some terms with the opposite sign, and subtracts those terms.
STORED_SIGNS = ((1,), (1, 1), (1, -1, 1), (1, -1, -1, 1))


def basis_constants(shape: ModelShape) -> dict[str, Tensor]:
    constants = _smooth_bessel_constants(shape.max_n, shape.cutoff)
    constants["sbf.factor"] = np.array(math.sqrt(2 / shape.cutoff**3))
    constants["sbf.coef"] = _spherical_bessel_table()
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in constants.items()}


def _smooth_bessel_constants(count: int, cutoff: float) -> dict[str, Floats]:
    """From Kocer, Mason and Erturk, arXiv:1907.02374."""
    n = np.arange(count, dtype=np.float64)
    overlap = (n * (n + 2)) ** 2 / (4 * (n + 1) ** 4 + 1)
    remainder = np.ones(count)
    for index in range(1, count):
        remainder[index] -= overlap[index] / remainder[index - 1]
    amplitude = np.pi * np.sqrt(2 / cutoff**3) * (n + 1) * (n + 2) / np.hypot(n + 1, n + 2)
    return {
        "rbf.dn": remainder,
        "rbf.en": overlap[None],
        "rbf.fnr_weights": ((-1) ** n * amplitude)[None],
        "rbf.n_1_pi_cutoff": (np.pi * (n + 1) / cutoff)[None],
        "rbf.n_2_pi_cutoff": (np.pi * (n + 2) / cutoff)[None],
        "rbf.r_max": np.array(cutoff),
    }


@functools.cache
def _spherical_bessel_table() -> Floats:
    """[order, 9, root]: each term's factor and frequency in turn; order 0 has a frequency alone."""
    table = np.zeros((MAX_BASIS_SIZE, 9, MAX_BASIS_SIZE))
    roots = np.pi * np.arange(1, 2 * MAX_BASIS_SIZE, dtype=np.float64)
    table[0, 0] = roots[:MAX_BASIS_SIZE]
    for order in range(1, MAX_BASIS_SIZE):
        roots = _roots_between(order, roots)
        used = roots[:MAX_BASIS_SIZE]
        norm = 1 / np.abs(_spherical_bessel(order + 1, used))
        for k, term in enumerate(BESSEL_TERMS[order]):
            table[order, 2 * k] = STORED_SIGNS[order][k] * term * norm / used ** (k + 1)
            table[order, 2 * k + 1] = used
    return table


def _spherical_bessel(order: int, x: Floats) -> Floats:
    total = np.zeros_like(x)
    for k, term in enumerate(BESSEL_TERMS[order]):
        total += term * (np.cos(x) if (order + k) % 2 else np.sin(x)) / x ** (k + 1)
    return total


def _roots_between(order: int, lower_order_roots: Floats) -> Floats:
    """By bisection: exactly one root lies between two neighbouring roots of the order below."""
    low, high = lower_order_roots[:-1], lower_order_roots[1:]
    for _ in range(60):
        middle = (low + high) / 2
        is_above = _spherical_bessel(order, low) * _spherical_bessel(order, middle) > 0
        low, high = np.where(is_above, middle, low), np.where(is_above, high, middle)
    return low
