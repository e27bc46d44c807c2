"""Committees that start from a model or from a committee, and their calibrated spread."""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch

from mpi_train import Calculator
from tests import jobs

TUNING = ["--population_mode", "committee", "--optimizer", "adam", "--dtype", "float64"]
TUNING += ["--epochs", 1, "--reference_energies", "keep"]
STANDING_STILL = [*TUNING, "--lr", 1e-12]


def forces(model, frames):
    calculator = Calculator(model, dtype="float64")
    return np.concatenate([calculator.get_forces(atoms) for atoms in frames])


def test_a_committee_starts_from_a_committee_member_by_member(cli, unbroken, workspace):
    shutil.copytree(unbroken / "committee", "results")
    arguments = [*STANDING_STILL, "--load_model_path", "results"]
    assert "differ in the blocks" in cli(
        *arguments, "--freeze_blocks", 1, "--save_path", "x", status=2
    )
    cli(*arguments, "--overwrite", "--population", 5)
    for member in range(4):
        own, before = (Path(run, "members", str(member)) for run in ("results", "results.old-1"))
        torch.testing.assert_close(jobs.weights(own), jobs.weights(before, "best_model.pth"))
    frames = ase.io.read("test.xyz", ":", parallel=False)
    first, fifth = (forces(f"results/members/{own}/last_model.pth", frames) for own in (0, 4))
    assert np.abs(first - fifth).max() > 1e-4
    cli(*arguments, "--save_path", "next")
    assert jobs.summary("next")["population"]["members"] == 5


def test_noise_is_a_part_of_the_error_and_never_in_the_fallback(cli, reference, workspace):
    start = reference / "results"
    cli(*STANDING_STILL, "--load_model_path", start, "--population", 2, "--member_noise", 0.01)
    frames = ase.io.read("train.xyz", ":", parallel=False)
    labels, before = np.concatenate([own.get_forces() for own in frames]), forces(start, frames)
    change = forces("results/members/1/last_model.pth", frames) - before
    assert change.std() == pytest.approx(0.01 * (before - labels).std(), rel=0.3)
    summary = jobs.summary("results")
    valid = ase.io.read("test.xyz", ":", parallel=False)
    errors = forces("results/best_model.pth", valid) - np.concatenate(
        [a.get_forces() for a in valid]
    )
    assert np.abs(errors).mean() == pytest.approx(summary["best"]["valid_mae_f"])


def test_the_calibrated_spread_is_the_error_of_the_median_validation_frame(
    cli, unbroken, workspace
):
    shutil.copytree(unbroken / "committee", "run")
    cli("predict", "--load_model_path", "run", "--data_path", "test.xyz")
    frames = ase.io.read("predictions.xyz", ":", parallel=False)
    errors = [np.square(a.get_forces() - a.arrays["REF_forces"]).mean() ** 0.5 for a in frames]
    spreads = [atoms.info["calibrated_force_spread"] for atoms in frames]
    assert np.median(np.divide(errors, spreads)) == pytest.approx(1, rel=1e-3)
    factor = json.loads(Path("run/spread.json").read_text())["factor"]
    assert spreads[0] == pytest.approx(factor * frames[0].info["force_spread"])
    members = sorted(Path("run/members").glob("*/best_model.pth"))
    found = Calculator(members[::-1]).get_property("calibrated_force_spread", frames[0])
    assert found == pytest.approx(spreads[0], rel=1e-4)
    assert "calibrated_force_spread" not in Calculator(members[1:]).implemented_properties
