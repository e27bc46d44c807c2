"""A run without --epochs: its schedule, its end, its held-out frames and its best epoch."""

import contextlib
import json
import math
import re
from pathlib import Path

import ase.io
import numpy as np
import pytest

from mpi_train.config.resolved import resolve
from mpi_train.config.train import TrainConfig
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.step.progress import Progress
from mpi_train.step.synchronous import Stepper
from mpi_train.stop_signals import StopRequest
from mpi_train.training import length
from tests import jobs
from tests.startup.test_recipe import frames_of

# On all of train.xyz, of which one frame is then held out.
OWN_LENGTH = [*jobs.EXACT, "--train_data_path", "train.xyz", "--lr", 0.01]


def epochs_taken(error_at, trained_at=lambda epoch: 0.1, start=0.0):
    """By a fine-tuning whose validation and training errors are these functions of the epoch."""
    config = TrainConfig()
    settings = resolve(config, choose_recipe(config, frames_of(40, 800)), 40)
    first = {"valid_loss": 1.0, "valid_mae_f": start} if start else {}
    progress = Progress.at_the_start(settings, start=first)
    while not progress.is_finished(settings):
        epoch = progress.epoch + 1
        errors = {"valid_mae_f": error_at(epoch), "train_mae_f": trained_at(epoch)}
        progress.close_epoch({"valid_loss": 1.0} | errors)
        progress.planned_epochs = length.reconsider_length(progress, settings)
    return progress.epoch


def test_a_run_goes_on_while_its_error_falls_and_no_further_than_its_limit():
    assert epochs_taken(lambda epoch: 0.1) == epochs_taken(lambda epoch: 0.1 * epoch) == 11
    assert 30 < epochs_taken(lambda epoch: 0.1 / min(epoch, 20)) < 70
    assert epochs_taken(lambda epoch: 0.1 / epoch) == 100


def test_a_good_start_is_not_trained_on_to_learn_its_frames_by_heart():
    def slowly(epoch):
        return 0.02 * epoch**-0.1

    def quickly(epoch):
        return 0.02 * epoch**-0.3

    assert epochs_taken(slowly, quickly, start=0.022) == 11
    assert epochs_taken(slowly, slowly, start=0.022) == 86
    assert epochs_taken(slowly, quickly, start=0.2) == epochs_taken(slowly, quickly) == 86


@pytest.mark.parametrize(
    ("last", "best_epoch"),
    [
        ([0.9, 1.0, 0.9, 2.0], 2),  # one frame of four
        ([1.1, 1.2, 1.1, 1.1], 1),  # less in all, but in every frame
        ([1.0, 1.0, 1.0, 5.1], 1),  # worse than the start
    ],
)
def test_an_earlier_epoch_is_best_only_if_its_lower_loss_is_no_noise(last, best_epoch):
    progress = Progress(2, start={"valid_loss": 8.0})
    for parts in ([1.0] * 4, last):
        progress.close_epoch({"train_loss": 1.0, "valid_loss": sum(parts)})
        progress.note_if_best(parts, prefers_late=True)
    assert progress.best_epoch == best_epoch


@pytest.fixture
def two_plans(monkeypatch):
    """The first plan pays, and the second does not."""
    monkeypatch.setattr(length, "gain_of_doubling", lambda progress, _: float(progress.epoch < 9))


@contextlib.contextmanager
def stopping_after(steps):
    step = Stepper.step

    def stop_in_time(self, plan, requests):
        is_due = self.state.steps_taken + 1 == steps
        patch.setattr(StopRequest, "reason", "a test" if is_due else None, raising=False)
        return step(self, plan, requests)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "step", stop_in_time)
        yield


def test_it_ends_by_itself_learns_every_frame_and_resumes_exactly(cli, workspace, two_plans):
    output = cli(*OWN_LENGTH, "--save_path", "whole")
    assert "It now expects 15 epochs" in output and "Epoch: 9 / 15" in output
    rows, summary = jobs.history("whole"), jobs.summary("whole")
    assert ["valid_loss" in row for row in rows] == [True] * 11 + [False] * 4
    assert summary["held_out_until"] == 11 and summary["best"]["epoch"] == 15
    rates = np.array([row["lr"] for row in rows])
    assert (rates[1:8] == 0.01).all() and rates[10] == pytest.approx(0.01 * math.sqrt(8 / 11))
    assert (np.diff(rates[7:]) < 0).all() and rates[-1] < 0.001
    # What is shown as validation is of a model that had not seen those frames.
    shown = json.loads(Path("whole/report.json").read_text())["sets"]["valid"]
    assert shown["errors"]["mae_f"] == pytest.approx(rows[10]["valid_mae_f"])
    assert shown["model"] == "epoch 11" and "until epoch 11" in Path("whole/methods.md").read_text()

    for steps in (31, 32, 44, 45):  # around both decisions, at four steps an epoch
        with stopping_after(steps):
            cli(*OWN_LENGTH, status=75)
        assert jobs.summary("results")["steps"] == steps
    cli(*OWN_LENGTH)
    jobs.assert_same_run("results", "whole", tolerance=0)
    assert "already finished" in cli(*OWN_LENGTH)
    cli(*OWN_LENGTH, "--epochs", 17)
    assert ["valid_loss" in row for row in jobs.history("results")[15:]] == [False] * 2


def test_the_held_out_frame_is_learned_only_at_the_end(cli, workspace, two_plans, monkeypatch):
    seen, step = {}, Stepper.step

    def noting(self, plan, requests):
        seen.setdefault(self.state.progress.epoch + 1, []).extend(plan.division.batch.tolist())
        return step(self, plan, requests)

    monkeypatch.setattr(Stepper, "step", noting)
    cli(*OWN_LENGTH)
    split = json.loads(Path("results/split.json").read_text())
    assert sorted(seen[11]) == split["train"]["train.xyz"] and len(seen[11]) == 13
    assert sorted(seen[12]) == list(range(len(ase.io.read("train.xyz", ":", parallel=False))))


def test_epochs_given_later_fix_the_end_and_the_users_validation_stays(cli, workspace, two_plans):
    flags = [*OWN_LENGTH, "--valid_fraction", 0.2]
    cli(*flags, "--max_time", "0.001s", status=75)
    cli(*flags, "--epochs", 3)
    assert "already finished" in cli(*flags)
    assert ["valid_loss" in row for row in jobs.history("results")] == [True] * 3


def test_a_population_chooses_one_length_on_any_ranks(cli, workspace):
    flags = [*OWN_LENGTH, "--population_mode", "pbt", "--population", 2, "--lr", 1e-7]
    cli(*flags, "--save_path", "alone")
    assert re.search(r"the run ends after epoch 11", jobs.run(workspace, flags, ranks=2))
    jobs.assert_same_run("results", "alone")
    assert "valid_loss" in jobs.summary("results")["final"]
