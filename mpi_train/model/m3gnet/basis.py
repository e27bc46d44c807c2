"""From edge vectors to the radial basis and the three-body tensor, without a list of triplets.

By the addition theorem, P_l(u_ij . u_ik) is a dot product of the two edges' real harmonics. The sum
over k is therefore one sum per atom, contracted with each edge's harmonics, less the term k = j.
Sums over small fixed axes are written as products with constant tables, to dispatch few operations.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mpi_train.model.m3gnet.shape import MAX_BASIS_SIZE, ModelShape
from mpi_train.records import Floats
from mpi_train.tensors import Graphs

# Real harmonics on the unit sphere, by degree, as (square of a factor, {monomial: coefficient}).
# Their squares sum to 1 for each degree, so that their dot product is P_l itself.
HARMONICS: tuple[tuple[tuple[float, dict[str, int]], ...], ...] = (
    ((1, {"": 1}),),
    ((1, {"x": 1}), (1, {"y": 1}), (1, {"z": 1})),
    (
        (3, {"xy": 1}),
        (3, {"yz": 1}),
        (3, {"xz": 1}),
        (3 / 4, {"xx": 1, "yy": -1}),
        (1 / 4, {"zz": 3, "": -1}),
    ),
    (
        (5 / 8, {"xxy": 3, "yyy": -1}),
        (5 / 8, {"xxx": 1, "xyy": -3}),
        (15, {"xyz": 1}),
        (15 / 4, {"xxz": 1, "yyz": -1}),
        (3 / 8, {"yzz": 5, "y": -1}),
        (3 / 8, {"xzz": 5, "x": -1}),
        (1 / 4, {"zzz": 5, "z": -3}),
    ),
)
# The spherical Bessel function j_l(x) is a sum over k of BESSEL_TERMS[l][k] * trig(x) / x^(k+1),
# where trig is the sine if l + k is even and the cosine otherwise.
BESSEL_TERMS = ((1,), (-1, 1), (-1, -3, 3), (1, -6, -15, 15), (1, 10, -45, -105, 105))
# MatterSim stores the factor of some terms with the opposite sign, and subtracts those terms.
STORED_SIGNS = ((1,), (1, 1), (1, -1, 1), (1, -1, -1, 1))


class Basis(nn.Module):
    """A moment is a pair of a three-body channel and one harmonic of that channel's degree."""

    radial_frequency: Tensor  # [2 max_n], 1/Å
    radial_mixing: Tensor  # [2 max_n, max_n], from sin(frequency r) / r to the basis
    bessel_frequency: Tensor  # [channels], per unit of r / cutoff
    bessel_terms: Tensor  # [4, 2 channels], from powers of cutoff / r to factors of sin, then cos
    harmonic_terms: Tensor  # [64, moments], from the products of three of (1, x, y, z)
    moment_channel: Tensor  # [channels, moments], 1 where a moment belongs to a channel

    def __init__(self, shape: ModelShape, constants: dict[str, Tensor]) -> None:
        super().__init__()
        self.shape = shape
        stored = {name: values.double().numpy() for name, values in constants.items()}
        tables = _radial_tables(stored) | _bessel_tables(shape, stored) | _moment_tables(shape)
        for name, table in tables.items():
            self.register_buffer(name, torch.from_numpy(table), persistent=False)

    def forward(self, vector: Tensor, graphs: Graphs) -> tuple[Tensor, Tensor]:
        """The radial basis [edges, max_n] and the three-body tensor [near edges, channels]."""
        length = _length(vector)
        radial = (torch.sin(length * self.radial_frequency) / length).mm(self.radial_mixing)
        return radial, self._three_body(vector.index_select(0, graphs.near), graphs)

    def _three_body(self, vector: Tensor, graphs: Graphs) -> Tensor:
        length = _length(vector)
        inverse_length = length.reciprocal()
        envelope = _cutoff_envelope(length / self.shape.threebody_cutoff)
        bessel = envelope * self._bessel(length, inverse_length)
        harmonics = _cubic_monomials(vector * inverse_length).mm(self.harmonic_terms)
        moments = bessel.mm(self.moment_channel) * harmonics
        per_atom = moments.new_zeros(len(graphs.numbers), moments.shape[1])
        per_atom = per_atom.index_add(0, graphs.near_centre, moments)
        pairs = per_atom.index_select(0, graphs.near_centre) * harmonics
        return envelope * (functional.linear(pairs, self.moment_channel) - bessel)

    def _bessel(self, length: Tensor, inverse_length: Tensor) -> Tensor:
        phase = (length / self.shape.cutoff) * self.bessel_frequency
        first = self.shape.cutoff * inverse_length
        second = first * first
        powers = torch.cat([first, second, second * first, second * second], dim=1)
        of_sine, of_cosine = powers.mm(self.bessel_terms).chunk(2, dim=1)
        return of_sine * torch.sin(phase) + of_cosine * torch.cos(phase)


