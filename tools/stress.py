"""Longer trials than the tests can afford.

python -m tools.stress readers [SECONDS]   fuzzes the readers
python -m tools.stress train [KILLS]       kills a run, which must end like an unbroken one
python -m tools.stress learn [KILLS]       kills a loop, which must pay and use each label once
"""

import argparse
import faulthandler
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

from tests import jobs
from tests.data.properties import PROPERTIES
from tests.workflows.learn import loops

FIRST_SEED, HANG_SECONDS = 1000, 30
LONGEST_DELAY = 0.5  # seconds, before a kill
# The files of a round that the kills wait for in turn, since start-up would take most of them.
SIGNS = ("../../learn.log", "labels/0/POSCAR", "labels/0/.outcome.json")
SIGNS += ("training/checkpoint.pt", "final/checkpoint.pt")
PHASE_ENDS = {"exploring": "selection", "labelling": "labelling", "training": "trained"}


def readers(folder: Path, seconds: int = 300) -> None:
    warnings.simplefilter("error", RuntimeWarning)  # NumPy's overflows reach users as noise
    failures: Counter[tuple[str, str, int | None]] = Counter()
    deadline = time.monotonic() + seconds
    for seed in itertools.count(FIRST_SEED):
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        for check in PROPERTIES:
            try:
                check(seed, folder)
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
    files = (seed - FIRST_SEED + 1) * len(PROPERTIES)
    print(f"{files} files, seeds {FIRST_SEED} to {seed}: {failures.total()} failures")
    sys.exit(bool(failures))


def train(folder: Path, kills: int = 50) -> None:
    """Every other kill waits until a checkpoint is being written."""
    words, results = [*jobs.TINY, "--balance", "edges", "--epochs", 4 * kills], folder / "results"
    jobs.run(jobs.write_data(folder), [*words, "--save_path", "unbroken"])
    torn = 0
    for kill in range(kills):
        moment = ".checkpoint*.partial" if kill % 2 else "*"
        _kill(folder, [*words, "--checkpoint_every", 0], results / "summary.json", moment)
        torn += any(results.glob(".*.partial"))
    reached = jobs.summary(results)
    assert reached["status"] == "running", "the run has outrun its kills; ask for more"
    assert "Continuing after" in jobs.run(folder, words), "no step was saved; ask for more kills"
    assert "damaged" not in (results / "train.log").read_text()
    jobs.assert_same_run(results, folder / "unbroken", tolerance=0)
    print(
        f"{kills} kills in the first {reached['steps']} steps, {torn} of them inside a write. "
        "Models and history equal the unbroken run's, bit for bit."
    )


def learn(folder: Path, kills: int = 20) -> None:
    words, hits = loops.prepare(folder), Counter[str]()
    for kill in range(kills):
        rounds, sign = 1 + kill // len(SIGNS), SIGNS[kill % len(SIGNS)]
        own = folder / f"results/rounds/{rounds}"
        if _kill(folder, [*words, "--rounds", rounds], (own / sign).resolve()):
            left = (name for name, end in PHASE_ENDS.items() if not (own / f"{end}.json").exists())
            hits[next(left, "finishing")] += 1
    jobs.run(folder, [*words, "--rounds", rounds])
    loops.assert_each_label_is_paid_and_used_once(folder, 2 * rounds)
    print(f"{hits.total()} kills ({dict(hits)}). All {2 * rounds} labels were paid and used once.")


def _kill(folder: Path, words: list[object], sign: Path, moment: str = "*") -> bool:
    """Starts a job, and kills it some time after it has written `sign`. False if it ends first.

    The kill then waits until a file beside `sign` matches `moment`.
    """
    before = _written_at(sign)
    job = subprocess.Popen(
        [sys.executable, "-m", "mpi_train", *map(str, words)],
        cwd=folder,
        env=jobs.job_environment(),
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    while job.poll() is None and _written_at(sign) == before:
        time.sleep(0.01)
    time.sleep(random.uniform(0, LONGEST_DELAY))
    while job.poll() is None and not any(sign.parent.glob(moment)):
        pass
    if job.poll() is None:
        os.killpg(job.pid, signal.SIGKILL)
    assert job.wait() in (0, -signal.SIGKILL)
    return bool(job.returncode)


def _written_at(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (readers, train, learn)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trial", choices=trials)
    parser.add_argument("amount", type=int, nargs="?")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        trials[given.trial](Path(scratch), *filter(None, [given.amount]))
