"""The program, with a model that fails on the last rank in the middle of the third step."""

import itertools
import sys

from mpi_train.launcher import start_mpi
from mpi_train.workflows.lammps.installation import load_for_pair_style

if __name__ == "__main__":
    start_mpi()
    load_for_pair_style()

    from mpi4py import MPI

    from mpi_train.cli.main import run_program
    from mpi_train.model.m3gnet.backends.predictor import FusedBlocks

    calls, run = itertools.count(), FusedBlocks.run

    def failing(*arguments):
        if next(calls) == 7 and MPI.COMM_WORLD.rank == MPI.COMM_WORLD.size - 1:
            raise ZeroDivisionError("sabotage")
        return run(*arguments)

    FusedBlocks.run = failing
    sys.exit(run_program())
