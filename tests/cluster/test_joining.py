"""Hosts that join and leave a job under relaunch.sh. All but the last test have stand-ins."""

import json
import os
import re
import subprocess
import sys
import time

import pytest

from tests import jobs
from tests.cluster.training import ARGUMENTS, LAUNCH, reach_mid_run, start_slowly
from tests.conftest import require

# Each host's disk is a folder of its name. A host without one is silent.
SSH = """#!/bin/bash
[[ ! -e $1.hangs ]] || exec sleep 99
[[ -d $1 ]] || exit 255
echo Welcome
exec bash -c "${2/"$PWD"/$PWD/$1}"
"""
JOB = r"""#!/bin/bash
[[ $STARTED ]] || STARTED=yes exec -a mpi_train bash "$0" "$@"
hosts=$MPI_TRAIN_HOSTS_LEFT run=${MPI_TRAIN_HOSTS_LEFT%%[:,]*}/run
echo "$hosts $MPI_TRAIN_RESTARTS $*" >>starts
[[ ! -e broken || ! $hosts =~ $(<broken) ]] || exit 2
steps=$(wc -l <starts)
summary() {
    echo "{\"status\": \"$1\", \"train_seconds\": $steps," \
        "\"planned_epochs\": 9, \"message\": \"$2\"}" >new
    mv new "$run/summary.json"
}
save() {
    echo "$steps $1" >"$run/checkpoint.pt"
    for slot in */mirror/run-1; do [[ ! -d $slot ]] || cp "$run/checkpoint.pt" "$slot"; done
}
trap 'save late; summary stopped "Stopped by $(<reason)."; exit 75' USR1
mkdir -p "$run"
echo "process $$ on $(uname -n)" >"$run/.lock"
cp config.toml history.jsonl "$run"
[[ -e unsaved ]] || save early
summary running
echo "$hosts" >>trained
until [[ -e finish ]]; do
    if rm lose 2>/dev/null; then exit 137; fi
    sleep 0.1
done
summary finished
"""


class Cluster:
    def __init__(self, folder):
        self.folder, self.process = folder, None
        for name, text in (("ssh", SSH), ("job.sh", JOB)):
            self.write(name, text)
            (folder / name).chmod(0o755)
        self.write("config.toml", "")
        self.write("reason", "SIGUSR1")
        self.set_epoch_seconds(1000)
        for host in ("n1", "n2", "n3", "n4"):
            (folder / host).mkdir()

    def write(self, name, text=""):
        (self.folder / name).write_text(text)

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def set_epoch_seconds(self, seconds):
        self.write("history.jsonl", json.dumps({"epoch": 8, "train_seconds": seconds}) + "\n")

    def list(self, *lines):
        self.write("hosts", "".join(f"{line}\n" for line in lines))

    def start(self, *lines, hosts=("--hostfile", "hosts"), restarts=0):
        self.list(*lines)
        options = ["--poll", "0", "--restarts", str(restarts)]
        command = [LAUNCH / "relaunch.sh", *options, "./job.sh", *hosts, "--save_path", "run"]
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                ["timeout", "-k", "5", "120", *command],
                cwd=self.folder,
                env=os.environ | {"PRTE_MCA_plm_ssh_agent": "./ssh"},
                stderr=log,
            )
        self.wait_for(lambda: self.lines("trained"))

    def wait_for(self, condition):
        while not condition():
            assert self.process.poll() is None or condition(), self.lines("log")
            time.sleep(0.02)

    def wait_for_hosts(self, hosts):
        self.wait_for(lambda: self.lines("trained")[-1] == hosts)

    def wait_for_words(self, words):
        self.wait_for(lambda: any(words in line for line in self.lines("log")))

    def finish(self, status=0):
        """The hosts of each start."""
        if not status:
            self.write("finish")
        assert self.process.wait() == status, self.lines("log")
        return [line.split()[0] for line in self.lines("starts")]


@pytest.fixture
def cluster(tmp_path):
    require(sys.platform == "linux", "relaunch.sh needs Linux")
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.write("finish")
    if cluster.process:
        cluster.process.wait()


def test_changes_cost_no_restart_and_share_the_time_limit(cluster):
    cluster.write("config.toml", "max_time = 5000.0\n")
    cluster.write("n4.hangs")
    cluster.start("n1")
    cluster.list("n1", "n4", "n2")
    cluster.wait_for_hosts("n1:1,n2:1")
    cluster.list("n1 slots=2", "n4", "n2")
    cluster.wait_for_hosts("n1:2,n2:1")
    assert len(cluster.finish()) == 3
    first, *later = (line.split() for line in cluster.lines("starts"))
    assert first[1] == "0" and "--max_time" not in first
    for words in later:
        assert words[1] != "0"  # or --overwrite would be repeated
        assert words[-2] == "--max_time" and 0 < int(words[-1]) <= 5000


def test_bad_file_changes_nothing(cluster):
    cluster.start("n1", "n2")
    cluster.list()
    cluster.wait_for_words("no hosts in hosts")
    cluster.list("n1", "$(touch ran)")
    cluster.wait_for_words("line 2 of hosts")
    (cluster.folder / "hosts").unlink()
    cluster.wait_for_words("cannot read hosts")
    cluster.list("n2", "n1")
    cluster.wait_for_words("Rank 0 stays on n1")
    assert cluster.finish() == ["n1:1,n2:1"]
    assert not list(cluster.folder.rglob("ran"))


def test_no_change_comes_before_the_first_checkpoint(cluster):
    cluster.write("unsaved")
    cluster.start("n1", "n2")
    cluster.list("n1", "n5")
    cluster.wait_for_words("n5 does not answer")
    time.sleep(1)
    assert len(cluster.lines("starts")) == 1
    cluster.write("n1/run/checkpoint.pt")
    cluster.wait_for_hosts("n1:1")


