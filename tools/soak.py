"""Kills a run at random moments, and checks that it still ends like one that was left alone.

    python -m tools.soak [--kills 50]

Every other kill waits until a file is being written.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path
from subprocess import Popen

from tests import jobs


def kill_at_random(job: Popen[str], folder: Path, during_a_write: bool) -> bool:
    """Whether the kill cut a file short."""
    started = time.time()
    summary = folder / "summary.json"
    jobs.wait_for(lambda: summary.exists() and summary.stat().st_mtime > started, job)
    rank = int(Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text())
    time.sleep(random.uniform(0, 0.4))
    while during_a_write and job.poll() is None and not any(folder.glob(".checkpoint*.partial")):
        pass
    os.kill(rank, signal.SIGKILL)
    jobs.finish(job, status=None)
    return any(folder.glob(".*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    settings = [*jobs.TINY, "--balance", "edges", "--epochs", 4 * kills]
    with tempfile.TemporaryDirectory() as name:
        folder = jobs.write_data(name)
        jobs.run(folder, [*settings, "--save_path", "unbroken"])
        torn = 0
        for kill in range(kills):
            job = jobs.start(folder, [*settings, "--checkpoint_every", 0])
            torn += kill_at_random(job, folder / "results", during_a_write=kill % 2 == 1)
        reached = jobs.summary(folder / "results")["steps"]
        assert "Continuing after" in jobs.run(folder, settings)
        assert "damaged" not in (folder / "results" / "train.log").read_text()
        jobs.assert_same_run(folder / "results", folder / "unbroken", tolerance=0)
    print(
        f"{kills} kills in the first {reached} steps, {torn} of them inside a write. "
        "Models and history equal the unbroken run's, bit for bit."
    )


if __name__ == "__main__":
    main()
