"""Kills `learn` at random moments, and checks each label: python -m tools.soak_learning [KILLS]

It uses the tests' tiny model. The kills go through the phases in turn, since start-up would
otherwise take most of them. Each comes after a random delay, and the next round follows at the end.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests import jobs
from tests.workflows.learn import loops

# The files of a round that a kill waits for. The first is written as soon as the job runs.
SIGNS = (
    "../../learn.log",
    "labels/0/POSCAR",
    "labels/0/.outcome.json",
    "training/checkpoint.pt",
    "final/checkpoint.pt",
)
LONGEST_DELAY = 0.5  # seconds


def phase_of(folder: Path) -> str:
    """Of the round in `folder`, from the files that it has."""
    ends = {
        "exploring": "selection.json",
        "labelling": "labelling.json",
        "training": "trained.json",
    }
    return next(
        (phase for phase, name in ends.items() if not (folder / name).exists()), "finishing"
    )


def soak(folder: Path, kills: int) -> None:
    words, hits = loops.prepare(folder), Counter[str]()
    for kill in range(kills):
        number, stage = 1 + kill // len(SIGNS), kill % len(SIGNS)
        own = folder / "results" / "rounds" / str(number)
        awaited = (own / SIGNS[stage]).resolve()
        size = awaited.stat().st_size if stage == 0 and awaited.exists() else -1
        process = subprocess.Popen(
            [sys.executable, "-m", "mpi_train", *map(str, words), "--rounds", str(number)],
            cwd=folder,
            env=jobs.job_environment(),
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        while process.poll() is None and not (awaited.exists() and awaited.stat().st_size > size):
            time.sleep(0.01)
        time.sleep(random.uniform(0, LONGEST_DELAY))
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            hits[phase_of(own)] += 1
        assert process.wait() in (0, -signal.SIGKILL)
    jobs.run(folder, [*words, "--rounds", number])
    loops.assert_each_label_is_paid_and_used_once(folder, 2 * number)
    print(
        f"{hits.total()} kills ({dict(hits)}). Each of {2 * number} labels was paid and used once."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), int(sys.argv[1]) if len(sys.argv) > 1 else 20)
