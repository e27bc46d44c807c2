"""How alike two atoms' surroundings are, whatever the orientation, the cell and the atoms' order.

Whole structures are not compared: a mean over a large cell would hide a defect.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols
from numpy.typing import NDArray

from mpi_train.data.dataset import Dataset
from mpi_train.data.domains import Domain
from mpi_train.records import Floats

BLUR = 0.1  # Å, of each interatomic distance
# Pairs of elements have random codes, so that any number of elements fits one length.
CODE_LENGTH = 16
CODES = np.random.RandomState(0).choice((-1, 1), (len(chemical_symbols), CODE_LENGTH))
# With this unit, moving one distance by a little changes a density by as much.
SLOPE = math.sqrt(CODE_LENGTH * math.sqrt(math.pi) / 2) / BLUR
DESCRIBED_ATOMS = 4  # in a slightly different frame, another may be the least certain


class Signature(NamedTuple):
    """Of a structure's least certain atoms, the least certain first."""

    densities: NDArray[np.float32]  # [atoms, CODE_LENGTH * bins], of distances by pair of elements
    neighbours: float  # of the first, as far as they count
    composition: tuple[tuple[int, int], ...]  # atomic numbers and their reduced counts


def signature_of(data: Dataset, structure: int, cutoff: float, spreads: Floats) -> Signature:
    """`spreads` is [the structure's atoms]."""
    whole, densities, counts = Domain.whole(data, structure), [], []
    for centre in np.argsort(-spreads, kind="stable")[:DESCRIBED_ATOMS]:
        is_own = whole.centre == centre
        neighbours = whole.numbers[whole.neighbour[is_own]]
        length = np.linalg.norm(whole.vector[is_own], axis=1)
        # A neighbour fades out over the last Å, so that crossing the cutoff changes nothing.
        weight = np.clip(cutoff - length, 0, 1)
        bins = np.exp(-0.5 * ((length[:, None] - np.arange(0, cutoff, BLUR)) / BLUR) ** 2)
        codes = CODES[whole.numbers[centre]] * np.roll(CODES[neighbours], 1, axis=1)
        densities.append(((codes.T * weight) @ bins).ravel() / SLOPE)
        counts.append(np.square(weight).sum())
    elements, amounts = np.unique(whole.numbers, return_counts=True)
    reduced = zip(elements.tolist(), (amounts // np.gcd.reduce(amounts)).tolist(), strict=True)
    return Signature(np.array(densities, np.float32), counts[0], tuple(reduced))


class SelectedSet:
    """The atoms of the structures that a new one is compared with."""

    def __init__(self) -> None:
        self._densities: dict[object, list[NDArray[np.float32]]] = defaultdict(list)

    def add(self, signature: Signature) -> None:
        self._densities[signature.composition].append(signature.densities)

    def distance_to(self, new: Signature) -> float:
        """From its least certain atom to the most similar one, in Å.

        While small, it is about the RMS change of the distances to that atom's neighbours.
        """
        known = self._densities[new.composition]
        if not known:
            return math.inf
        gaps = np.linalg.norm(np.concatenate(known) - new.densities[0], axis=1)
        return float(gaps.min()) / math.sqrt(max(new.neighbours, 1))
