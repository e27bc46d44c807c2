"""However a job ends, summary.json and the report say so, with every warning that is still true."""

import shutil
from pathlib import Path

from mpi_train.console import logger
from mpi_train.errors import RunError, StoppedEarly
from mpi_train.training.epochs import Epochs
from tests import jobs, sabotage

HOLE = "does not keep these atoms apart"
COMMITTEE = [*jobs.TINY, "--epochs", 1, "--population", 2, "--population_mode", "committee"]


def listed(words, folder="results"):
    """How many warnings have the words. The report must have the same ones above its first plot."""
    count = sum(words in warning for warning in jobs.summary(folder)["warnings"])
    page = Path(folder, "report.html").read_text("utf-8")
    assert page.split("<noscript>")[0].count(words) == count
    return count


def test_warnings_of_every_phase_are_listed_once_for_as_long_as_they_are_true(
    cli, workspace, monkeypatch
):
    flags = [*jobs.TINY, "--train_data_path", "train.xyz", "--scheduler", "linear"]
    close_epoch = Epochs._close_epoch
    with monkeypatch.context() as patch:
        patch.setattr(Epochs, "_close_epoch", lambda own: (logger.warning("Odd"), close_epoch(own)))
        for _ in range(2):
            cli(*flags, "--epochs", 2, "--early_stop_patience", 5)
            for words in ("No validation data", "an early stop loses", "Odd", HOLE):
                assert listed(words) == 1
    assert "finished with 4 warnings" in Path("results/report.html").read_text("utf-8")

    monkeypatch.setattr("mpi_train.training.report_refresh.hole_warning", lambda holes: None)
    cli(*flags, "--epochs", 3)
    assert listed("No validation data") == listed("Odd") == 1
    assert listed("an early stop loses") == listed(HOLE) == 0


def test_a_committees_calibration_is_part_of_the_job(cli, workspace, monkeypatch):
    def fail(*_):
        raise RunError("No room.")

    with monkeypatch.context() as patch:
        patch.setattr("mpi_train.training.population.spread.write_whole", fail)
        cli(*COMMITTEE, status=1)
    assert (jobs.summary("results")["status"], jobs.summary("results")["message"]) == (
        "failed",
        "No room.",
    )
    monkeypatch.setattr("mpi_train.training.population.spread.LEAST_SPREAD", 1e9)
    cli(*COMMITTEE)
    assert listed("their spread says nothing") == 1 and "message" not in jobs.summary("results")


def test_a_refusal_to_continue_sets_the_status_of_an_unfinished_run(cli, reference, workspace):
    shutil.copytree(reference / "results", "results")
    cli(*jobs.EXACT, "--epochs", 5, "--max_time", "0.001s", status=75)
    assert listed(HOLE) == 1  # of the model that is still the best
    cli(*jobs.EXACT, "--seed", 1, status=2)
    summary = jobs.summary("results")
    assert summary["status"] == "failed" and "--seed was" in summary["message"]
    assert summary["epochs"] == 3 and "--seed was" in Path("results/report.html").read_text("utf-8")
    cli(*jobs.EXACT, "--train_data_path", "gone.xyz", status=2)
    assert "gone.xyz" in jobs.summary("results")["message"] and listed(HOLE) == 1


def test_a_stop_in_the_last_checks_keeps_what_they_found_before(
    cli, reference, workspace, monkeypatch
):
    def stop(*_):
        raise StoppedEarly("Stopped by SIGTERM.")

    shutil.copytree(reference / "results", "results")
    monkeypatch.setattr("mpi_train.training.report_refresh.check_holes", stop)
    cli(status=75)
    assert jobs.summary("results")["status"] == "stopped" and listed(HOLE) == 1


def test_another_ranks_warning_and_its_unexpected_error_reach_the_summary(workspace):
    target = "mpi_train.optim.optimizer:Optimizer.take_step"
    plan = sabotage.options(rank=1, fail_in=target, warning="Too warm.")
    flags = [*jobs.TINY, "--epochs", 2, "--stall_timeout", "20s"]
    assert "MemoryError" in jobs.run(workspace, flags, ranks=2, status=1, **plan)
    summary = jobs.summary("results")
    assert summary["status"] == "failed"
    assert summary["message"].startswith("On rank 1") and "MemoryError" in summary["message"]
    assert listed("Too warm.") == 1