def test_near_the_end_a_host_may_leave_but_not_join(cluster):
    cluster.set_epoch_seconds(0.01)
    cluster.start("n1", "n2")
    cluster.list("n1", "n2", "n3")
    cluster.wait_for_words("nearly finished")
    cluster.list("n1")
    cluster.wait_for_hosts("n1:1")
    assert cluster.finish() == ["n1:1,n2:1", "n1:1"]


def test_another_stop_at_the_same_moment_ends_the_job(cluster):
    cluster.write("reason", "SIGTERM")
    cluster.start("n1", "n2")
    cluster.list("n1")
    assert cluster.finish(status=75) == ["n1:1,n2:1"]


def test_host_that_cannot_run_the_job_is_left_out_and_others_join(cluster):
    cluster.write("broken", "n2")
    cluster.start("n1")
    cluster.list("n1", "n2", "n3")
    cluster.wait_for_words("n2:1 is left out")
    cluster.wait_for_hosts("n1:1,n3:1")
    assert sum("n2" in hosts for hosts in cluster.finish()) <= 2


def test_flapping_host_gets_two_chances_and_no_restart(cluster):
    cluster.start(hosts=("--hosts", "n1,n5"))
    for _ in range(2):
        (cluster.folder / "n5").mkdir()
        cluster.wait_for_hosts("n1,n5")
        (cluster.folder / "n5").rmdir()
        cluster.write("lose")
        cluster.wait_for_hosts("n1")
    cluster.wait_for_words("n5 is left out")
    assert cluster.finish() == ["n1", "n1,n5", "n1", "n1,n5", "n1"]


def test_rank_0_stays_with_the_only_copy(cluster):
    cluster.start("n1", "n2", "n3")
    cluster.list("n2")
    cluster.wait_for_hosts("n1:1,n2:1")
    cluster.process.terminate()
    cluster.finish(status=75)
    assert "Rank 0 stays on n1" in cluster.lines("log")[0]
    assert "The run is on n1" in cluster.lines("log")[-1]


@pytest.mark.parametrize("copy", ["shared", "mirrored", "mirror failed", "no data"])
def test_rank_0_moves_only_where_the_run_can_go_on(cluster, copy):
    if "mirror" in copy:
        cluster.write("config.toml", 'mirror_path = "mirror"\n')
    else:
        (cluster.folder / "n2/run").symlink_to("../n1/run")
    if copy == "mirrored":
        (cluster.folder / "n2/mirror/run-1").mkdir(parents=True)
    if copy == "no data":
        cluster.write("broken", "^n2")
    cluster.start("n1", "n2")
    cluster.list("n2")
    cluster.wait_for(lambda: len(cluster.lines("trained")) == 2)
    if copy in ("shared", "mirrored"):
        assert cluster.finish() == ["n1:1,n2:1", "n2:1"]
    else:
        cluster.wait_for_words("Rank 0 stays on n1, which")
        cluster.finish()
        assert cluster.lines("trained") == ["n1:1,n2:1"] * 2


def test_first_host_comes_back_without_rank_0(cluster):
    cluster.start("n1", "n2", restarts=1)
    (cluster.folder / "n1").rename(cluster.folder / "away")
    cluster.write("lose")
    cluster.wait_for_hosts("n2:1")
    (cluster.folder / "away").rename(cluster.folder / "n1")
    cluster.wait_for_hosts("n2:1,n1:1")


@pytest.mark.parametrize("rig", [3], indirect=True)
def test_a_host_joins_and_another_leaves_with_no_step_lost(rig, folder):
    def wait_for_an_epoch_on(*hosts):
        jobs.wait_for(lambda: jobs.summary(run)["hosts"] == list(hosts), process)
        epochs = len(jobs.history(run))
        jobs.wait_for(lambda: len(jobs.history(run)) > epochs, process)

    # The run is never near its end, however busy the machine is.
    run, flags = folder / "results", [*ARGUMENTS, "--no-slow_link", "--epochs", "5000"]
    start_slowly(rig)
    (folder / "hosts").write_text("n1\nn2\n")
    job = [LAUNCH / "tcp.sh", "--hostfile", "hosts", *flags, "--overwrite", "--max_time", "9h"]
    relaunch = [LAUNCH / "relaunch.sh", "--restarts", 0, "--poll", 0]
    process = rig.start("n1", [*relaunch, *job], cwd=folder)
    reach_mid_run(folder, process)
    (folder / "hosts").write_text("n1\nn2\nn3\n")
    wait_for_an_epoch_on("n1", "n2", "n3")
    (folder / "hosts").write_text("n1\nn3\n")
    wait_for_an_epoch_on("n1", "n3")
    rig.run("n1", ["kill", "-USR1", (run / ".lock").read_text().split()[1]])
    output = jobs.finish(process, status=75)

    saved = re.findall(r"A checkpoint was saved after (\d+ epochs and \d+ steps)", output)
    assert len(saved) == 3
    assert re.findall(r"Continuing after (.*)", output) == saved[:2]
    rows = jobs.history(run)
    unbroken = jobs.start(folder, [*flags, "--save_path", "unbroken"])
    jobs.wait_for(lambda: len(jobs.history(folder / "unbroken")) >= len(rows), unbroken)
    unbroken.terminate()
    jobs.finish(unbroken, status=None)
    for row, expected in zip(rows, jobs.history(folder / "unbroken"), strict=False):
        del row["train_seconds"], expected["train_seconds"]
        assert row == pytest.approx(expected, rel=1e-9)
