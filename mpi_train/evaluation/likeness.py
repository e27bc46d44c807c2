"""How alike two structures are, whatever their orientation, their cell and their atoms' order."""

import math
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols
from numpy.typing import NDArray

from mpi_train.data.dataset import Dataset
from mpi_train.records import Floats

BLUR = 0.1  # Å, of each interatomic distance
# Pairs of elements have random codes, so that any number of elements fits one length.
CODE_LENGTH = 16
CODES = np.random.RandomState(0).choice((-1, 1), (len(chemical_symbols), CODE_LENGTH))


class Signature(NamedTuple):
    density: NDArray[np.float32]  # [CODE_LENGTH * bins], of distances by pair of elements, an atom
    atoms: int
    neighbours: float  # of an atom, as far as they count


def signature_of(data: Dataset, structure: int, cutoff: float) -> Signature:
    row = np.array([structure])
    atoms, edges = data.atoms_of(row), data.edges_of(row)
    centre, neighbour = np.repeat(atoms, data.degree[atoms]), atoms[data.neighbour[edges]]
    vector = data.positions[neighbour] - data.positions[centre]
    length = np.linalg.norm(vector + data.shift[edges] @ data.cell[structure], axis=1)
    # A neighbour fades out over the last Å, so that crossing the cutoff changes nothing.
    weight = np.clip(cutoff - length, 0, 1)
    bins = np.exp(-0.5 * ((length[:, None] - np.arange(0, cutoff, BLUR)) / BLUR) ** 2)
    codes = CODES[data.numbers[centre]] * np.roll(CODES[data.numbers[neighbour]], 1, axis=1)
    density = (codes.T * weight) @ bins
    density[:, 0] += CODES[data.numbers[atoms]].sum(axis=0)  # tells lone atoms apart
    # With this unit, moving one distance by a little changes the density by as much.
    slope = math.sqrt(CODE_LENGTH * math.sqrt(math.pi) / 2) / BLUR
    density = density.ravel() / (slope * len(atoms))
    return Signature(density.astype(np.float32), len(atoms), np.square(weight).sum() / len(atoms))


class Collection:
    """Signatures that a new one is compared with, all at once."""

    def __init__(self, capacity: int, length: int) -> None:
        self._densities = np.empty((capacity, length), np.float32)
        self._atoms: list[int] = []

    def add(self, signature: Signature) -> None:
        self._densities[len(self._atoms)] = signature.density
        self._atoms.append(signature.atoms)

    def distances_to(self, new: Signature) -> Floats:
        """In Å. While small, about the RMS change of the interatomic distances."""
        gaps = np.linalg.norm(self._densities[: len(self._atoms)] - new.density, axis=1)
        # Unrelated changes partly cancel in the mean over a large cell.
        return gaps * np.sqrt(np.minimum(self._atoms, new.atoms) / max(new.neighbours, 1))
