"""Members that meet only after several short epochs."""

import itertools
import re

import pytest

from mpi_train.config.resolved import resolve
from mpi_train.config.train import TrainConfig
from mpi_train.run_folder.tracker import Tracker
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.stop_signals import StopRequest
from mpi_train.training.population.progress import next_meeting
from tests import jobs
from tests.startup.test_recipe import frames_of
from tests.training.population import in_turn, runs

FEWEST = "mpi_train.training.population.progress.FEWEST_INTERVALS"


def meetings_in(output):
    return [int(epoch) for epoch in re.findall(r"Epoch: (\d+) /", output)]


def stopped_after(steps, cli, *arguments):
    reasons = itertools.chain([None] * steps, itertools.repeat("the test"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StopRequest, "reason", property(lambda _: next(reasons)))
        return cli(*arguments, status=75)


@pytest.mark.parametrize(
    ("steps", "settings", "meetings"),
    [
        (500, {}, [1, 5, 6, 51, 53]),
        (100, {}, [5, 5, 10, 53, 53]),
        (100, {"population_mode": "pbt", "pbt_interval": 3}, [3, 5, 6, 51, 53]),
        (100, {"early_stop_patience": 9}, [1, 5, 6, 51, 53]),
        (100, {"save_checkpoint": True}, [1, 5, 6, 51, 53]),
    ],
)
def test_meetings_follow_the_steps_and_what_acts_at_them(steps, settings, meetings):
    config = TrainConfig(epochs=53, batch_size=1, **settings)
    resolved = resolve(config, choose_recipe(config, frames_of(steps, 200)), steps)
    assert [next_meeting(resolved, earliest, 53) for earliest in (1, 5, 6, 51, 53)] == meetings


@pytest.mark.parametrize("mode", ["pbt", "committee"])
def test_neither_ranks_nor_stops_change_the_result(cli, workspace, mode):
    arguments = [*runs.COMMANDS[mode], "--population", 2, "--epochs", 21, "--batch_size", 7]
    output = in_turn.run(workspace, [(n, [*arguments, "--save_path", n]) for n in (1, 3)])
    assert meetings_in(output) == 2 * [*range(2, 21, 2), 21]
    runs.assert_same_population("3", workspace / "1")
    for steps in (3, 4, 12):
        stopped_after(steps, cli, *arguments)
    cli(*arguments)
    runs.assert_same_population("results", workspace / "1")


def test_a_committee_and_its_tracker_get_every_epoch(cli, unbroken, workspace, monkeypatch):
    tracked = []
    monkeypatch.setattr(Tracker, "log_epoch", lambda _, row: tracked.append(row["epoch"]))
    monkeypatch.setattr(FEWEST, 1)
    assert meetings_in(cli(*runs.COMMITTEE)) == [3] and tracked == [1, 2, 3]
    for own in (".", *(f"members/{member}" for member in range(4))):
        jobs.assert_same_run(workspace / "results" / own, unbroken / "committee" / own)


def test_members_catch_up_with_one_that_is_beyond_lowered_epochs(cli, workspace, monkeypatch):
    monkeypatch.setattr(FEWEST, 1)
    arguments = [*runs.COMMITTEE, "--population", 2, "--scheduler", "step"]
    stopped_after(9, cli, *arguments, "--epochs", 6)  # of four an epoch
    assert meetings_in(cli(*arguments, "--epochs", 1)) == [3]
    assert [len(jobs.history(f"results/members/{member}")) for member in (0, 1)] == [3, 3]


def test_a_member_that_diverges_is_replaced_at_the_next_meeting(cli, workspace, monkeypatch):
    runs.make_diverge(monkeypatch, member=1, after_epochs=1)
    monkeypatch.setattr(FEWEST, 2)
    assert "Member 1 has diverged" in cli(*runs.PBT, "--population", 2, "--epochs", 6)
    diverged = runs.lines("results/lineage.jsonl")[1]
    assert (diverged["epoch"], diverged["score"], diverged["parent"]) == (3, None, 0)
    assert [row["epoch"] for row in jobs.history("results/members/1")] == [1, 2, 3, 4, 5, 6]
