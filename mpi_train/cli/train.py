"""The `train` command."""

from mpi_train.population.choice import run_training as run

__all__ = ["run"]
