"""The templates, submitted as they are to a two-node Slurm."""

import sys

import pytest

from tests import jobs
from tests.cluster.slurm import Slurm
from tests.cluster.training import ARGUMENTS, SLURM, reach_mid_run, start_slowly


@pytest.mark.parametrize(
    ("template", "layer", "launcher"),
    [("tcp.sbatch", "ob1", "mpirun"), ("ucx.sbatch", "ucx", "srun")],
)
def test_warned_job_saves_requeues_and_finishes(
    rig, folder, one_rank_run, template, layer, launcher
):
    slurm = Slurm(rig)
    start_slowly(rig)
    # A requeued job that obeyed --overwrite would not continue.
    small = ["--ntasks-per-node=1", "--cpus-per-task=2"]
    submit = ["sbatch", "--parsable", *small, SLURM / template, "--overwrite"]
    job = slurm.run(
        [*submit, *ARGUMENTS],
        cwd=folder,
        MPI_TRAIN_HOME=str(jobs.REPOSITORY),
        MPI_TRAIN_LAUNCHER=launcher,
        VIRTUAL_ENV=sys.prefix,
        OMPI_MCA_pml_base_verbose="10",
    )
    log, ending = folder / f"slurm-{job}.out", slurm.watch(job)
    try:
        reach_mid_run(folder, ending)
        slurm.run(f"scancel --batch --signal USR1 {job}")  # as --signal=B:USR1 does
        assert jobs.finish(slurm.watch(job, "PENDING")).strip() == "PENDING"
        assert jobs.summary(folder / "results")["status"] == "stopped"
        rig.throttle(None)
        slurm.release(job)
        assert jobs.finish(ending).strip() == "COMPLETED"
    finally:
        print(slurm.logs(), output := log.read_text())

    assert output.count(f"component {layer} selected") == 4  # two ranks, twice
    assert "Stopped by SIGUSR1" in output
    assert "Continuing after" in output
    assert jobs.summary(folder / "results")["hosts"] == ["n1", "n2"]
    jobs.assert_same_run(folder / "results", one_rank_run)
