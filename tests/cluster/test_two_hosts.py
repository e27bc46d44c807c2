"""Training across two hosts, with the data on the first alone."""

import re
import shlex

import pytest

from tests import jobs
from tests.cluster.training import ARGUMENTS, LAUNCH


def test_plain_mpirun_gives_the_one_rank_result(rig, folder, one_rank_run):
    command = f"mpirun -np 4 --host n1:2,n2:2 python -m mpi_train {shlex.join(ARGUMENTS)}"
    forwarding = {"OMPI_MCA_mca_base_env_list": "PATH;PYTHONPATH;OMP_NUM_THREADS"}
    rig.run("n1", command, cwd=folder, environment=forwarding)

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
