"""Small crystals over the periodic table, on which a model's general behaviour is measured.

They need no labels, and need not be stable. Soft spheres give them plausible bond lengths and
densities, at far less cost than a relaxation with the model.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from ase.data import atomic_numbers, covalent_radii
from scipy.spatial.transform import Rotation
from vesin import NeighborList

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.limits import MAX_NEIGHBOURS
from mpi_train.model.potential import Potential
from mpi_train.parallel.group import Group
from mpi_train.records import Flags, Floats, Frame, Integers, Origin

HELD, CHECKED = 1, 2  # streams of structures, so that no check is on a held one
# Po to Ra are left out: the data of general models has next to none of them.
TABLE = np.setdiff1d(np.arange(1, 95), np.arange(84, 89))
# Repeated about as often as they occur in known compounds.
ANIONS = np.repeat([8, 1, 6, 7, 9, 16, 17, 15, 33, 34, 35, 52, 53], [8, *[2] * 6, *[1] * 6])
# Covalent groups: centre, ligand, their number, and the bond in Å. These stiff bonds are common in
# minerals, and a small change of the model gives large forces on them.
GROUPS = (
    *[("P", "O", 4, 1.55), ("Si", "O", 4, 1.63), ("S", "O", 4, 1.49)] * 2,
    *[("O", "H", 2, 0.98), ("O", "H", 1, 0.98)] * 2,
    ("As", "O", 4, 1.72),
    ("V", "O", 4, 1.73),
    ("Se", "O", 3, 1.73),
    ("B", "O", 3, 1.38),
    ("C", "O", 3, 1.29),
    ("N", "O", 3, 1.26),
    ("N", "H", 4, 1.04),
    ("C", "H", 3, 1.10),
    ("C", "N", 1, 1.18),
)
TETRAHEDRON = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / np.sqrt(3)
TRIANGLE = np.array([[2, -1, -1], [-1, 2, -1], [-1, -1, 2]]) / np.sqrt(6)
PLANAR_CENTRES = ("B", "C", "N")  # with three oxygen atoms
SALT_PART, ALLOY_PART = 0.4, 0.2  # of the structures; the others have a single-atom anion
ATOMS = (5, 10)  # without groups: the fewest, and one more than the most
ANION_GAP = 1.35  # Å, between two anions' covalent spheres
PACKING_STEPS = 40
OVERLAP = 0.3  # an atom's summed relative overlap in a packed cell
RATTLE = 0.03  # Å


class Contents(NamedTuple):
    """Of a cell. A body is an atom, or a rigid group."""

    numbers: Integers  # [atoms]
    is_anion: Flags  # [atoms]
    body: Integers  # [atoms], ascending
    offset: Floats  # [atoms, 3], Å from the body's centre


def generated(group: Group, model: Potential, count: int, stream: int) -> Subset:
    """So many general structures, the same on every rank. Collective."""
    known, favoured = elements_of(model)
    own = np.array_split(np.arange(count), group.size)[group.rank]
    parts = group.all_gather(group.each(lambda: general_structures(known, favoured, own, stream)))
    cutoff = model.shape.cutoff
    frames = [_thinned(frame, cutoff) for part in parts for frame in part]
    return Subset.whole(group.each(lambda: dataset_from_frames(frames, cutoff)))


def _thinned(frame: Frame, cutoff: float) -> Frame:
    """Expanded where the neighbour search might refuse it, as it would packed hydrogen."""
    neighbours = len(frame.numbers) / abs(np.linalg.det(frame.cell)) * 4 / 3 * np.pi * cutoff**3
    factor = max(2 * neighbours / MAX_NEIGHBOURS, 1) ** (1 / 3)
    return replace(frame, positions=factor * frame.positions, cell=factor * frame.cell)


def elements_of(model: Potential) -> tuple[Integers, Integers]:
    """Those that it knows, and those to favour: the elements of all rounds of its training."""
    record = model.record
    whole_table = TABLE[model.shape.max_z >= TABLE]
    known = whole_table if record.known_elements is None else np.array(record.known_elements)
    return known, np.array(record.trained_elements) if record.trained_elements else known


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
        elements, random = turns[number % 2], np.random.RandomState([stream, number])
        cations = [
            elements[number // 2 % len(elements)],
            *random.choice(known, random.randint(1, 3)),
        ]
        contents = _contents(cations, known, random)
        positions, cell = _packed(contents, random)
        origin = Origin("the generated structures", number)
        frames.append(Frame(contents.numbers, positions, cell, np.ones(3, bool), origin))
    return frames


def _contents(cations: list[int], known: Integers, random: np.random.RandomState) -> Contents:
    groups = [own for own in GROUPS if {atomic_numbers[name] for name in own[:2]} <= set(known)]
    anions, kind, count = ANIONS[np.isin(ANIONS, known)], random.rand(), random.randint(*ATOMS)
    if groups and kind < SALT_PART:
        return _salt(cations[:2], [groups[n] for n in random.choice(len(groups), 2)], random)
    numbers, is_anion = np.resize(cations, count), np.zeros(count, bool)
    if len(anions) and kind < 1 - ALLOY_PART:
        is_anion[-round(count * random.uniform(0.4, 0.7)) :] = True
        numbers[is_anion] = random.choice(anions)
    return Contents(numbers, is_anion, np.arange(count), np.zeros((count, 3)))


def _salt(
    cations: list[int], groups: list[tuple[str, str, int, float]], random: np.random.RandomState
) -> Contents:
    bodies = [([number], np.zeros((1, 3))) for number in cations]
    for centre, ligand, count, bond in groups:
        is_planar = ligand == "O" and centre in PLANAR_CENTRES
        arms = bond * (TRIANGLE if is_planar else TETRAHEDRON)[:count]
        turned = Rotation.from_quat(random.normal(size=4)).apply(np.vstack([np.zeros(3), arms]))
        bodies.append(([atomic_numbers[name] for name in (centre, *[ligand] * count)], turned))
    numbers, offset = map(np.concatenate, zip(*bodies, strict=True))
    body = np.repeat(np.arange(len(bodies)), [len(own) for own, _ in bodies])
    return Contents(numbers, np.isin(numbers, (7, 8)) & (body >= len(cations)), body, offset)


def _contact_distances(contents: Contents) -> Floats:
    """[atoms, atoms], Å. Like ions keep further apart than a bond."""
    radii, is_anion = covalent_radii[contents.numbers], contents.is_anion
    bonds = np.add.outer(radii, radii)
    if not is_anion.any():
        return 1.02 * bonds
    anion = 2 * radii[is_anion].mean()
    of_cations = np.maximum(bonds, 0.7 * (bonds + anion))
    like = np.where(is_anion, max(anion + ANION_GAP, 2.2), of_cations)
    contact = np.where(np.equal.outer(is_anion, is_anion), like, bonds)
    # An atom of a group has its bonds already, unless it is an anion.
    is_bound = (np.bincount(contents.body)[contents.body] > 1) & ~is_anion
    return 1.05 * np.where(np.logical_or.outer(is_bound, is_bound), bonds + 0.8, contact)


def _packed(contents: Contents, random: np.random.RandomState) -> tuple[Floats, Floats]:
    """Positions [atoms, 3] and cell [3, 3], in Å."""
    contact, (_, _, body, offset) = _contact_distances(contents), contents
    count, sizes = len(body), np.bincount(body)
    cell = contact.mean() * count ** (1 / 3) * (np.eye(3) + random.uniform(-0.15, 0.15, (3, 3)))
    centres = random.rand(len(sizes), 3) @ cell
    search = NeighborList(cutoff=contact.max(), full_list=True, n_threads=1)
    for _ in range(PACKING_STEPS):
        atom, other, shift, vector, distance = search.compute(
            centres[body] + offset, cell, True, "ijSDd"
        )
        wanted = contact[atom, other]
        is_free = (body[atom] != body[other]) | shift.any(axis=1)
        overlap = np.maximum(wanted - distance, 0) * is_free
        push = 0.4 * overlap / distance / np.sqrt(sizes[body[atom]])
        np.subtract.at(centres, body[atom], push[:, None] * vector)
        growth = 1 + np.clip(((overlap / wanted).sum() / count - OVERLAP) / 8, -0.03, 0.03)
        centres, cell = growth * centres, growth * cell
    return centres[body] + offset + random.normal(0, RATTLE, offset.shape), cell
