"""A setting that is not given takes its stored value, and one that is given must agree with it."""

import dataclasses
import pickle
import shutil
from pathlib import Path

import pytest

from mpi_train import InputError, TrainConfig, train
from mpi_train.config.given import is_given
from mpi_train.config.toml_file import values_from_toml
from mpi_train.training.job import Job
from tests import jobs, sabotage

ONE_STEP = ["--max_time", "0.001s"]
UNUSUAL = [*jobs.EXACT, "--epochs", 2, "--seed", 3, "--valid_fraction", 0.2, "--huber_delta", 0.5]


def test_a_run_continues_without_its_flags(cli, workspace):
    """test.xyz, which is the default validation data, must yield to the stored fraction."""
    cli(*UNUSUAL, "--save_path", "whole")
    cli(*UNUSUAL, *ONE_STEP, status=75)
    written = values_from_toml(TrainConfig, Path("results/config.toml"))
    [line] = [line for line in cli("--balance", "edges").splitlines() if "stored settings" in line]
    assert "--seed 3" in line and "--dtype float64" in line and "--epochs 2" in line
    assert "--lr" not in line and "--ema_decay" not in line
    jobs.assert_same_run("results", "whole", tolerance=0)
    del written["max_time"]
    assert values_from_toml(TrainConfig, Path("results/config.toml")) == written


@pytest.mark.parametrize(
    ("flags", "toml", "expected"),
    [
        ("--seed 42", "", "--seed was 3 and is now 42"),
        ("", "huber_delta = 0.01", "--huber_delta was 0.5 and is now 0.01"),
        ("--load_model_path other.pth", "", "--from_scratch was on and is now off"),
        ("--valid_data_path test.xyz", "", "--valid_fraction was 0.2 and is now 0.0"),
        ("--optimizer snes", "", "--optimizer was adam and is now snes"),
        ("--use_amp", "", "--use_amp and --dtype float64 exclude each other"),
    ],
)
def test_a_given_setting_that_differs_is_refused(cli, workspace, flags, toml, expected):
    cli(*UNUSUAL, *ONE_STEP, status=75)
    Path("mpi_train.toml").write_text(toml)
    output = cli(*flags.split(), status=2)
    assert expected in output and "cannot be continued" in output


@pytest.mark.parametrize("kind", [[], ["--population_mode", "committee", "--population", 2]])
def test_epochs_stay_as_last_planned(cli, workspace, kind):
    cli(*jobs.EXACT, *kind, "--epochs", 1)
    assert "has already finished" in cli()
    cli("--epochs", 2, *ONE_STEP, status=75)
    cli()
    assert len(jobs.history("results")) == 2


def test_a_starting_model_that_is_not_named_is_not_looked_at(cli, reference, workspace):
    shutil.copy(reference / "results" / "best_model.pth", "start.pth")
    cli("--load_model_path", "start.pth", "--epochs", 1, *ONE_STEP, status=75)
    Path("start.pth").write_text("something else by now")
    assert "--from_scratch was off and is now on" in cli("--from_scratch", status=2)
    assert "Continuing after" in cli()


def test_a_run_that_never_took_a_step_passes_nothing_on(cli, workspace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Job, "_announce_progress", sabotage.save_and_stop)
        cli(*UNUSUAL, status=75)
    assert "stored settings" not in cli(*jobs.EXACT, "--epochs", 1)
    assert values_from_toml(TrainConfig, Path("results/config.toml"))["seed"] == 42


def test_python_takes_and_refuses_as_the_command_does(cli, workspace):
    cli(*UNUSUAL, *ONE_STEP, status=75)
    with pytest.raises(InputError, match="--seed was 3 and is now 42"):
        train(dataclasses.replace(TrainConfig(seed=42), balance="edges"))
    assert train(dataclasses.replace(TrainConfig(), balance="edges")).summary["epochs"] == 2


def test_copies_of_a_config_know_what_was_given():
    config = dataclasses.replace(TrainConfig(seed=42, lr=None), epochs=5)
    for copy in (config, pickle.loads(pickle.dumps(config)), TrainConfig(**vars(config))):
        given = [name for name in dataclasses.asdict(copy) if is_given(copy, name)]
        assert sorted(given) == ["epochs", "seed"] and copy == TrainConfig(epochs=5)
