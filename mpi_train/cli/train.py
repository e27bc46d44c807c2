"""The `train` command."""

from mpi_train.training.job import run_job as run

__all__ = ["run"]
