"""What the scripts of launch/ hand to each rank. A stand-in for Python reports it."""

import re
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
    assert variables["MPI_TRAIN_DEVICE_BUFFERS"] == "1"


def test_host_without_the_environment_is_named(rig, tmp_path, venv):
    rig.hide("n2", venv)
    output = rig.run("n1", [LAUNCH / "tcp.sh", "--hosts", "n1,n2", "--venv", venv], status=2)
    assert f"n2 has no Python environment in {venv}" in output


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        ("tcp.sh", ["--hosts"], "--hosts needs a value"),
        ("tcp.sh", ["--hostfile", "/dev/null"], "no hosts in /dev/null"),
        ("tcp.sh", ["--hostfile", "/no/such"], "cannot read /no/such"),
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_host_file_is_read_as_people_write_it(tmp_path, encoding):
    text = "localhost slots = 2 # 两张卡\r\n\r\n127.0.0.2:3\r\n127.0.0.3 slots=0\r\n localhost"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    printed = run_here("tcp.sh", "--dry-run", "--hostfile", tmp_path / "hosts").stdout
    words = shlex.split(printed)
    as_version_4 = ",".join(["localhost"] * 3 + ["127.0.0.2"] * 3)
    assert words[words.index("--host") + 1] in ("localhost:3,127.0.0.2:3", as_version_4)


@pytest.mark.parametrize("line", ["n2 slots=", "n2 slots=two", "n2,n3", "n[2-3]", "-n2", "$(n2)"])
def test_bad_line_of_a_host_file_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"localhost\n{line}\n")
    done = run_here("tcp.sh", "--dry-run", "--hostfile", tmp_path / "hosts")
    assert done.returncode == 2
    assert f"line 2 of {tmp_path}/hosts is not like" in done.stderr


def test_restart_does_not_depend_on_the_host_file():
    done = run_here("tcp.sh", "--dry-run", "--hostfile=/no/such", MPI_TRAIN_HOSTS_LEFT="localhost")
    assert "--host localhost " in done.stdout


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


def test_container_has_the_masks_cards_and_privileges_on_request_only():
    shell = {"ASCEND_RT_VISIBLE_DEVICES": "2,5", "ASCEND_LAUNCH_BLOCKING": "1", "HOME": "/home/me"}
    plain, privileged = (
        run_here("ascend_container.sh", "--dry-run", *option, "image", "true", **shell).stdout
        for option in ([], ["--privileged"])
    )
    assert "--privileged" not in plain and "ASCEND_RT_VISIBLE_DEVICES" not in plain
    assert "--device /dev/davinci2 --device /dev/davinci5" in plain
    assert "--env ASCEND_LAUNCH_BLOCKING" in plain
    assert "--volume /home/me/.local/mattersim:/root/.local/mattersim" in plain
    assert "--privileged --env ASCEND_RT_VISIBLE_DEVICES" in privileged


def test_masks_are_forwarded_except_under_slurm():
    masks = ["ASCEND_RT_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "HABANA_VISIBLE_MODULES"]
    shell = dict.fromkeys([*masks, "ASCEND_LAUNCH_BLOCKING"], "1")
    printed = run_here("tcp.sh", "--dry-run", **shell).stdout
    assert all(f"-x {name} " in printed for name in shell)
    printed = run_here("tcp.sh", "--dry-run", SLURM_JOB_ID="7", **shell).stdout
    assert [name for name in shell if name in printed] == ["ASCEND_LAUNCH_BLOCKING"]


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/bash\n{script}\n")
    (folder / name).chmod(0o755)
    return f"{folder}:{host_environment()['PATH']}"


SCONTROL = """[[ $2 != hostnames ]] || { [[ $3 == n3 ]] && echo n3 || printf 'n1\\nn2\\n'; exit; }
echo '   NodeList=n[1-4]
     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=npu:3(IDX:1,4-5)
     Nodes=n3 CPU_IDs=8-15 Mem=0 GRES=nic:1(IDX:0),npu:910b:1(IDX:7)'"""


@pytest.mark.parametrize(
    ("node", "given", "mask"), [("n2", "", "1,4,5"), ("n3", "", "7"), ("n3", "0", "0")]
)
def test_a_rank_takes_the_npus_that_slurm_gave_the_job(tmp_path, node, given, mask):
    shell = {"PATH": stand_in(tmp_path, "scontrol", SCONTROL), "ASCEND_HOME_PATH": "/cann"}
    shell |= {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": node, "ASCEND_RT_VISIBLE_DEVICES": given}
    done = run_here("rank.sh", "printenv", "ASCEND_RT_VISIBLE_DEVICES", **shell)
    assert done.stdout.strip() == mask


@pytest.mark.parametrize(("has_threads", "level"), [(0, "serialized"), (1, "")])
def test_no_threads_are_asked_of_a_ucx_without_them(tmp_path, has_threads, level):
    path = stand_in(tmp_path, "ucx_info", f"echo '#define ENABLE_MT          {has_threads}'")
    done = run_here("rank.sh", "printenv", "MPI4PY_RC_THREAD_LEVEL", PATH=path, OMPI_MCA_pml="ucx")
    assert done.stdout.strip() == level


@pytest.mark.parametrize("name", ["tcp", "ucx", "ucx_cuda"])
def test_a_template_has_a_core_for_each_thread_of_a_card(name):
    cores = re.search(
        r"^#SBATCH --cpus-per-task=(\d+)", (SLURM / f"{name}.sbatch").read_text(), re.M
    )
    assert int(cores[1]) >= 5


def mpirun_that(folder, script):
    version = '[[ $1 != --version ]] || exec echo "mpirun (Open MPI) 5.0.11"'
    say = 'say() { echo "mpi_train status: $1"; }; echo " a line\\\\"'
    return stand_in(folder, "mpirun", f"{version}\n{say}\n{script}")


@pytest.mark.parametrize("script", ["tcp.sh", "../slurm/run.sh"])
@pytest.mark.parametrize(
    ("launcher", "status"),
    [
        pytest.param("say running; exit 0", 1, id="lost, though mpirun says 0"),
        pytest.param("say running; say 75; exit 0", 75, id="stopped, though mpirun says 0"),
        pytest.param("say running; say 0; exit 137", 0, id="finished, whatever mpirun says"),
        pytest.param("say running; say 1; exec sleep 99", 1, id="mpirun hangs"),
        pytest.param("exit 2", 2, id="no rank began"),
    ],
)
def test_a_script_ends_with_the_jobs_own_status(tmp_path, script, launcher, status):
    words = [] if script == "tcp.sh" else ["tcp.sh"]
    path = mpirun_that(tmp_path, launcher)
    done = run_here(script, *words, PATH=path, MPI_TRAIN_ENDING_SECONDS="1")
    assert done.returncode == status
    assert done.stdout == " a line\\\n"


@pytest.mark.parametrize("name", ["USR1", "TERM"])
def test_a_signal_to_the_script_reaches_the_launcher(tmp_path, name):
    launcher = (
        f"trap 'say 75; exit' {name}; kill -{name} $PPID; for _ in {{1..99}}; do sleep 0.1; done"
    )
    assert run_here("tcp.sh", PATH=mpirun_that(tmp_path, f"sleep 0.2; {launcher}")).returncode == 75
