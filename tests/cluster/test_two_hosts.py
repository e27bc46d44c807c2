"""Training across two hosts, with the data on the first alone."""

import re
import shlex
import shutil

import pytest

from tests import jobs
from tests.cluster.rig import HOME
from tests.cluster.training import ARGUMENTS, LAUNCH

FORWARDING = {"OMPI_MCA_mca_base_env_list": "PATH;PYTHONPATH;OMP_NUM_THREADS"}
LEARNED = "graph_conv.1.gated_mlp_atom.sigma.0.linear.weight"


def test_plain_mpirun_gives_the_one_rank_result(rig, folder, one_rank_run):
    command = f"mpirun -np 4 --host n1:2,n2:2 python -m mpi_train {shlex.join(ARGUMENTS)}"
    rig.run("n1", command, cwd=folder, environment=FORWARDING)

    jobs.assert_same_run(folder / "results", one_rank_run)
    summary = jobs.summary(folder / "results")
    assert (summary["ranks"], summary["hosts"]) == (4, ["n1", "n2"])
    assert not list(rig.path("n2", folder).iterdir())


@pytest.mark.parametrize(("script", "layer"), [("tcp.sh", "ob1"), ("ucx.sh", "ucx")])
def test_script_sends_one_gradient_a_host(rig, folder, one_rank_run, script, layer):
    command = [LAUNCH / script, "--hosts", "n1:2,n2:2", *ARGUMENTS]
    output = rig.run("n1", command, cwd=folder, environment={"OMPI_MCA_pml_base_verbose": "10"})

    assert output.count(f"component {layer} selected") == 4
    jobs.assert_same_run(folder / "results", one_rank_run)
    parameters = int(re.search(r"([\d,]+) trained parameters", output)[1].replace(",", ""))
    gradients = jobs.summary(folder / "results")["steps"] * parameters * 8  # bytes of float64
    # Once a rank would be twice as much. The rest is headers, the data and the model.
    for host in rig.hosts:
        assert 1 < rig.tx_bytes(host) / gradients < 1.5


@pytest.mark.parametrize(
    "words",
    [ARGUMENTS, ["check"], ["predict", "--load_model_path", "any.pth", "--data_path", "test.xyz"]],
    ids=["train", "check", "predict"],
)
def test_a_host_with_other_code_is_named(rig, folder, words):
    """The version's number is the same on both. A hang runs into the limit of 30 s."""
    for host in rig.hosts:  # the working directory comes first on Python's path
        package = rig.path(host, folder) / "mpi_train"
        ignored = shutil.ignore_patterns("templates", "__pycache__")
        shutil.copytree(jobs.REPOSITORY / "mpi_train", package, ignore=ignored)
    with (package / "optim/schedule.py").open("a") as source:
        source.write("STEP_DECAY = 0.9\n")
    command = [LAUNCH / "tcp.sh", "--hosts", "n1,n2", *words]
    output = rig.run("n1", command, cwd=folder, status=2, seconds=30)
    assert re.search(r"different versions of mpi_train: .* on n1 .*; .* on n2 \(rank 1\)", output)
    assert not (folder / "results").exists()


def test_the_released_model_is_needed_on_the_first_host_alone(rig, folder, released_model):
    cache = rig.path("n1", f"{HOME}/.local/mattersim/pretrained_models")
    cache.mkdir(parents=True)
    shutil.copy(released_model, cache)
    rig.hide("n2", released_model.parent)
    jobs.write_data(folder, train=4, valid=2)
    command = "mpirun -np 4 --host n1:2,n2:2 python -m mpi_train --epochs 2 --batch_size 4"
    output = rig.run("n1", f"{command} --no-enable_op_fusion", cwd=folder, environment=FORWARDING)

    assert "128 units, 3 blocks" in output and "Downloading" not in output
    summary = jobs.summary(folder / "results")
    assert (summary["status"], summary["ranks"], summary["hosts"]) == ("finished", 4, ["n1", "n2"])
    start, end = jobs.weights(cache, released_model.name), jobs.weights(folder / "results")
    assert 0 < (end[LEARNED] - start[LEARNED]).norm() < 0.1 * start[LEARNED].norm()
    assert not rig.path("n2", f"{HOME}/.local/mattersim").exists()
