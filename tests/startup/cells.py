"""Small sets labelled by EMT, and short runs on them."""

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

from tests import jobs

NEW = [*jobs.TINY, "--no-use_amp", "--epochs", 1]


def labelled(atoms, offsets=None):
    """`offsets` are those of another code, in eV by symbol."""
    atoms.calc = EMT()
    energy = atoms.get_potential_energy() + sum((offsets or {}).get(s, 0) for s in atoms.symbols)
    atoms.calc = SinglePointCalculator(atoms, energy=energy, forces=atoms.get_forces())
    return atoms


def cells(formula, count=8, seed=0, offsets=None):
    """Rattled fcc cells. `formula` has four atoms."""
    random, frames = np.random.RandomState(seed), []
    for _ in range(count):
        atoms = bulk("Cu", a=3.65, cubic=True)
        atoms.symbols = formula
        atoms.rattle(0.06, rng=random)
        frames.append(labelled(atoms, offsets))
    return frames


def isolated(symbol, energy):
    atoms = Atoms(symbol, info={"config_type": "IsolatedAtom"})
    atoms.calc = SinglePointCalculator(atoms, energy=energy)
    return atoms


def write(name, frames):
    ase.io.write(name, frames, parallel=False)
    return name


def references(folder):
    return jobs.weights(folder)["normalizer.shift"].numpy()


def record(folder):
    return torch.load(f"{folder}/last_model.pth", weights_only=True)["training_record"]
