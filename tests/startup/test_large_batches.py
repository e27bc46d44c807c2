"""A fine-tuning at a batch above its default."""

import pytest

from mpi_train.config.train import TrainConfig
from mpi_train.run_folder.checkpoints import read_checkpoint
from mpi_train.startup.recipe import large_batches
from mpi_train.startup.recipe.large_batches import IN_WHITENED_COORDINATES
from mpi_train.startup.recipe.rate_search import RateSearch
from tests import jobs
from tests.startup.test_recipe import frames_of


def adapted(**given):
    config = TrainConfig(**{"epochs": 13, "batch_size": 16} | given)
    frames = frames_of(450, 200)  # whose default batch is 4
    sharpness = large_batches.possible_sharpness(config, frames)
    return large_batches.soap_settings(config, frames, sharpness, 1e-3)


@pytest.mark.parametrize(
    "given",
    [{"batch_size": 4}, {"batch_size": 1}, {"sync_every": 4}, {"keep_general": False}],
    ids=str,
)
def test_the_usual_settings_stay_where_they_were_chosen(given):
    assert adapted(**given) == IN_WHITENED_COORDINATES


@pytest.mark.parametrize(
    "given",
    [
        {"epochs": 3},
        {"epochs": 70},
        {"scheduler": "plateau"},
        {"replay_data_path": ("a.xyz",)},
        {"population": 3, "population_mode": "committee"},
    ],
    ids=str,
)
def test_no_pull_acts_unless_steps_are_scarce(given):
    assert adapted(**given).pull == 0 < adapted().pull


def test_a_lower_damping_always_comes_with_a_pull():
    settings = [adapted(batch_size=size) for size in (6, 8, 16, 28)]
    assert all(own.pull > 0 and own.damping < 1 for own in settings)
    assert all(own.search_interval % own.covariance_interval == 0 for own in settings)
    assert settings[0].damping > settings[1].damping > settings[2].damping == settings[3].damping


def test_steps_are_sharp_only_if_a_trial_halves_the_error_and_a_stopped_run_keeps_them(
    cli, pretrained, workspace, monkeypatch
):
    flags = [*pretrained[0][:6], "--train_data_path", pretrained[1] / "train.xyz"]
    flags += ["--epochs", 2, "--batch_size", 15]
    monkeypatch.setattr(large_batches, "FEWEST_STEPS", 1)
    cli(*flags, "--save_path", "usual")  # on the frames that the start has learned
    assert read_checkpoint(workspace / "usual").identity.recipe.soap_pull == 0
    monkeypatch.setattr(RateSearch, "halves_the_error", lambda *_: True)
    cli(*flags, "--save_path", "whole")
    recipe = read_checkpoint(workspace / "whole").identity.recipe
    assert recipe.soap_pull > 0 and "soap_pull" in recipe.reasons
    stored = ["--config", "whole/config.toml", "--save_path", "results"]
    cli(*stored, "--max_time", "0.001s", status=75)
    monkeypatch.setattr(large_batches, "PULL_IN_A_RUN", 0.1)
    cli(*stored)
    jobs.assert_same_run("results", "whole", tolerance=0)
