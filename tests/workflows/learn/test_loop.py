"""`learn` as a user runs it, with a tiny model and ASE's EMT."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch

from mpi_train import Calculator, TrainConfig
from mpi_train.config.toml_file import values_from_toml
from mpi_train.startup.recipe.rate_trials import RateTrials
from mpi_train.workflows.properties.models import models_to_compare
from tests import jobs
from tests.report.browser import chromium, open_report
from tests.workflows.learn import loops

pytestmark = pytest.mark.xdist_group("learning")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """On two ranks, with a labeller that starts an MPI job of its own."""
    folder = tmp_path_factory.mktemp("loop")
    *words, command = loops.prepare(folder)
    jobs.run(folder, [*words, f"mpirun --oversubscribe -np 1 {command}"], ranks=2)
    return folder


@pytest.fixture
def words(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return loops.prepare(tmp_path)


def test_a_rounds_error_is_that_of_the_model_before_it(unbroken):
    loops.assert_each_label_is_paid_and_used_once(unbroken, 4)
    run = unbroken / "results"
    frames, rows = loops.labelled(run), loops.rounds(run)
    assert [atoms.info["split"] for atoms in frames] == ["train", "valid", "train", "train"]
    for row, model in zip(rows, (loops.START, run / "rounds/1/training"), strict=True):
        calculator = Calculator(model, dtype="float64")
        new = [atoms for atoms in frames if atoms.info["round"] == row["round"]]
        errors = [calculator.get_forces(atoms) - atoms.get_forces() for atoms in new]
        assert row["new_rmse_f"] == pytest.approx(np.sqrt(np.square(errors).mean()))
    assert models_to_compare([str(run)])[1].paths[0] == loops.START
    with chromium() as browser:
        assert f"{1e3 * rows[1]['new_rmse_f']:.1f}" in open_report(browser, run)


def test_kills_in_every_phase_change_nothing_and_cost_no_label(unbroken, words, tmp_path, cli):
    def kill_when(condition):
        process = subprocess.Popen(
            [sys.executable, "-m", "mpi_train", *map(str, words)],
            env=jobs.job_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            jobs.wait_for(condition, process)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    Path("hold").touch()
    try:
        kill_when(lambda: loops.paid(tmp_path))
    finally:
        Path("hold").unlink()
    for sign in ("1/training/checkpoint.pt", "1/trained.json", "2/final/checkpoint.pt"):
        kill_when(Path("results/rounds", sign).exists)
    cli(*words)
    loops.assert_each_label_is_paid_and_used_once(tmp_path, 4)
    ours, theirs = (jobs.weights(own / "results", "best_model.pth") for own in (tmp_path, unbroken))
    torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-6)


def test_more_rounds_continue_until_nothing_is_doubtful(unbroken, words, cli):
    shutil.copytree(unbroken / "results", "results", symlinks=True)
    assert "ends early" in cli(*words, "--rounds", 9, "--target_error", 1e3)
    assert jobs.summary("results")["converged"] and not loops.paid(".")
    assert "Stopped by --max_time" in cli(*words, "--rounds", 3, "--max_time", 1e-3, status=75)
    cli(*words, "--rounds", 3, "--labels_per_round", 1, "--temperature", 900, "--pressure", 5)
    *earlier, new = loops.labelled("results")
    assert earlier == loops.labelled(unbroken / "results") and len(loops.paid(".")) == 1
    assert new.cell.volume < earlier[0].cell.volume
    other = ["--load_model_path", "results/best_model.pth"]
    assert "began with another --load_model_path" in cli(*words, *other, status=2)


def test_given_labels_are_trained_on_first_in_their_own_units(unbroken, words, cli, monkeypatch):
    frames = loops.labelled(unbroken / "results")
    for atoms in frames:
        atoms.info = {"dft": 1e3 * atoms.calc.results.pop("energy"), "config_weight": 2}
    ase.io.write("given.xyz", frames, parallel=False)
    units = ["--energy_key", "dft", "--energy_unit", "meV", "--forces_unit", "eV/A"]
    at = words.index("--optimizer")
    words[at : at + 4] = ["--no-keep_general"]  # so that the learning rate is measured
    fitted = Path(
        "results/rounds/0/training/best_model.pth"
    )  # after which a short trial only harms
    monkeypatch.setattr(RateTrials, "best_rate", lambda *_: (1e-6 if fitted.exists() else 1e-3, ""))
    output = cli(*words, "--train_data_path", "given.xyz", *units, "--target_error", 1e3)
    first, final = (
        values_from_toml(TrainConfig, Path("results/rounds/0", name, "config.toml"))["lr"]
        for name in ("training", "final")
    )
    assert final == first == 1e-3
    assert "ends early" in output and not loops.paid(".")
    for ours, theirs in zip(*map(loops.labelled, ("results", unbroken / "results")), strict=True):
        assert ours.get_potential_energy() == pytest.approx(theirs.get_potential_energy())
        assert ours.info["config_forces_weight"] == 2


def test_results_that_could_not_be_read_are_not_paid_for_again(words, cli, tmp_path):
    *words, command = [*words[:-2], "--rounds", 1, "--final_epochs", 0, *words[-2:]]
    words.append(f"{command} && sed -i 's/ energy=/ level_2=/; s/ free_energy=/ f=/' label.xyz")
    assert "gave no label that can be used" in cli(*words, status=1)
    assert jobs.summary("results")["status"] == "failed"
    cli(*words, "--energy_key", "level_2")
    loops.assert_each_label_is_paid_and_used_once(tmp_path, 2)


def test_labels_that_training_failed_on_are_read_again_in_their_unit(words, cli, tmp_path):
    in_mev = 'for key in ("energy", "free_energy", "forces"):\n    atoms.calc.results[key] *= 1e3\n'
    Path("label.py").write_text(loops.LABELLER.replace('write("label', f'{in_mev}write("label'))
    words += ["--rounds", 1, "--final_epochs", 0]
    assert "remove results/rounds/1/training alone" in cli(*words, status=1)
    assert "read again" in cli(*words, "--energy_unit", "meV")
    loops.assert_each_label_is_paid_and_used_once(tmp_path, 2)
    assert "--energy_unit has changed" in cli(*words)
    loops.assert_each_label_is_paid_and_used_once(tmp_path, 2)

    for name in ("checkpoint.pt", "best_model.pth"):  # as `train` in the same folder leaves them
        Path("results", name).write_text("of train")
    cli(*words)
    assert Path("results.old-1/best_model.pth").read_text() == "of train"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label_command", "python label.py"], "where there is no label.py"),
        (["--temperature", "300K"], "needs numbers in K"),
        (["--temperature", 700, 800], "3 combinations"),
        (["--valid_data_path", "cell.xyz"], "needs --train_data_path"),
        (["--train_data_path", "cell.xyz"], "no labels"),
        (["--save_path", "used"], "not from a run of learn"),
        (["--save_path", "~nobody_here/run"], "no known user's home"),
        (["--slow_link"], "learn trains a committee, which --slow_link cannot"),
        (["--optimizer", "snes"], "learn trains a committee, which --optimizer snes cannot"),
        (["--freeze_blocks", 9], "--freeze_blocks is 9"),
        (["--replay_data_path", "label.py"], "the format is not known"),
        (["--offset_per_file", "--labels_per_round", 1], "Raise --labels_per_round"),
    ],
)
def test_bad_input_is_refused_before_any_label(words, cli, flags, message):
    Path("used").mkdir()
    shutil.copy(loops.START, "used/best_model.pth")
    assert message in cli(*words, *flags, status=2)
    assert not loops.paid(".")
