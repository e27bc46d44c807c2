"""The starting model competes as epoch 0, and its errors stand beside the result's."""

import ase.io
import numpy as np
import pytest
import torch

from mpi_train import Calculator
from tests import jobs

NOTHING_BEAT_IT = "No epoch has beaten the starting model"
HARMFUL = ["--optimizer", "adam", "--lr", 0.05, "--epochs", 2, "--reference_energies", "keep"]


@pytest.fixture
def start(pretrained, tmp_path, monkeypatch):
    """A model, in a working directory with the data that it has learnt."""
    folder = pretrained[1]
    monkeypatch.chdir(tmp_path)
    frames = ase.io.read(folder / "train.xyz", ":", parallel=False)
    ase.io.write("train.xyz", frames[:20], parallel=False)
    ase.io.write("test.xyz", frames[20:], parallel=False)
    return folder / "results"


def assert_has_the_starts_weights(folder, start):
    found, expected = (jobs.weights(own, "best_model.pth") for own in (folder, start))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("data", [[], ["--train_data_path", "train.xyz"]], ids=["valid", "train"])
def test_a_harmful_run_leaves_the_start_as_the_best_model_and_says_so(cli, start, data):
    assert NOTHING_BEAT_IT in cli("--load_model_path", start, *HARMFUL, *data)
    summary = jobs.summary("results")
    assert summary["best"]["epoch"] == 0 and NOTHING_BEAT_IT in summary["warnings"][0]
    assert [row["epoch"] for row in jobs.history("results")] == [1, 2]
    assert summary["drift"]["forces"] == 0
    assert_has_the_starts_weights("results", start)


def test_the_start_still_competes_after_a_stop(cli, start, tmp_path):
    cli("--load_model_path", start, *HARMFUL, "--max_time", "0.001s", status=75)
    assert not (tmp_path / "results/best_model.pth").exists()
    assert not any(NOTHING_BEAT_IT in text for text in jobs.summary("results")["warnings"])
    assert NOTHING_BEAT_IT in cli("--load_model_path", start, *HARMFUL)
    assert_has_the_starts_weights("results", start)


@pytest.mark.parametrize("mode", ["committee", "pbt"])
def test_the_start_competes_with_a_population_and_replaces_ruined_members(cli, start, mode):
    members = ["--population", 2, "--population_mode", mode]
    assert NOTHING_BEAT_IT in cli("--load_model_path", start, *HARMFUL, *members)
    assert_has_the_starts_weights("results", start)
    for member in ("results/members/0", "results/members/1"):
        assert_has_the_starts_weights(member, start)


def test_members_that_narrowly_miss_the_start_still_differ(cli, start, monkeypatch):
    monkeypatch.setattr("mpi_train.training.population.run.NEAR_MISS", float("inf"))
    members = ["--population", 2, "--population_mode", "committee"]
    assert NOTHING_BEAT_IT in cli("--load_model_path", start, *HARMFUL, *members)
    atoms = ase.io.read("test.xyz", 0, parallel=False)
    assert Calculator("results").get_property("force_spread", atoms) > 0


def test_energies_that_are_not_trained_on_leave_an_earlier_rounds_references(cli, start):
    data = ["--train_data_path", start.parent / "other_code.xyz", "--no-include_energy"]
    cli("--load_model_path", start, *data, "--epochs", 1)
    found, expected = (jobs.weights(folder)["normalizer.shift"] for folder in ("results", start))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_starts_errors_are_those_of_its_predictions_on_the_same_frames(
    cli, workspace, pretrained
):
    flags, general = pretrained
    output = cli(*flags, "--test_data_path", "train.xyz")
    summary, calculator = (
        jobs.summary("results"),
        Calculator(general / "results", accept="unseen_elements"),
    )
    for key, name in (("valid_mae_f", "test.xyz"), ("test_mae_f", "train.xyz")):
        frames = ase.io.read(name, ":", parallel=False)
        errors = np.concatenate([calculator.get_forces(a.copy()) - a.get_forces() for a in frames])
        assert summary["start"][key] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
        assert f"{1e3 * summary['start'][key]:.3f}" in output.split("start's MAE")[1]
    assert summary["best"]["epoch"] > 0 and NOTHING_BEAT_IT not in output
    cli(*flags, "--test_data_path", "train.xyz")
    assert jobs.summary("results") == summary


def test_new_weights_do_not_compete(cli, workspace):
    cli(*jobs.TINY, "--lr", 0.3, "--epochs", 1)
    summary = jobs.summary("results")
    assert summary["start"] is None and summary["best"]["epoch"] == 1 and "drift" not in summary
