"""Several commands in one start of the ranks, which takes far longer than they do."""

import json
import sys
from unittest import mock

from mpi_train.cli.main import main
from tests import jobs

DRAWING = "mpi_train.training.reporter.write_report"  # which takes longer than these runs


def run(folder, commands, ranks):
    words = [[str(word) for word in command] for command in commands]
    return jobs.run(folder, [json.dumps(words)], ranks=ranks, module=__name__)


if __name__ == "__main__":
    with mock.patch(DRAWING):
        sys.exit(max(main(words) for words in json.loads(sys.argv[1])))
