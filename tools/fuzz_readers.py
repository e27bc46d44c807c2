"""Fuzz the readers for longer than the tests do. From the repository's root:

python -m tools.fuzz_readers --seconds 300
"""

import argparse
import faulthandler
import itertools
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tests.data.properties import PROPERTIES

HANG_SECONDS = 30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's overflows reach users as noise

    failures: Counter[tuple[str, str, int | None]] = Counter()
    deadline = time.monotonic() + arguments.seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.count(arguments.first_seed):
            faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
            for check in PROPERTIES:
                try:
                    check(seed, Path(folder))
                except Exception as error:
                    place = traceback.extract_tb(error.__traceback__)[-1]
                    kind = (check.__name__, place.filename, place.lineno)
                    failures[kind] += 1
                    if failures[kind] == 1:
                        print(f"{check.__name__} fails for seed {seed}:")
                        traceback.print_exc(limit=-3, file=sys.stdout)
            if time.monotonic() > deadline:
                break
    faulthandler.cancel_dump_traceback_later()
    files = (seed - arguments.first_seed + 1) * len(PROPERTIES)
    print(f"{files} files, seeds {arguments.first_seed} to {seed}: {failures.total()} failures")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
