"""What the scripts of launch/ hand to each rank. A stand-in for Python reports it."""

import shlex
import shutil
import subprocess

import pytest

from tests import jobs
from tests.cluster.rig import SUBNET, host_environment
from tests.cluster.training import LAUNCH, SLURM
from tests.conftest import require

AWKWARD = ["a b.xyz", "*", "run-[0-9]?.xyz", "", "it's", '"$HOME"', "a;b", "-np", "--hosts", "é\\n"]
REPORT = """#!/bin/bash
printf '%s\\0' "$@" >"$REPORTS/words-$OMPI_COMM_WORLD_RANK"
HOST=$(uname -n) CORES=$(grep Cpus_allowed_list /proc/$$/status) \\
    env -0 >"$REPORTS/variables-$OMPI_COMM_WORLD_RANK"
"""


@pytest.fixture
def venv(tmp_path):
    python = tmp_path / "my venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(REPORT.replace("$REPORTS", str(tmp_path)))
    python.chmod(0o755)
    return python.parents[1]


def words_of(folder, rank):
    return (folder / f"words-{rank}").read_text().split("\0")[:-1]


def variables_of(folder, rank):
    pairs = (folder / f"variables-{rank}").read_text().split("\0")[:-1]
    return dict(pair.split("=", 1) for pair in pairs)


def run_here(script, *words, **variables):
    require(shutil.which("mpirun", path=host_environment()["PATH"]), "there is no mpirun")
    command, environment = [LAUNCH / script, *words], host_environment() | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_scripts_pass_shellcheck():
    shellcheck = shutil.which("shellcheck", path=jobs.job_environment()["PATH"])
    require(shellcheck, "shellcheck is not installed")
    scripts = [*LAUNCH.glob("*.sh"), *SLURM.iterdir(), *jobs.REPOSITORY.glob("tests/cluster/bin/*")]
    command = [shellcheck, "--external-sources", *scripts, ".ci/system_packages"]
    done = subprocess.run(command, cwd=jobs.REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_ranks_on_every_host_get_the_words_and_the_environment(rig, tmp_path, venv):
    (tmp_path / "hosts").write_text("# cards\nn2 slots=2  # two\n\nn1\r\n")
    (tmp_path / "set_env.sh").write_text('export VENDOR="loaded with $# words"\nset -- spoilt\n')
    habit = "export CUDA_VISIBLE_DEVICES=$OMPI_COMM_WORLD_LOCAL_RANK"
    (tmp_path / "my setup").write_text(f"{habit} ASCEND_RT_VISIBLE_DEVICES=${habit.split('$')[1]}")
    options = ["--hostfile", "hosts", "--venv", venv, "--setup=my setup", "--forward", "MINE"]
    shell = {"MINE": "x y", "UCX_TLS": "tcp", "MPI_TRAIN_VENDOR": str(tmp_path / "set_env.sh")}
    command = [LAUNCH / "tcp.sh", *options, "predict", *AWKWARD]
    rig.run("n1", command, cwd=tmp_path, environment=shell | {"UNLISTED": "1"})

    for rank, (host, card) in enumerate([("n2", "0"), ("n2", "1"), ("n1", "0")]):
        assert words_of(tmp_path, rank) == ["-m", "mpi_train", "predict", *AWKWARD]
        expected = shell | {
            "HOST": host,
            "VENDOR": "loaded with 0 words",
            "CUDA_VISIBLE_DEVICES": card,
            "ASCEND_RT_VISIBLE_DEVICES": card,
            "OMPI_MCA_btl_tcp_if_include": f"{SUBNET}.0/24",
        }
        variables = variables_of(tmp_path, rank)
        assert {name: variables.get(name) for name in expected} == expected
    assert "UNLISTED" not in variables_of(tmp_path, 0)


def test_printed_command_runs_nothing_and_can_be_pasted(rig, tmp_path, venv):
    options = ["--dry-run", "--hosts", "n1,n2", "--venv", venv, "--interface", "mlx5_0:1"]
    printed = rig.run("n1", [LAUNCH / "ucx_cuda.sh", *options, "--", *AWKWARD], cwd=tmp_path)
    assert not list(tmp_path.glob("words-*"))

    # Open MPI's own default, which the tests' environment replaces, binds two ranks to a core each.
    unbind = "unset OMPI_MCA_hwloc_base_binding_policy PRTE_MCA_hwloc_default_binding_policy"
    cores = rig.run("n2", "grep Cpus_allowed_list /proc/self/status").strip()
    rig.run("n1", f"{unbind}; {printed}", cwd=tmp_path)
    assert words_of(tmp_path, 1) == ["-m", "mpi_train", *AWKWARD]
    variables = variables_of(tmp_path, 1)
    assert variables["CORES"] == cores
    assert variables["UCX_NET_DEVICES"] == "mlx5_0:1"
    assert variables["OMPI_MCA_opal_cuda_support"] == "true"


def test_host_without_the_environment_is_named(rig, tmp_path, venv):
    rig.hide("n2", venv)
    output = rig.run("n1", [LAUNCH / "tcp.sh", "--hosts", "n1,n2", "--venv", venv], status=2)
    assert f"n2 has no Python environment in {venv}" in output


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        ("tcp.sh", ["--hosts"], "--hosts needs a value"),
        ("tcp.sh", ["--hostfile", "/dev/null"], "no hosts in /dev/null"),
        ("tcp.sh", ["--launcher", "torchrun"], "--launcher is mpirun or srun"),
        ("tcp.sh", ["--launcher", "srun", "--ulfm"], "need --launcher mpirun"),
        ("ucx.sh", ["--ulfm"], "--ulfm does not work over UCX"),
        ("relaunch.sh", ["--restarts", "many"], "--restarts needs a whole number"),
        ("relaunch.sh", ["tcp.sh", "--save_path", "run"], "needs --hosts"),
        ("relaunch.sh", ["tcp.sh", "--hosts", "localhost"], "give --save_path"),
    ],
)
def test_bad_options_are_refused(script, words, message):
    done = run_here(script, *words)
    assert done.returncode == 2
    assert message in done.stderr


@pytest.mark.parametrize(
    ("version", "status", "text"),
    [
        ("mpirun (Open MPI) 5.0.11", 0, "--with-ft ulfm"),
        ("mpirun (Open MPI) 4.1.4", 2, "--ulfm needs Open MPI 5"),
        ("HYDRA build details:", 2, "is not Open MPI's"),
    ],
)
def test_ulfm_needs_the_environments_mpirun_to_be_open_mpi_5(venv, version, status, text):
    (venv / "bin/mpirun").write_text(f"#!/bin/sh\necho '{version}'")
    (venv / "bin/mpirun").chmod(0o755)
    done = run_here("tcp.sh", "--ulfm", "--dry-run", VIRTUAL_ENV=str(venv))
    assert done.returncode == status
    assert text in done.stdout + done.stderr


def test_container_runs_the_command_through_the_wrapper():
    words = shlex.split(run_here("ascend_container.sh", "--dry-run", "image", "a b", "*").stdout)
    assert words[:2] == ["docker", "run"]
    assert words[-4:] == ["image", str(LAUNCH / "rank.sh"), "a b", "*"]
