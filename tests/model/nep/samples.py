"""NEPs to test with, and nep-adapters as the oracle."""

import importlib.util
import math

import numpy as np
from ase.build import bulk

from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.model.nep.model import Nep
from mpi_train.model.nep.shape import NepShape
from tests.conftest import require
from tests.structures import frame_of, rattled

HEADER = """nep4_zbl 2 H O
zbl 0.7 1.4
cutoff 5 4 10 10
n_max 1 1
basis_size 2 2
l_max 4 2 1
ANN 3 0
"""
SINES = HEADER + "".join(f"{math.sin(k) / 2}\n" for k in range(1, 146)) + "2\n" * 14


def oracle(path):
    require(importlib.util.find_spec("nep_adapters"), "nep-adapters is not installed")
    from nep_adapters.ase import NepAseCalculator

    return NepAseCalculator(str(path))


def alloy(types, seed=0):
    """Skewed, smaller than the cutoff, and with a pair within ZBL's reach."""
    atoms = bulk("Cu", a=3.9).repeat((2, 2, 3))
    atoms.set_cell(atoms.cell @ [[1, 0.1, 0], [0.03, 0.95, 0], [0, -0.08, 1]], scale_atoms=True)
    atoms.symbols = np.resize(types, len(atoms))
    atoms.positions[1] = atoms.positions[0] + [1.1, 0.5, 0.7]
    return rattled(atoms, seed)


def random_nep(types, **shape):
    """With a reference energy for each type, and every weight in effect."""
    blank = Nep(NepShape(tuple(types), **{"cutoff": 5.0, "units": 6} | shape))
    frames = [frame_of(alloy(types, seed)) for seed in range(3)]
    model = blank.with_new_weights(Subset.whole(dataset_from_frames(frames, 5.0)), seed=1)
    random = np.random.RandomState(0)
    for values in model.parameters():
        values.data += 0.1 * values.new_tensor(random.normal(size=values.shape))
    model.reference_energies[model.types.numpy()] = random.uniform(-9, -1, len(types))
    model.most_neighbours = (200, 100)
    return model
