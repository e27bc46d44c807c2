"""Doubts about a whole set: what a job refuses, what mends it, and what it records."""

import dataclasses
import json
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT

from mpi_train.config.accept import Doubts
from mpi_train.config.reading import ReadOptions
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import Predicted
from mpi_train.loss import Loss, label_counts
from mpi_train.model.autograd import PlainPredictor
from mpi_train.records import LABELS
from mpi_train.startup.labels.slopes import check_label_scales
from tests import jobs
from tests.data.format_samples import random_crystals
from tests.data.reading import saved
from tests.data.vasp_samples import outcar_text
from tests.structures import amplified_model, batch_of

ONE_EPOCH = [*jobs.TINY, "--epochs", 1]
VASP_ORDER = ([[0, 0, 1], [0, 1, 0], [1, 0, 2]], [[0, 2, 2], [2, 1, 1], [2, 1, 2]])


def write_copper(name, seed, shift=0.0, count=8, crystal="fcc", **info):
    rng, frames = np.random.RandomState(seed), []
    for _ in range(count):
        atoms = bulk("Cu", crystal, a={"fcc": 3.6, "sc": 2.4}[crystal]).repeat((2, 2, 1))
        atoms.rattle(0.04, rng=rng)
        atoms.calc, atoms.info = EMT(), info
        results = {"energy": atoms.get_potential_energy() + 4 * shift, "forces": atoms.get_forces()}
        atoms.calc.results = results
        frames.append(atoms)
    ase.io.write(name, frames, parallel=False)
    return name


def judge(is_general=True, weakness=1, count=16, flags=None, **changes):
    """The start predicts the true labels, with some noise."""
    data, rng = dataset_from_frames(random_crystals(0, count), 3.0), np.random.RandomState(0)
    noisy = (
        v + 0.1 * v.std() * rng.normal(size=v.shape)
        for v in (data.energy, data.forces, data.stress)
    )
    changed = {label: change(getattr(data, label)) for label, change in changes.items()}
    sample = Subset.whole(dataclasses.replace(data, **changed))
    predicted, options = Predicted(*(v / weakness for v in noisy)), ReadOptions(**flags or {})
    check_label_scales(sample, predicted, is_general, LABELS, options, Doubts(()))


@pytest.mark.parametrize(
    ("changes", "part"),
    [
        ({"stress": lambda s: -1602 * s}, "--stress_unit vasp_kbar"),
        ({"stress": lambda s: s[:, VASP_ORDER[0], VASP_ORDER[1]]}, "--stress_order vasp"),
        ({"forces": lambda f: -f}, "the wrong sign"),
        ({"forces": lambda f: 0.529 * f}, "eV/Bohr"),
        ({"energy": lambda e: e / 4}, "energies per atom"),
    ],
)
def test_a_slope_that_fits_a_cause_is_refused(changes, part):
    with pytest.raises(InputError, match=part):
        judge(**changes)


@pytest.mark.parametrize(("factor", "part"), [(-1, "the wrong sign"), (1 / 160, "Bohr")])
def test_the_stress_of_a_few_frames_is_judged_without_its_pressure(factor, part):
    judge(count=3, stress=lambda s: s - 3 * s.std() * np.eye(3))
    with pytest.raises(InputError, match=part):
        judge(count=3, stress=lambda s: factor * s)


@pytest.mark.parametrize("is_general", [True, False])
@pytest.mark.parametrize(
    ("flag", "unit", "changes"),
    [
        ("stress_unit", "GPa", {"stress": lambda s: s / 160.2}),
        ("stress_unit", "vasp_kbar", {"stress": lambda s: s / -1602}),
        ("energy_unit", "Hartree", {"energy": lambda e: 27.2 * e, "forces": lambda f: 27.2 * f}),
    ],
)
def test_a_unit_flag_that_is_meant_for_other_files_is_named(is_general, flag, unit, changes):
    judge(is_general, flags={flag: unit})
    with pytest.raises(InputError, match=f"--{flag} {unit} does not hold"):
        judge(is_general, flags={flag: unit}, **changes)


