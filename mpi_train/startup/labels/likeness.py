"""The difference between two sets' energies that their structures do not explain.

A model's error is a sum over atoms of a smooth function of their surroundings. So two mixes of
frames with the same surroundings have the same error, and mixes that differ a little have errors
that differ a little. docs/benchmarks/offsets.md has the method's error rates.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols
from scipy.optimize import nnls

from mpi_train.data.dataset import Dataset
from mpi_train.data.domains import Domain
from mpi_train.records import Flags, Floats, Integers
from mpi_train.startup.references.compositions import least_squares

SHELL_WIDTH, REACH, BOND = 0.4, 5.0, 2.5  # Å
SHELLS = np.arange(2 * SHELL_WIDTH, REACH, SHELL_WIDTH)
FREQUENCIES = np.geomspace(0.05, 1.0, 256)  # per neighbour at BOND: from coordination to detail
VARIATION = 1.5  # eV/atom, of the energy between unrelated structures
LEAST_PART = 0.1  # of that, which is left in the errors of the best model
LEAST_FORCE = 0.05  # eV/Å. Smaller ones, as in perfect crystals, show no model's skill.
FORCE_RANGE = 0.01  # Å, for either mix: a model that misses forces misses the energy by their work
MOST_MATCHED = 48  # of the other set's frames, the nearest
STIFF = 1e3  # the weight that makes a row of least squares a constraint


class Described(NamedTuple):
    """Frames, with their labels less the start's predictions."""

    features: Floats  # [frames, FREQUENCIES], of length 1 or less
    fractions: Floats  # [frames, max_z + 1]
    errors: Floats  # [frames], eV/atom
    forces: Floats  # [frames], eV/Å: the RMS of the labels
    force_errors: Floats  # [frames], eV/Å
    noise: Floats  # [frames], eV/atom: each error's own uncertainty

    def select(self, chosen: Flags | Integers | slice) -> "Described":
        return Described(*(column[chosen] for column in self))

    def joined(self, other: "Described") -> "Described":
        return Described(*map(np.concatenate, zip(self, other, strict=True)))


class Gap(NamedTuple):
    fractions: Floats  # [max_z + 1], of the composition at which it holds
    offset: float  # eV/atom
    uncertainty: float  # eV/atom; huge if the sets have no composition in common
    partner: int  # of the other set's frames, the one that counts most


def gap_between(own: Described, others: Described) -> Gap:
    """Between the mix of `own` frames and that of `others` which are most alike."""
    lengths = [np.square(each.features).sum(axis=1) for each in (own, others)]
    distances = lengths[0][:, None] + lengths[1] - 2 * own.features @ others.features.T
    nearest = np.argsort(distances.min(axis=0))[:MOST_MATCHED]
    both = own.joined(others.select(nearest))
    is_own = np.arange(len(both.errors)) < len(own.errors)
    signs = np.where(is_own, 1.0, -1.0)
    variation = max(_variation(both.select(side)) for side in (is_own, ~is_own))
    # Rows: what the mixes differ by, each frame's own noise, and that the weights add up to 1.
    fractions = both.fractions[:, both.fractions.any(axis=0)]
    differences = np.hstack([variation * both.features, STIFF * fractions]).T * signs
    work = FORCE_RANGE * both.force_errors  # which need not cancel between frames
    rows = np.vstack([differences, np.diag(both.noise), work, STIFF * is_own])
    wanted = np.append(np.zeros(len(rows) - 1), STIFF)
    weights, uncertainty = nnls(rows, wanted, maxiter=100 * len(signs))
    # The compositions match only nearly, and an element's energy may be thousands of eV.
    errors = both.errors - fractions @ least_squares(fractions, both.errors)
    offset, partner = (weights * signs) @ errors, nearest[weights[~is_own].argmax()]
    return Gap((weights * is_own) @ both.fractions, float(offset), float(uncertainty), int(partner))


def _variation(frames: Described) -> float:
    """eV/atom, of the errors between unrelated structures. Forces show it, and have no offset."""
    error, size = frames.force_errors.mean(), frames.forces.mean()
    unexplained = (error + LEAST_FORCE) / (size + LEAST_FORCE)
    return float(max(VARIATION * np.clip(unexplained, LEAST_PART, 1), error * BOND / 2))


def features_of(data: Dataset, row: int) -> Floats:
    """[FREQUENCIES]: the mean over its atoms of random Fourier features of their neighbours."""
    one = Domain.whole(data, row)
    distance = np.linalg.norm(one.vector, axis=1, keepdims=True)
    weight = (BOND / distance) ** 2 * np.cos(np.minimum(distance / REACH, 1) * np.pi / 2)
    elements, kind = np.unique(one.numbers, return_inverse=True)
    counts = np.zeros((len(kind), len(elements), len(SHELLS)))
    in_shells = weight * np.exp(-np.square((distance - SHELLS) / SHELL_WIDTH))
    np.add.at(counts, (one.centre, kind[one.neighbour]), in_shells)
    waves, phases = _waves()
    angles = np.tensordot(counts, waves[elements]) + phases[one.numbers]
    return np.cos(angles.astype(np.float32)).mean(axis=0) * np.sqrt(2 / len(FREQUENCIES))


@cache
def _waves() -> tuple[Floats, Floats]:
    """[neighbour's Z, SHELLS, FREQUENCIES] and [centre's Z, FREQUENCIES]"""
    random, elements = np.random.RandomState(0), len(chemical_symbols)
    waves = FREQUENCIES * random.normal(size=(elements, len(SHELLS), len(FREQUENCIES)))
    return waves, random.uniform(0, 2 * np.pi, (elements, len(FREQUENCIES)))
