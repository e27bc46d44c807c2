"""Several jobs in one start of the ranks, each with a plan of `tests.sabotage`."""

import contextlib
import json
import sys
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

from tests import jobs, sabotage
from tests.training.population.in_turn import run_on_first_ranks

SABOTAGED = (
    "mpi_train.parallel.world.World._ranks_of_this_host",
    "mpi_train.parallel.link._measure",
    "mpi_train.startup.recipe.host_timing._costs_of",
    "mpi_train.step.synchronous.Stepper.step",
    "mpi_train.training.job.Job.run",
    "mpi_train.optim.soap.Soap.step",
)


def job(ranks, words, status=0, **plan):
    return ranks, list(map(str, words)), status, plan


def run(folder, *listed):
    """Returns what rank 0 printed in each job."""
    jobs.run(folder, [json.dumps(listed)], ranks=max(own[0] for own in listed), module=__name__)
    return [(Path(folder) / f"job{number}.log").read_text() for number in range(len(listed))]


def main():
    for number, (ranks, words, status, plan) in enumerate(json.loads(sys.argv[1])):
        rank = sabotage.launched_as()[0]
        with contextlib.ExitStack() as stack:
            for name in SABOTAGED:  # so that they are put back
                stack.enter_context(mock.patch(name, resolve_name(name)))
            if rank == 0:
                log = stack.enter_context(Path(f"job{number}.log").open("w"))
                stack.enter_context(contextlib.redirect_stdout(log))
                stack.enter_context(contextlib.redirect_stderr(log))
            sabotage.sabotage(plan)
            found = run_on_first_ranks(ranks, words)
        if rank == 0 and found != status:
            sys.exit(Path(f"job{number}.log").read_text())


if __name__ == "__main__":
    main()
