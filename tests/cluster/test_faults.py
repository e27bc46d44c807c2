"""Hosts and links that fail in the middle of a real run."""

import shutil

import pytest

from tests import jobs
from tests.cluster.training import ARGUMENTS, LAUNCH, reach_mid_run, start_slowly
from tests.conftest import require

IMPATIENT = ["--stall_timeout", "8s", "--checkpoint_every", "0"]


def start_on_two_hosts(rig, host, folder, *flags, options=(), restarts=1):
    start_slowly(rig)
    relaunch = [LAUNCH / "relaunch.sh", "--restarts", restarts, "--patience", 4]
    job = [LAUNCH / "tcp.sh", "--hosts", "n1,n2", *options, *ARGUMENTS, *IMPATIENT, *flags]
    process = rig.start(host, [*relaunch, *job], cwd=folder)
    reach_mid_run(folder, process)
    return process


def test_run_goes_on_without_a_lost_host(rig, folder, one_rank_run):
    process = start_on_two_hosts(rig, "n1", folder, "--overwrite")
    rig.kill("n2")
    output = jobs.finish(process)

    assert "n2 does not answer" in output
    assert "Continuing after" in output
    assert jobs.summary(folder / "results")["hosts"] == ["n1"]
    jobs.assert_same_run(folder / "results", one_rank_run)


@pytest.mark.parametrize("rig", [3], indirect=True)
def test_mirrored_run_outlives_rank_0s_host_and_disk(rig, folder, one_rank_run):
    """Launched from a third host, which has no rank and sees no run folder."""
    on_n2 = rig.path("n2", folder)
    for name in ("train.xyz", "test.xyz"):
        shutil.copy(folder / name, on_n2)
    process = start_on_two_hosts(rig, "n3", folder, "--mirror_path", "mirror")
    rig.kill("n1")
    output = jobs.finish(process)

    assert "The newest checkpoint is in mirror on n2" in output
    assert "Continuing after" in output
    jobs.assert_same_run(on_n2 / "results", one_rank_run)


def test_cut_link_ends_the_job_and_says_what_was_waited_for(rig, folder):
    process = start_on_two_hosts(rig, "n1", folder, restarts=0)
    rig.cut("n2")
    output = jobs.finish(process, status=1)

    summary = jobs.summary(folder / "results")
    assert summary["status"] == "failed"
    for text in (output, summary["message"]):
        assert "No word from rank 1 (n2) for 8 s (--stall_timeout), while waiting in " in text
    assert "of epoch" in summary["message"] or "after epoch" in summary["message"]


def test_the_launch_script_alone_ends_with_1_after_a_cut_link(rig, folder):
    start_slowly(rig)
    job = [LAUNCH / "tcp.sh", "--hosts", "n1,n2", *ARGUMENTS, "--stall_timeout", "4s"]
    process = rig.start("n1", job, cwd=folder, environment={"MPI_TRAIN_ENDING_SECONDS": "1"})
    reach_mid_run(folder, process)
    rig.cut("n2")
    output = jobs.finish(process, status=1)
    assert "No word from rank 1 (n2)" in output and "mpi_train status" not in output


def test_survivor_takes_over_from_rank_0_under_ulfm(rig, folder, one_rank_run):
    """n1 is left with a summary that says `running`, which must not cause a restart."""
    require("(Open MPI) 4." not in rig.run("n1", "mpirun --version"), "Open MPI 4 has no ULFM")
    process = start_on_two_hosts(rig, "n1", folder, options=["--ulfm"])
    rank_0 = (folder / "results/.lock").read_text().split()[1]
    rig.run("n1", ["kill", "-KILL", rank_0])
    rig.throttle(None)
    output = jobs.finish(process)

    assert "Lost rank 0 (n1)" in output
    assert "Restart" not in output
    jobs.assert_same_run(rig.path("n2", folder) / "results", one_rank_run)


def test_mpirun_ends_under_ulfm_although_a_host_has_no_rank_left(rig, folder):
    require("(Open MPI) 4." not in rig.run("n1", "mpirun --version"), "Open MPI 4 has no ULFM")
    start_slowly(rig)
    job = [LAUNCH / "tcp.sh", "--hosts", "n1,n2", "--ulfm", *ARGUMENTS]
    process = rig.start("n1", job, cwd=folder)
    reach_mid_run(folder, process)
    rig.run("n1", ["kill", "-KILL", (folder / "results/.lock").read_text().split()[1]])
    rig.throttle(None)
    assert "Finished." in jobs.finish(process)
