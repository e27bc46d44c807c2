"""A tiny loop whose labeller writes down each label that it is paid for."""

import json
import shlex
import sys
from pathlib import Path

import ase.io
import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT

from tests import jobs

LABELLER = """\
import os, pathlib, time
from ase.calculators.emt import EMT
from ase.io import read, write

home = pathlib.Path(os.environ["LEARN_DIR"])
with (home / "paid").open("a") as ledger:
    print(os.getcwd(), file=ledger)
while (home / "hold").exists():
    time.sleep(0.05)
atoms = read("structure.xyz")
atoms.calc = EMT()
atoms.get_forces()
write("label.xyz", atoms)
"""
START = jobs.REPOSITORY / "tests/stored/0.1.0/start.pth"
TINY = ["learn", "--structure_path", "cell.xyz", "--temperature", 600, "--load_model_path", START]
TINY += ["--md_steps", 12, "--md_runs", 2, "--time_step", 4, "--population", 2, "--epochs", 2]
TINY += ["--final_epochs", 2, "--optimizer", "adam", "--lr", 3e-3, "--target_error", 0]
TINY += ["--dtype", "float64", "--balance", "edges", "--rounds", 2, "--labels_per_round", 2]


def prepare(folder):
    """The command's words."""
    cell = bulk("Cu", a=3.75, cubic=True)
    cell.symbols[1] = "Au"
    cell.rattle(0.05, seed=0)
    cell.write(folder / "cell.xyz", parallel=False)
    (folder / "label.py").write_text(LABELLER)
    return [*TINY, "--label_command", shlex.join([sys.executable, str(folder / "label.py")])]


def paid(folder):
    path = Path(folder, "paid")
    return path.read_text().splitlines() if path.exists() else []


def labelled(run_folder):
    return ase.io.read(Path(run_folder, "labelled.xyz"), ":", parallel=False)


def rounds(run_folder):
    return list(map(json.loads, Path(run_folder, "rounds.jsonl").read_text().splitlines()))


def assert_each_label_is_paid_and_used_once(folder, count):
    frames, run_folder = labelled(folder / "results"), (folder / "results").resolve()
    used = [str(run_folder / atoms.info["label_folder"]) for atoms in frames]
    assert sorted(paid(folder)) == sorted(used) and len(set(used)) == count
    for atoms in frames:
        np.testing.assert_allclose(atoms.get_forces(), EMT().get_forces(atoms.copy()), atol=1e-6)
    last = run_folder / "rounds" / str(frames[-1].info["round"])
    for side in ("train", "valid"):
        fitted = ase.io.read(last / f"{side}.xyz", ":", parallel=False)
        assert fitted == [atoms for atoms in frames if atoms.info["split"] == side]
