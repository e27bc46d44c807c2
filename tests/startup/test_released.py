"""Data on which a fine-tuning of the released model can go wrong in its own ways."""

import re

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT

from mpi_train import Calculator
from mpi_train.startup.general_structures import CHECKED, TABLE, general_structures
from tests import jobs
from tests.structures import rattled

pytestmark = pytest.mark.usefixtures("released_model", "workspace")


def write(name, frames):
    for atoms in frames:
        atoms.calc = EMT()
        atoms.get_forces()
    ase.io.write(name, frames, parallel=False)
    return ["--train_data_path", name]


def copper(count=8):
    return [rattled(bulk("Cu", a=3.6, cubic=True), seed) for seed in range(count)]


def test_a_frame_with_huge_forces_does_not_set_the_rate(cli):
    crash = bulk("Cu", a=3.6, cubic=True)
    crash.positions[1] = 0.55
    rates = []
    for name, frames in (("clean.xyz", copper()), ("crash.xyz", [*copper(), crash])):
        flags = ["--no-keep_general", "--max_time", "0.001s", "--overwrite"]
        flags += ["--batch_size", 3, "--no-use_amp"]  # as many steps, and as exact, with the frame
        output = cli(*write(name, frames), *flags, "--epochs", 1, status=75)
        rates.append(float(re.search(r"at lr (\S+)", output)[1]))
    assert "far above those of the other frames" in output and rates[1] == rates[0]


def test_an_equation_of_state_is_learnt_though_its_forces_are_zero(cli):
    frames = [bulk("Cu", a=constant) for constant in np.linspace(3.4, 3.9, 12)]
    cli(*write("volumes.xyz", frames), "--no-keep_general", "--epochs", 4)
    summary = jobs.summary("results")
    assert summary["final"]["train_mae_e"] < summary["start"]["train_mae_e"] / 2


def test_the_drift_is_that_of_the_saved_model_with_its_isolated_atoms(cli, released_model):
    atom = Atoms("Cu", info={"config_type": "IsolatedAtom"})
    # At this learning rate, the drift comes from the atom alone.
    flags = ["--epochs", 2, "--no-keep_general", "--lr", 1e-6, "--no-use_amp"]
    cli(*write("atom.xyz", [*copper(), atom]), *flags)
    before, after, changes = Calculator(released_model), Calculator("results"), []
    for frame in general_structures(TABLE, np.array([29]), np.arange(32), CHECKED):
        atoms = Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=True)
        changes.append(np.abs(after.get_forces(atoms) - before.get_forces(atoms)).mean())
    summary = jobs.summary("results")
    assert summary["drift"]["forces"] == pytest.approx(np.median(changes), rel=0.01)
    assert summary["drift"]["forces"] < 0.05 and abs(summary["isolated_atom_errors"]["Cu"]) < 0.05