def test_a_start_that_only_disagrees_refuses_nothing():
    judge(forces=lambda f: 0.53 * f, energy=lambda e: 0.6 * e)
    judge(forces=lambda f: -f, energy=lambda e: -e)
    judge(False, weakness=23.06)
    judge(False, forces=lambda f: 15 * f, energy=lambda e: 23 * e, stress=lambda s: -s)


def test_a_weak_model_without_a_record_is_not_taken_for_a_release(cli, workspace):
    start = jobs.REPOSITORY / "tests/stored/0.1.0/snes/last_model.pth"
    data = ["--train_data_path", write_copper("a.xyz", 0, count=12), "--optimizer", "adam"]
    assert "times the starting" not in cli("--load_model_path", start, "--epochs", 1, *data)


def test_files_of_two_codes_are_refused_until_they_get_offsets(cli, workspace):
    data = ["--train_data_path", write_copper("a.xyz", 0, count=9), write_copper("b.xyz", 1, 0.3)]
    output = cli(*ONE_EPOCH, *data, status=2)
    assert all(part in output for part in ("b.xyz", "--offset_per_file", "--accept energy_offsets"))
    data += ["--valid_data_path", write_copper("c.xyz", 2, 0.3), "--offset_per_file"]
    cli(*ONE_EPOCH, *data)
    cli(*jobs.TINY, *data, "--epochs", 2)
    assert (
        max(row[f"{s}_mae_e"] for row in jobs.history("results") for s in ("train", "valid")) < 0.05
    )


def test_files_of_two_phases_are_no_offset(cli, workspace):
    files = write_copper("a.xyz", 0), write_copper("b.xyz", 1, crystal="sc")
    cli(*ONE_EPOCH, "--train_data_path", *files)
    assert not any("eV/atom" in warning for warning in jobs.summary("results")["warnings"])


def test_heads_are_chosen_or_accepted(cli, workspace):
    files = write_copper("a.xyz", 0, head="pbe"), write_copper("b.xyz", 1, 1.0, head="scan")
    arguments = [*ONE_EPOCH, "--train_data_path", *files]
    assert "--head" in cli(*arguments, status=2)
    assert "Training data: 8 frames" in cli(*arguments, "--head", "scan")
    assert any("head 'pbe'" in warning for warning in jobs.summary("results")["warnings"])
    cli(*arguments, "--accept", "mixed_settings", "--overwrite")
    assert jobs.summary("results")["accepted"] == ["mixed_settings"]


def test_training_and_validation_must_share_their_settings(cli, workspace):
    saved(workspace, outcar_text(), "a/OUTCAR")
    saved(workspace, outcar_text().replace("Ca_sv", "Ca_pv"), "b/OUTCAR")
    output = cli(*ONE_EPOCH, "--train_data_path", "a", "--valid_data_path", "b", status=2)
    assert "pseudopotential of Ca" in output and not Path("results").exists()


def test_test_frames_leave_the_training_set_for_good(cli, workspace):
    arguments = [*jobs.TINY, "--train_data_path", "*.xyz", "--epochs"]
    assert "Training data: 14 frames" in cli(*arguments, 1, "--test_data_path", "test.xyz")
    assert json.loads(Path("results/split.json").read_text()) == {
        "train": {"train.xyz": [*range(14)]}
    }
    assert "Training data: 14 frames" in cli(*arguments, 2)


@pytest.mark.parametrize("has_vectors", [False, True])
def test_a_masked_force_is_neither_trained_on_nor_scored(has_vectors):
    model, (frame,), results = amplified_model(), random_crystals(0, 1), []
    frame.masked = np.array([True, False, False, False])
    for frame.forces[0] in (0.0, 9.0):
        counts = label_counts(dataset_from_frames([frame], 5.0), np.arange(1))
        batch = batch_of(model, [frame], Loss().coefficient(counts))
        predicted = PlainPredictor(model)(batch.graphs, train=False)
        value, sums = Loss(has_force_vectors=has_vectors)(predicted, batch.targets)
        results.append([value.item(), sums.tolist()])
    assert results[0] == results[1] and counts[1] == 9
