"""What relaunch.sh decides, with a stand-in for the job. test_faults.py has real ones."""

import signal
import subprocess
import sys

import pytest

from tests import jobs
from tests.cluster.training import LAUNCH
from tests.conftest import require

JOB = """#!/bin/bash
summary() {{ echo "{{\\"status\\": \\"$1\\", \\"message\\": \\"$2\\"}}" >'my run/summary.json'; }}
echo "$MPI_TRAIN_RESTARTS $MPI_TRAIN_HOSTS_LEFT" >>starts
case $(wc -l <starts) in
1) {first} ;;
*) {later} ;;
esac
"""
CLAIM = """echo "process $$ on $(uname -n)" >'my run/.lock'"""
LIVE = "exec -a mpi_train sleep"


def relaunch_command(folder, first, later="summary finished", hosts="localhost:2"):
    require(sys.platform == "linux", "relaunch.sh needs Linux")
    (folder / "my run").mkdir()
    (folder / "my run/summary.json").write_text('{"status": "finished", "message": ""}\n')  # stale
    (folder / "job.sh").write_text(JOB.format(first=first, later=later))
    (folder / "job.sh").chmod(0o755)
    relaunch = [LAUNCH / "relaunch.sh", "--restarts", "2", "--patience", "1"]
    return [*relaunch, "./job.sh", "--hosts", hosts, "--save-path=my run"]


def starts(folder):
    return (folder / "starts").read_text().splitlines()


@pytest.mark.parametrize(
    ("first", "status", "restart_counts"),
    [
        pytest.param("summary finished; exit 137", 0, "0", id="finished, whatever mpirun says"),
        pytest.param("summary running; exit 0", 0, "01", id="lost, though mpirun says 0"),
        pytest.param("summary failed '(--stall_timeout)'; exit 1", 0, "01", id="stalled"),
        pytest.param("summary running; trap '' TERM; sleep 999", 0, "01", id="mpirun hangs"),
        pytest.param(f"{CLAIM}; summary finished; {LIVE} 999", 0, "0", id="rank 0 never exits"),
        pytest.param("exit 137", 0, "00", id="killed before --overwrite was carried out"),
        pytest.param("exit 0", 1, "0", id="only a stale summary"),
        pytest.param("exit 2", 2, "0", id="bad input"),
        pytest.param("summary failed 'Training has diverged'; exit 1", 1, "0", id="diverged"),
        pytest.param("summary stopped; exit 0", 75, "0", id="stopped"),
    ],
)
def test_only_a_loss_is_repeated(tmp_path, first, status, restart_counts):
    command = relaunch_command(tmp_path, first)
    # The pipe also shows that nothing of a hung mpirun is left: that would keep it open.
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    assert starts(tmp_path) == [f"{count} localhost:2" for count in restart_counts]


def test_restarts_are_bounded(tmp_path):
    command = relaunch_command(tmp_path, "summary running", later="summary running")
    assert subprocess.run(command, cwd=tmp_path, timeout=120).returncode == 1
    assert len(starts(tmp_path)) == 3


def test_live_rank_0_is_left_alone(tmp_path):
    command = relaunch_command(tmp_path, f"{CLAIM}; summary running; {LIVE} 6")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0
    assert "Ending mpirun" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1], ids=["TERM", "USR1"])
def test_signal_asks_the_ranks_to_save_and_ends_the_restarts(tmp_path, number):
    first = "trap 'touch warned; summary running; exit' USR1; touch ready; sleep 120 & wait"
    command = relaunch_command(tmp_path, first)
    with subprocess.Popen(command, cwd=tmp_path) as process:
        jobs.wait_for((tmp_path / "ready").exists, process)
        process.send_signal(number)
        assert process.wait(timeout=120) == 75
    assert (tmp_path / "warned").exists()
    assert len(starts(tmp_path)) == 1


@pytest.mark.parametrize("rig", [3], indirect=True)
def test_silent_host_is_left_out_until_it_answers(rig, tmp_path):
    wait = "touch ready; until [ -e restored ]; do sleep 0.1; done; summary running"
    command = relaunch_command(tmp_path, wait, hosts="n1:2,n2:4,n3")
    rig.cut("n2")
    process = rig.start("n1", [command[0], "--patience", "999", *command[5:]], cwd=tmp_path)
    jobs.wait_for((tmp_path / "ready").exists, process)
    rig.restore("n2")
    (tmp_path / "restored").touch()
    jobs.finish(process)
    assert starts(tmp_path) == ["0 n1:2,n3", "1 n1:2,n2:4,n3"]
