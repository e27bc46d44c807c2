"""Signals, deaths and silences, with real processes."""

import os
import signal
import subprocess

import pytest

from tests import jobs, sabotage
from tests.conftest import require

THREE_EPOCHS = [*jobs.EXACT, "--epochs", 3]
ULFM = ["--with-ft", "ulfm", "--mca", "coll", "^han"]


def descendants(process):
    """Of `timeout`: the launcher, or the one rank."""
    with open(f"/proc/{process.pid}/task/{process.pid}/children") as listing:  # noqa: PTH123
        return [int(pid) for pid in listing.read().split()]


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGTERM", "SIGINT"])
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(cli, reference, workspace, name):
    plan = sabotage.options(rank=1, step=5, action=name)
    output = jobs.run(workspace, THREE_EPOCHS, ranks=2, status=75, **plan)
    assert f"Stopped by {name}. A checkpoint was saved after 1 epochs and 2 steps" in output
    assert jobs.summary("results")["status"] == "stopped"
    cli(*THREE_EPOCHS)  # on another number of ranks
    jobs.assert_same_run("results", reference / "results")


def test_a_signal_during_the_imports_counts(workspace):
    plan = sabotage.options(rank=1, early_signal="SIGUSR1")
    jobs.run(workspace, THREE_EPOCHS, ranks=2, status=75, **plan)
    assert jobs.summary("results")["steps"] == 1


def test_mpirun_passes_usr1_on_and_a_second_job_is_kept_out(cli, workspace):
    job = jobs.start(workspace, [*jobs.EXACT, "--epochs", 100_000], ranks=2)
    try:
        jobs.wait_for(lambda: jobs.history("results"), job)
        assert "Another job (process" in cli(*jobs.EXACT, "--overwrite", status=2)
    finally:
        os.kill(descendants(job)[0], signal.SIGUSR1)
        jobs.finish(job, status=75)


def test_a_killed_job_leaves_no_lock_and_continues_bit_for_bit(cli, reference, workspace):
    arguments = [*THREE_EPOCHS, "--checkpoint_every", 0]
    jobs.run(
        workspace, arguments, status=None, **sabotage.options(rank=0, step=6, action="SIGKILL")
    )
    assert "Continuing after 1 epochs and 2 steps" in cli(*arguments)
    jobs.assert_same_run("results", reference / "results", tolerance=0)


def require_ulfm():
    version = subprocess.run(
        ["mpirun", "--version"], env=jobs.job_environment(), capture_output=True, text=True
    )
    require("(Open MPI) 5" in version.stdout, "only Open MPI 5 has ULFM")


@pytest.mark.parametrize("victim", [0, 2])
def test_survivors_regroup_under_ulfm(reference, workspace, victim):
    require_ulfm()
    plan = sabotage.options(rank=victim, step=5, action="SIGKILL")
    output = jobs.run(workspace, THREE_EPOCHS, ranks=3, launcher_flags=ULFM, **plan)
    assert f"Lost rank {victim} " in output
    assert (jobs.summary("results")["status"], jobs.summary("results")["ranks"]) == ("finished", 2)
    jobs.assert_same_run("results", reference / "results")


def test_the_default_optimizer_goes_on_under_ulfm_as_on_one_rank(cli, workspace):
    require_ulfm()
    arguments = [*THREE_EPOCHS, "--optimizer", "soap"]
    cli(*arguments, "--save_path", "one")
    plan = sabotage.options(rank=0, step=5, action="SIGKILL")
    assert "Lost rank 0 " in jobs.run(workspace, arguments, ranks=3, launcher_flags=ULFM, **plan)
    jobs.assert_same_run("results", "one", tolerance=1e-6)


@pytest.mark.parametrize(
    ("action", "finding"), [("SIGSTOP", "No word from rank 1"), ("hang", "device of rank 1")]
)
def test_a_silent_rank_ends_the_job(workspace, action, finding):
    plan = sabotage.options(rank=1, step=5, action=action)
    output = jobs.run(
        workspace, [*THREE_EPOCHS, "--stall_timeout", "4s"], ranks=2, status=1, **plan
    )
    assert finding in output and "waiting in step 2 of epoch 2" in output
    assert jobs.summary("results")["status"] == "failed"
    assert finding in jobs.summary("results")["message"]


@pytest.mark.parametrize(
    ("arguments", "ranks", "target"),
    [
        (THREE_EPOCHS, 2, "mpi_train.parallel.replicas:Replicas.checksum"),
        (THREE_EPOCHS, None, "mpi_train.step.state:TrainingState.snapshot"),
        (["check", *jobs.TINY], None, "mpi_train.devices.device:Device.describe"),
    ],
    ids=["checksum", "snapshot", "check"],
)
def test_a_wait_outside_the_model_ends_the_job_too(workspace, arguments, ranks, target):
    victim = 1 if ranks else 0
    plan = sabotage.options(rank=victim, hang_in=target)
    output = jobs.run(
        workspace, [*arguments, "--stall_timeout", "3s"], ranks=ranks, status=1, **plan
    )
    assert f"the device of rank {victim}" in output and output.count("No answer from") == 1


def test_a_rank_that_is_only_slow_does_not(workspace):
    plan = sabotage.options(rank=1, step=5, action="busy")
    jobs.run(workspace, [*THREE_EPOCHS, "--stall_timeout", "3s"], ranks=2, **plan)
    assert len(jobs.history("results")) == 3


def test_a_nan_on_one_rank_skips_the_step_on_all(workspace):
    plan = sabotage.options(rank=1, step=5, action="nan", record_weights=True, ranks_per_host=1)
    output = jobs.run(workspace, THREE_EPOCHS, ranks=2, **plan)
    assert output.count("Epoch 2, step 2 is skipped") == 1 and "train.xyz, line" in output
    assert jobs.summary("results")["skipped_steps"] == 1
    assert (workspace / "weights.0").read_bytes() == (workspace / "weights.1").read_bytes()


def test_early_stopping_ends_both_ranks(workspace):
    arguments = [*jobs.EXACT, "--early_stop_patience", 1, "--lr", 0.05, "--scheduler", "step"]
    assert "Early stopping" in jobs.run(workspace, arguments, ranks=2)
    summary = jobs.summary("results")
    assert (summary["status"], summary["epochs"]) == ("finished", summary["best"]["epoch"] + 1)