def bessel_series(basis: Basis) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's frequency [1, channels] in 1/Å, and the coefficients [4, channels] of r^-1 to
    r^-4 before the sine and before the cosine. In float64, for a basis on the host."""
    cutoff = basis.shape.cutoff
    powers = cutoff ** torch.arange(1, 5, dtype=torch.float64).unsqueeze(1)
    of_sine, of_cosine = (powers * basis.bessel_terms).chunk(2, dim=1)
    return basis.bessel_frequency.double().unsqueeze(0) / cutoff, of_sine, of_cosine


def _length(vector: Tensor) -> Tensor:
    # The derivatives of a library norm guard against zero, which takes many more operations.
    return (vector * vector).sum(dim=1, keepdim=True).sqrt()


def _cutoff_envelope(q: Tensor) -> Tensor:
    """1 - 10 q^3 + 15 q^4 - 6 q^5, by Horner's rule. Only edges with q < 1 come here."""
    return 1 + q * q * q * ((15 - 6 * q) * q - 10)


def _cubic_monomials(direction: Tensor) -> Tensor:
    factors = torch.cat([direction.new_ones(len(direction), 1), direction], dim=1)
    squares = (factors.unsqueeze(2) * factors.unsqueeze(1)).flatten(1)
    return (squares.unsqueeze(2) * factors.unsqueeze(1)).flatten(1)


def _radial_tables(stored: dict[str, Floats]) -> dict[str, Floats]:
    """Unrolls the recursion that makes the smooth Bessel functions orthogonal into one matrix."""
    remainder, overlap = stored["rbf.dn"], stored["rbf.en"][0]
    frequency = np.concatenate([stored["rbf.n_1_pi_cutoff"][0], stored["rbf.n_2_pi_cutoff"][0]])
    amplitude = np.diag(stored["rbf.fnr_weights"][0])
    mixing = np.vstack([amplitude, amplitude]) / frequency[:, None]
    for n in range(1, len(remainder)):
        mixing[:, n] += math.sqrt(overlap[n] / remainder[n - 1]) * mixing[:, n - 1]
        mixing[:, n] /= math.sqrt(remainder[n])
    return {"radial_frequency": frequency, "radial_mixing": mixing}


def _bessel_tables(shape: ModelShape, stored: dict[str, Floats]) -> dict[str, Floats]:
    frequency = np.zeros(shape.channels)
    terms = np.zeros((MAX_BASIS_SIZE, 2, shape.channels))
    for channel in range(shape.channels):
        # MatterSim swaps max_n and max_l here, so order and degree agree only where those do.
        order, root = divmod(channel, shape.max_l)
        degree = channel // shape.max_n
        norm = stored["sbf.factor"] * math.sqrt((2 * degree + 1) / (4 * math.pi))
        column = stored["sbf.coef"][order, :, root]
        frequency[channel] = column[1] if order else column[0]
        for k, sign in enumerate(STORED_SIGNS[order]):
            terms[k, (order + k) % 2, channel] = norm * sign * (column[2 * k] if order else 1)
    return {"bessel_frequency": frequency, "bessel_terms": terms.reshape(MAX_BASIS_SIZE, -1)}


def _moment_tables(shape: ModelShape) -> dict[str, Floats]:
    moments = [
        (channel, harmonic)
        for channel in range(shape.channels)
        for harmonic in HARMONICS[channel // shape.max_n]
    ]
    terms = np.zeros((4, 4, 4, len(moments)))
    moment_channel = np.zeros((shape.channels, len(moments)))
    for moment, (channel, (squared_factor, polynomial)) in enumerate(moments):
        moment_channel[channel, moment] = 1
        for monomial, coefficient in polynomial.items():
            first, second, third = ("1xyz".index(axis) for axis in monomial.ljust(3, "1"))
            terms[first, second, third, moment] = math.sqrt(squared_factor) * coefficient
    return {"harmonic_terms": terms.reshape(64, -1), "moment_channel": moment_channel}


def basis_constants(shape: ModelShape) -> dict[str, Tensor]:
    """Laid out as in a MatterSim checkpoint, whose own values take precedence over these."""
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
