"""Small crystals over the periodic table, on which a model's general behaviour is measured.

They need no labels, and need not be stable. Soft spheres give them plausible bond lengths and
densities, at far less cost than a relaxation with the model.
"""

import numpy as np
from ase.data import covalent_radii
from vesin import NeighborList

from mpi_train.records import Flags, Floats, Frame, Integers, Origin

# Po to Ra are left out: the data of general models has next to none of them.
TABLE = np.setdiff1d(np.arange(1, 95), np.arange(84, 89))
# Repeated about as often as they occur in known compounds.
ANIONS = np.repeat([8, 1, 6, 7, 9, 16, 17, 15, 33, 34, 35, 52, 53], [8, *[2] * 6, *[1] * 6])
COMPOUND_PART = 0.7  # of the structures; the others are alloys
ATOMS = (5, 10)  # the fewest, and one more than the most
ANION_GAP = 1.35  # Å, between two anions' covalent spheres
PACKING_STEPS = 60
OVERLAP = 0.3  # an atom's summed relative overlap in a packed cell
RATTLE = 0.03  # Å


def general_structures(
    known: Integers, favoured: Integers, numbers: Integers, stream: int
) -> list[Frame]:
    """The structures with these `numbers`, of a sequence without end for each `stream`.

    They have the `known` elements in turn. Every other one has a `favoured` element, since a model
    forgets most about the other compounds of the elements that it is trained on.
    """
    turns = np.random.RandomState(stream).permutation(known), favoured
    frames = []
    for number in numbers.tolist():
        elements = turns[number % 2]
        random = np.random.RandomState([stream, number])
        atoms, is_anion = _composition(elements[number // 2 % len(elements)], known, random)
        positions, cell = _packed(_contact_distances(atoms, is_anion), random)
        origin = Origin("the generated structures", number)
        frames.append(Frame(atoms, positions, cell, np.ones(3, bool), origin))
    return frames


def _composition(
    element: int, known: Integers, random: np.random.RandomState
) -> tuple[Integers, Flags]:
    count = random.randint(*ATOMS)
    atoms = np.resize([element, *random.choice(known, random.randint(1, 3))], count)
    anions, is_anion = ANIONS[np.isin(ANIONS, known)], np.zeros(count, bool)
    if len(anions) and random.rand() < COMPOUND_PART:
        is_anion[-round(count * random.uniform(0.4, 0.7)) :] = True
        atoms[is_anion] = random.choice(anions)
    return atoms, is_anion


def _contact_distances(atoms: Integers, is_anion: Flags) -> Floats:
    """[atoms, atoms], Å. Like ions keep further apart than a bond."""
    bonds = np.add.outer(covalent_radii[atoms], covalent_radii[atoms])
    if not is_anion.any():
        return 1.02 * bonds
    anion = 2 * covalent_radii[atoms[-1]]
    of_cations = np.maximum(bonds, 0.7 * (bonds + anion))
    like = np.where(is_anion, max(anion + ANION_GAP, 2.2), of_cations)
    return 1.05 * np.where(np.equal.outer(is_anion, is_anion), like, bonds)


def _packed(contact: Floats, random: np.random.RandomState) -> tuple[Floats, Floats]:
    """Positions [atoms, 3] and cell [3, 3], in Å."""
    count = len(contact)
    cell = contact.mean() * count ** (1 / 3) * (np.eye(3) + random.uniform(-0.15, 0.15, (3, 3)))
    positions = random.rand(count, 3) @ cell
    search = NeighborList(cutoff=contact.max(), full_list=True, n_threads=1)
    for _ in range(PACKING_STEPS):
        centre, other, vector, distance = search.compute(positions, cell, True, "ijDd")
        wanted = contact[centre, other]
        overlap = np.maximum(wanted - distance, 0)
        np.subtract.at(positions, centre, 0.4 * (overlap / distance)[:, None] * vector)
        growth = 1 + np.clip(((overlap / wanted).sum() / count - OVERLAP) / 12, -0.02, 0.02)
        positions, cell = growth * positions, growth * cell
    return positions + random.normal(0, RATTLE, positions.shape), cell
