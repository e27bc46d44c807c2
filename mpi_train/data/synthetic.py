"""Structures with random labels, on which devices are checked and timed."""

import numpy as np
from ase import Atoms
from ase.build import bulk, molecule

from mpi_train.records import Frame, Origin

MOLECULES = ("C6H6", "CH3CH2OH", "CH3COCH3", "C5H5N", "trans-butane", "CH3CONH2", "C4H4S")
CRYSTALS = (
    ("NaCl", "rocksalt", 5.64),
    ("Si", "diamond", 5.43),
    ("Cu", "fcc", 3.61),
    ("CaF2", "fluorite", 5.46),
    ("Li", "bcc", 3.49),
    ("GaAs", "zincblende", 5.65),
    ("MgO", "rocksalt", 4.21),
)
WATER_VOLUME = 29.9  # Å³ a molecule, at 1 g/cm³


def typical_frames(kind: str, count: int, water_atoms: int = 24) -> list[Frame]:
    """Of the `kind` "molecules", "cells" or "water". They are the same at each call."""
    random, frames = np.random.default_rng(0), []
    for index in range(count):
        if kind == "molecules":
            atoms = molecule(MOLECULES[index % len(MOLECULES)])
        elif kind == "cells":
            atoms = bulk(*CRYSTALS[index % len(CRYSTALS)]).repeat((1 + index % 3, 2, 1))
        else:
            atoms = _water(round(water_atoms / 3), random)
        frame = Frame(
            atoms.numbers,
            atoms.positions + random.normal(scale=0.05, size=(len(atoms), 3)),
            np.array(atoms.cell),
            atoms.pbc,
            Origin(kind, index),
            energy=random.normal() * len(atoms),
            forces=random.normal(size=(len(atoms), 3)),
            stress=0.01 * random.normal() * np.eye(3) if atoms.pbc.all() else None,
        )
        frames.append(frame)
    return frames


def awkward_frames() -> list[Frame]:
    """A skewed cell, a molecule and a lone atom. They are of hydrogen, which any model knows.

    How small a fault the check of a step can find depends on these very numbers.
    """
    random = np.random.RandomState(0)
    cell = 4.2 * np.eye(3) + random.uniform(-0.3, 0.3, (3, 3))
    sites = np.array([[0, 0, 0], [0.5, 0.5, 0], [0.5, 0, 0.5], [0, 0.5, 0.5]])
    frames = []
    for index, (count, is_periodic) in enumerate(((4, True), (3, False), (1, False))):
        # Much shorter bonds saturate the new model, and bf16's rounding then nears its tolerance.
        positions = sites[:count] @ cell * (1 if is_periodic else 0.7)
        frame = Frame(
            numbers=np.ones(count, np.uint8),
            positions=positions + random.normal(0, 0.15, (count, 3)),
            cell=cell * is_periodic,
            pbc=np.full(3, is_periodic),
            origin=Origin("the self-test", index),
            energy=random.normal(),
            forces=random.normal(size=(count, 3)),
            stress=0.01 * np.eye(3) if is_periodic else None,
        )
        frames.append(frame)
    return frames


def _water(molecules: int, random: np.random.Generator) -> Atoms:
    """Randomly turned molecules on a grid that is just large enough."""
    side = int(np.ceil(molecules ** (1 / 3) - 1e-9))
    length = (molecules * WATER_VOLUME) ** (1 / 3)
    sites = random.permutation(np.indices((side,) * 3).reshape(3, -1).T)[:molecules]
    sites = sites[np.lexsort(sites.T)] * length / side
    turns = np.linalg.qr(random.normal(size=(molecules, 3, 3)))[0]
    positions = sites[:, None] + molecule("H2O").positions @ turns
    return Atoms("OHH" * molecules, positions.reshape(-1, 3), cell=[length] * 3, pbc=True)
