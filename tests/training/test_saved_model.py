"""best_model.pth is the model that was validated, and a finished run's files stay as they are."""

import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
import torch

from mpi_train import Calculator
from mpi_train.model.m3gnet.stock_checkpoint import SHIFT
from mpi_train.run_folder.checkpoints import read_checkpoint
from tests import jobs
from tests.startup.cells import isolated

COMMITTEE = ["--population", 2, "--population_mode", "committee", "--epochs", 1]
MODELS = ("results/*.pth", "results/members/*/*.pth")


@pytest.fixture
def tuning(pretrained, workspace, monkeypatch):
    """Flags that fine-tune on copper, gold and water, with an isolated atom."""
    monkeypatch.setattr("mpi_train.model.m3gnet.isolated_atoms.MOST_HELD_ATOMS", 8)
    monkeypatch.setattr("mpi_train.startup.references.isolated_atoms.HELD_FRAMES", 2)
    ase.io.write("train.xyz", isolated("Cu", 0.1), append=True, parallel=False)
    return pretrained[0]


def force_error(model, path="test.xyz"):
    calculator = Calculator(model, dtype="float64", accept="unseen_elements")
    frames = ase.io.read(path, ":", parallel=False)
    return np.abs(
        np.vstack([calculator.get_forces(a.copy()) - a.get_forces() for a in frames])
    ).mean()


def model_files():
    return {path: path.read_bytes() for pattern in MODELS for path in Path().glob(pattern)}


def test_the_errors_are_those_of_the_file_with_its_isolated_atoms(cli, tuning):
    held_out = ["--valid_data_path", "test.xyz", "--test_data_path", "test.xyz"]
    for flags, status in (([], 0), (["--epochs", 9, "--max_time", "0.001s"], 75)):
        cli(*tuning, *held_out, *flags, status=status)
        summary = jobs.summary("results")
        best, of_its_epoch = summary["best"], jobs.history("results")[summary["best"]["epoch"] - 1]
        assert best["valid_mae_f"] == pytest.approx(force_error("results"), rel=1e-9)
        assert best["valid_mae_f"] != pytest.approx(of_its_epoch["valid_mae_f"], rel=1e-6)
        assert summary["test"]["mae_f"] == pytest.approx(best["valid_mae_f"], rel=1e-9)
    energy = Calculator("results").get_potential_energy(isolated("Cu", 0))
    assert energy == pytest.approx(0.1, abs=0.05)


def test_a_fit_that_would_lose_to_the_start_is_not_saved(cli, tuning, monkeypatch):
    def ruin(model, *_):
        model.readout.last_weight.detach().mul_(-30)

    monkeypatch.setattr("mpi_train.training.model_files.reproduce_atoms", ruin)
    cli(*tuning)
    summary = jobs.summary("results")
    assert summary["best"]["valid_loss"] < summary["start"]["valid_loss"]
    assert summary["best"]["valid_mae_f"] == pytest.approx(force_error("results"), rel=1e-9)


def test_a_start_that_stays_the_best_is_saved_with_its_own_weights(cli, tuning, monkeypatch):
    monkeypatch.setattr("mpi_train.training.epochs.require_no_collapse", lambda *_: None)
    output = cli(*tuning, "--lr", 3, "--epochs", 1)
    assert "has the starting model's weights" in output and "does not reproduce" in output
    found, start = (jobs.weights(folder, "best_model.pth") for folder in ("results", tuning[1]))
    del found[SHIFT], start[SHIFT]
    torch.testing.assert_close(found, start, rtol=0, atol=0, check_dtype=False)
    assert jobs.summary("results")["drift"]["forces"] == 0


@pytest.mark.parametrize("members", [[], COMMITTEE], ids=["single", "committee"])
def test_a_repeat_rewrites_only_the_model_files_that_are_not_whole(cli, tuning, members):
    cli(*tuning, *members)
    summary = jobs.summary("results")
    for path in model_files():  # as another version would have written them
        torch.save(torch.load(path, weights_only=True) | {"description": "Older"}, path)
    before, last = model_files(), Path("results/last_model.pth")
    weights = jobs.weights("results")
    last.write_bytes(before[last][:-100])
    cli(*tuning, *members)
    assert {path for path, content in model_files().items() if content != before[path]} == {last}
    torch.testing.assert_close(jobs.weights("results"), weights)
    assert jobs.summary("results") == summary


def test_the_last_words_of_a_repeat_name_the_stored_settings(cli, workspace):
    cli(*jobs.TINY, "--epochs", 1, "--mirror_path", "mirror")
    shutil.rmtree("results")
    output = cli("--mirror_path", "mirror", "--epochs", 1)
    assert "brought back from the mirror" in output
    last_words = output.partition("Finished.")[2].partition("Nothing was trained")[2]
    for words in ("--from_scratch on", "--units 8", "--overwrite", "Deleting the folder"):
        assert words in last_words


def test_a_committee_keeps_its_start_and_is_compared_with_it(cli, workspace):
    def stored_start(folder):
        return read_checkpoint(Path(folder)).start["model"][SHIFT]

    cli(*jobs.EXACT, *COMMITTEE, "--save_path", "first")
    of_members = [jobs.weights(f"first/members/{member}")[SHIFT] for member in (0, 1)]
    assert torch.equal(stored_start("first"), of_members[0]) and not torch.equal(*of_members)

    tuning = ["--load_model_path", "first", "--dtype", "float64", "--optimizer", "adam"]
    cli(*tuning, "--test_data_path", "test.xyz", "--reference_energies", "keep", *COMMITTEE)
    start = jobs.weights("first", "best_model.pth")[SHIFT]
    torch.testing.assert_close(stored_start("results"), start, rtol=0, atol=1e-9)
    error = jobs.summary("results")["start"]["test_mae_e"]
    assert error == pytest.approx(jobs.summary("first")["best"]["valid_mae_e"], rel=1e-6)
