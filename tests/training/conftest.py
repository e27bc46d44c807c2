import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT

from tests import jobs


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Flags that fine-tune a two-block model of nickel, platinum and silver, and its data."""
    folder, random, frames = tmp_path_factory.mktemp("general"), np.random.RandomState(0), []
    for _ in range(30):
        atoms = bulk("Ni", a=3.8).repeat((1, 1, 3))
        atoms.symbols = random.choice(["Ni", "Pt", "Ag"], 3)
        atoms.rattle(0.1, rng=random)
        atoms.calc = EMT()
        atoms.get_stress()
        atoms.calc.results = {key: atoms.calc.results[key] for key in ("energy", "forces")}
        frames.append(atoms)
    ase.io.write(folder / "train.xyz", frames, parallel=False)
    ase.io.write(folder / "bare.xyz", [atoms.copy() for atoms in frames], parallel=False)
    for atoms in frames:
        atoms.calc.results["energy"] += -1000.0 * (atoms.numbers == 28).sum() + 7.0 * len(atoms)
    ase.io.write(folder / "other_code.xyz", frames, parallel=False)
    jobs.run(folder, [*jobs.TINY, "--num_blocks", 2, "--epochs", 12, "--lr", 0.02])
    flags = ["--load_model_path", folder / "results", "--dtype", "float64", "--balance", "edges"]
    return [*flags, "--optimizer", "adam", "--batch_size", 4, "--epochs", 3, "--lr", 3e-3], folder
