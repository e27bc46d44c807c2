"""LAMMPS on two hosts, through the Slurm template and so through launch/lammps.sh."""

import sys

from tests import jobs
from tests.cluster.slurm import Slurm
from tests.cluster.training import SLURM
from tests.workflows.lammps import inputs


def test_two_hosts_give_stocks_results(rig, folder, stock):
    stock.write_amplified_checkpoint(folder / "model.pth", units=16, num_blocks=3)
    inputs.write_input(folder, inputs.SINGLE_POINTS)
    slurm = Slurm(rig)
    small = ["--ntasks-per-node=1", "--cpus-per-task=2"]
    # Each new host would otherwise compile the fused kernels for itself.
    flags = ["-in", "in.test", "--no-enable_op_fusion"]
    job = slurm.run(
        ["sbatch", "--parsable", *small, SLURM / "lammps.sbatch", *flags],
        cwd=folder,
        MPI_TRAIN_HOME=str(jobs.REPOSITORY),
        VIRTUAL_ENV=sys.prefix,
        **inputs.installation("conda"),
    )
    state = jobs.finish(slurm.watch(job)).strip()
    output = (folder / f"slurm-{job}.out").read_text()

    assert state == "COMPLETED", output
    assert "on 2 procs" in output and " n2 " in output
    oracle = stock.MatterSimCalculator.from_checkpoint(str(folder / "model.pth"), device="cpu")
    for name, atoms in inputs.STRUCTURES.items():
        inputs.assert_as_stock(inputs.Report(folder, name, atoms), oracle)
    assert not list(rig.path("n2", folder).iterdir())
