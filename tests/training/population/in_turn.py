"""Several jobs in one start of the ranks, which takes far longer than they do.

Each job runs on the first so many ranks, while the others sleep.
"""

import json
import sys
import time
from unittest import mock

from mpi_train.cli.main import main
from tests import jobs

DRAWING = "mpi_train.training.report_refresh.write_report"  # which takes longer than these runs


def run(folder, counts_and_commands):
    listed = [(count, list(map(str, words))) for count, words in counts_and_commands]
    ranks = max(count for count, _ in listed)
    return jobs.run(folder, [json.dumps(listed)], ranks=ranks, module=__name__)


def run_on_first_ranks(count, words):
    from mpi4py import MPI

    from mpi_train.parallel.world import World

    status, takes_part = 0, MPI.COMM_WORLD.rank < count
    comm = MPI.COMM_WORLD.Split(takes_part)
    if takes_part:
        joining = mock.patch("mpi_train.cli.exit_status.join_world", lambda _: World(comm))
        with mock.patch(DRAWING), joining:
            status = main(words)
    all_done = MPI.COMM_WORLD.Ibarrier()
    while not all_done.Test():
        time.sleep(0.05)
    return status


if __name__ == "__main__":
    sys.exit(max(run_on_first_ranks(*job) for job in json.loads(sys.argv[1])))
