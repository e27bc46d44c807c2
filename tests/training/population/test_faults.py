"""A population stops, continues and fails as a single run does."""

import itertools
import shutil

import pytest

from mpi_train.errors import StoppedEarly
from mpi_train.run_folder.time_budget import TimeBudget
from mpi_train.stop_signals import StopRequest
from mpi_train.training.report_refresh import ReportRefresh
from tests import jobs, sabotage
from tests.devices.stand_in import stand_in_device
from tests.training.population import runs
from tests.training.test_processes import ULFM, require_ulfm


@pytest.mark.parametrize(("name", "steps"), [("pbt", 10), ("committee", 10), ("snes", 3)])
def test_an_interrupted_run_ends_as_an_unbroken_one(cli, unbroken, workspace, name, steps):
    """The stops fall in the midst of an epoch, which some members have finished."""
    for _ in range(2):
        reasons = itertools.chain([None] * steps, itertools.repeat("the test"))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(StopRequest, "reason", property(lambda _, own=reasons: next(own)))
            cli(*runs.COMMANDS[name], status=75)
    assert "Continuing after" in cli(*runs.COMMANDS[name], "--checkpoint_every", 0)
    runs.assert_same_population("results", unbroken / name)
    assert "has already finished" in cli(*runs.COMMANDS[name])
    runs.assert_same_population("results", unbroken / name)


def test_a_stop_while_the_report_is_made_loses_no_epoch(cli, workspace):
    def stopping(report, *_):
        if len(jobs.history("results")) == 2:
            raise StoppedEarly("Stopped by the test.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ReportRefresh, "after_epoch", stopping)
        patch.setattr(TimeBudget, "is_affordable", False)
        cli(*runs.COMMITTEE, status=75)
    assert "Continuing after 2 epochs" in cli(*runs.COMMITTEE)


def test_a_signal_ends_a_generation_of_snes_between_its_passes(cli, unbroken, workspace):
    micro_batches = itertools.count()

    def signalled_at_the_fifth(_):
        if next(micro_batches) == 4:
            raise StoppedEarly("Stopped by the test.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StopRequest, "raise_if_signalled", signalled_at_the_fifth)
        cli(*runs.SNES, status=75)
    assert jobs.summary("results")["steps"] == 0
    cli(*runs.SNES)
    runs.assert_same_population("results", unbroken / "snes")


def test_a_run_that_overwrote_its_starting_member_continues(cli, unbroken, workspace):
    shutil.copytree(unbroken / "committee", "results")
    arguments = ["--load_model_path", "results/members/0", "--population_mode", "committee"]
    cli(*arguments, "--population", 2, "--epochs", 1, "--overwrite")
    assert "Continuing after 1 epochs" in cli(*arguments, "--population", 2, "--epochs", 2)


@pytest.mark.parametrize("kind", ["--population_mode pbt", "--optimizer snes"])
def test_a_run_on_an_accelerator_continues_and_learns_as_on_the_cpu(cli, workspace, kind):
    arguments = [*jobs.TINY, "--epochs", 2, "--no-use_amp", "--population", 2, *kind.split()]
    cli(*arguments, "--save_path", "cpu")
    with stand_in_device():
        cli(*arguments, "--max_time", "0.001s", status=75)
        cli(*arguments)
    jobs.assert_same_run("results", "cpu", tolerance=2e-3)


def test_a_signal_to_one_member_stops_the_others_within_their_epoch(cli, workspace):
    """Without the summons, member 0 would sleep through the rest of its epoch."""
    arguments = [*runs.COMMITTEE, "--population", 2, "--batch_size", 1, "--epochs", 1]
    plan = sabotage.options(rank=1, step=0, action="SIGUSR1", seconds_a_step={"0": 1.0})
    assert "Stopped by SIGUSR1" in jobs.run(workspace, arguments, ranks=2, status=75, **plan)
    assert jobs.summary("results")["status"] == "stopped"
    assert 0 < jobs.summary("results")["steps"] < 14
    cli(*arguments)
    cli(*arguments, "--save_path", "unbroken")
    runs.assert_same_population("results", workspace / "unbroken")


def test_an_error_in_one_team_ends_all_with_one_message(workspace):
    plan = sabotage.options(rank=1, step=5, action="raise")
    output = jobs.run(workspace, [*runs.PBT, "--population", 2], ranks=2, status=1, **plan)
    assert output.count("ZeroDivisionError: sabotage") == 1 and "Member 1: On rank 1 " in output
    assert jobs.summary("results")["status"] == "failed"


def test_survivors_take_over_the_members_of_rank_0(unbroken, workspace):
    require_ulfm()
    plan = sabotage.options(rank=0, step=5, action="SIGKILL")
    output = jobs.run(workspace, runs.PBT, ranks=3, launcher_flags=ULFM, **plan)
    assert "Lost rank 0 " in output and jobs.summary("results")["ranks"] == 2
    runs.assert_same_population("results", unbroken / "pbt")
