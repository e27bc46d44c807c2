"""SOAP's settings in a fine-tuning: for large batches, and for a start that is far off."""

import re
from types import SimpleNamespace

import pytest

from mpi_train.config.train import TrainConfig
from mpi_train.run_folder.checkpoints import read_checkpoint
from mpi_train.startup.recipe import soap_settings
from mpi_train.startup.recipe.rate_trials import RateTrials
from mpi_train.startup.recipe.soap_settings import (
    IN_WHITENED_COORDINATES,
    SHARP,
    may_be_sharp,
    momentum_on_hosts,
)
from tests import jobs
from tests.startup.test_recipe import frames_of


def adapted(**given):
    config = TrainConfig(**{"epochs": 13, "batch_size": 16} | given)
    frames = frames_of(450, 200)  # whose default batch is 4
    return soap_settings.soap_settings(config, frames, is_sharp=False)


@pytest.mark.parametrize(
    "given",
    [{"batch_size": 4}, {"batch_size": 1}, {"keep_general": False}],
    ids=str,
)
def test_the_usual_settings_stay_where_they_were_chosen(given):
    assert adapted(**given) == IN_WHITENED_COORDINATES


def test_hosts_shorten_the_momentum_of_sharp_steps_unless_their_rate_needs_it():
    def momentum(lr, hosts, pull=2.0):
        recipe = SimpleNamespace(soap_pull=pull, soap_momentum=0.9, highest_local_rate=3e-3, lr=lr)
        return momentum_on_hosts(recipe, hosts)

    assert momentum(5e-5, 2) == pytest.approx(0.96) and momentum(5e-5, 8) == 0.95
    assert momentum(1e-3, 4) == momentum(5e-5, 1) == 0.98 and momentum(5e-5, 4, pull=0) == 0.9


def test_the_axes_are_renewed_after_as_many_frames_in_any_batch():
    settings = {size: adapted(batch_size=size) for size in (4, 8, 16)}
    assert len({size * own.search_interval for size, own in settings.items()}) == 1
    assert all(own.search_interval % own.covariance_interval == 0 for own in settings.values())


@pytest.mark.parametrize(
    "given",
    [
        {"scheduler": "plateau"},
        {"optimizer": "muon"},
        {"lr": 3e-3},
        {"replay_data_path": ("a.xyz",)},
        {"population": 3, "population_mode": "committee"},
    ],
    ids=str,
)
def test_where_steps_are_never_sharp(given):
    frames = frames_of(450, 200)
    assert may_be_sharp(TrainConfig(), frames) and not may_be_sharp(TrainConfig(**given), frames)


@pytest.mark.parametrize(("batch_size", "highest"), [(1, 1e-3), (16, 2e-3), (256, 2.8e-3)])
def test_sharp_steps_may_be_longer_in_a_large_batch(batch_size, highest):
    configs = [TrainConfig(batch_size=batch_size, lr=lr) for lr in (highest, 1.1 * highest)]
    assert [may_be_sharp(own, frames_of(450, 200)) for own in configs] == [True, False]


def test_steps_are_sharp_only_if_a_trial_halves_the_error_and_the_runs_settings_repeat_them(
    cli, pretrained, workspace
):
    def damping_of(folder):
        return read_checkpoint(workspace / folder).identity.recipe.soap_damping

    flags = [*pretrained[0][:6], "--epochs", 2, "--batch_size", 4]
    cli(*flags, "--train_data_path", pretrained[1] / "train.xyz", "--save_path", "learned")
    assert damping_of("learned") == IN_WHITENED_COORDINATES.damping
    # Nothing halves a tiny model's error in a few steps, unless it is counted from further up.
    with pytest.MonkeyPatch.context() as patch:
        prepare = RateTrials.prepare

        def from_a_poor_start(self, *arguments):
            self._start_error *= 10
            prepare(self, *arguments)

        patch.setattr(RateTrials, "prepare", from_a_poor_start)
        output = cli(*flags, "--save_path", "whole")
        stored = ["--config", "whole/config.toml", "--save_path", "results"]
        cli(*stored, "--max_time", "0.001s", status=75)
    assert damping_of("whole") == SHARP.damping
    assert re.search(r"the start .*\n(.*\n)* +0\.003 +\d", output)  # since the batch is large
    cli(*stored)
    jobs.assert_same_run("results", "whole", tolerance=0)
