"""The `example` command: copper-nickel cells labelled by ASE's EMT, a classical potential."""

import shlex
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT

from mpi_train.config.file_commands import ExampleConfig
from mpi_train.config.toml_file import DEFAULT_FILE
from mpi_train.console import logger
from mpi_train.data.xyz_output import as_extended_xyz
from mpi_train.files import write_new_files

# For these two EMT is close to MatterSim, so fine-tuning takes no label for one in a wrong unit.
LATTICE_CONSTANTS = {"Cu": 3.6, "Ni": 3.5}  # Å
SETTINGS = """\
# Keys are the names of the flags: python -m mpi_train --help
# Without data paths, train.xyz is trained on and test.xyz validates.

# A small new model, which needs no download. --config fine_tune.toml fine-tunes MatterSim 1M.
from_scratch = true
units = 32
num_blocks = 2
lr = 5e-3

epochs = 25
batch_size = 4
"""
FINE_TUNING_FILE = "fine_tune.toml"
FINE_TUNING_SETTINGS = """\
# python -m mpi_train --config fine_tune.toml

load_model_path = "mattersim-v1.0.0-1m"  # downloaded once

epochs = 8
batch_size = 8
"""


def run(config: ExampleConfig) -> None:
    folder = Path(config.folder).expanduser()
    random = np.random.RandomState(0)
    files = {
        "train.xyz": as_extended_xyz([_alloy(random) for _ in range(128)]),
        "test.xyz": as_extended_xyz([_alloy(random) for _ in range(24)]),
        DEFAULT_FILE: SETTINGS.encode(),
        FINE_TUNING_FILE: FINE_TUNING_SETTINGS.encode(),
    }
    write_new_files(folder, files)
    logger.info(
        f"Wrote {', '.join(files)} to {folder}. To train:\n"
        f"  cd {shlex.quote(str(folder))} && mpirun -np 2 --bind-to none python -m mpi_train\n"
        f"Add --config {FINE_TUNING_FILE} to fine-tune MatterSim 1M instead of a small new model."
    )


def _alloy(random: np.random.RandomState) -> Atoms:
    nickel = random.uniform()
    symbols = random.choice(["Cu", "Ni"], size=4 * random.randint(1, 3), p=[1 - nickel, nickel])
    constant = np.mean([LATTICE_CONSTANTS[symbol] for symbol in symbols])
    atoms = bulk("Cu", "fcc", a=float(constant), cubic=True).repeat((len(symbols) // 4, 1, 1))
    atoms.set_chemical_symbols(symbols)
    atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.02, (3, 3))), scale_atoms=True)
    atoms.rattle(0.08, rng=random)
    atoms.info["config_type"] = "alloy" if len(set(symbols)) > 1 else "pure"
    atoms.calc = EMT()
    atoms.get_stress()
    labels = atoms.calc.results
    atoms.calc.results = {name: labels[name] for name in ("energy", "forces", "stress")}
    return atoms
