"""Two one-core hosts against one: with a fast link, with a slowed host, and with a slow link.

    python -m tools.benchmark_scaling balance mixed_cells.xyz
    python -m tools.benchmark_scaling link molecules.xyz

The hosts are network namespaces, so it needs root, and two idle cores.
"""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np

from mpi_train.tables import format_table
from tests import jobs
from tests.cluster.rig import Rig

NEW_MODEL = ["--from_scratch", "--no-use_amp", "--overwrite"]
GRADIENT_BITS = 32 * 890_034


class Trials:
    def __init__(self, rig: Rig, folder: Path, settings: list[object]) -> None:
        self.rig, self.folder, self.settings = rig, folder, settings
        rig.pin("n1", 0)
        rig.pin("n2", 1)

    def launch(self, hosts: int, *words: object) -> str:
        mpirun = ["mpirun", "--host", ",".join(self.rig.hosts[:hosts]), "-x", "PYTHONPATH"]
        program = [sys.executable, "-m", "mpi_train", words[0], *self.settings, *words[1:]]
        return self.rig.run("n1", [*mpirun, *program], cwd=self.folder, seconds=3600)

    def train(self, hosts: int, *flags: object) -> tuple[float, float]:
        """Seconds a step, after the first epoch, and the last validation force MAE in meV/Å."""
        self.launch(hosts, "train", *flags)
        rows, summary = jobs.history(self.folder / "results"), jobs.summary(self.folder / "results")
        seconds = np.mean([row["train_seconds"] for row in rows[1:]])
        return seconds * len(rows) / summary["steps"], 1e3 * rows[-1].get("valid_mae_f", np.nan)

    def predicted(self, *flags: object) -> float:
        found = re.search(r"([\d,]+) ms a step", self.launch(2, "check", *flags))
        assert found is not None
        return float(found[1].replace(",", "")) / 1e3


@contextlib.contextmanager
def sharing_core(core: int) -> Iterator[None]:
    with subprocess.Popen(["taskset", "-c", str(core), "sh", "-c", "while :; do :; done"]) as rival:
        try:
            yield
        finally:
            rival.kill()


def balance(rig: Rig, folder: Path, data: Path, frames: int) -> None:
    structures = ase.io.read(data, f":{frames}")
    ase.io.write(folder / "train.xyz", structures)
    print(f"{min(map(len, structures))} to {max(map(len, structures))} atoms a frame")
    trials = Trials(rig, folder, [*NEW_MODEL, "--batch_size", 32, "--epochs", 2])
    alone, pair = trials.train(1)[0], trials.train(2)[0]
    with sharing_core(1):
        unequal = trials.train(2)[0]
    rows = [
        ["one host", f"{alone:.2f}", ""],
        ["two hosts", f"{pair:.2f}", f"{alone / 2 / pair:.0%}"],
        ["two, one at half speed", f"{unequal:.2f}", f"{alone / 1.5 / unequal:.0%}"],
    ]
    print(format_table(["", "s a step", "efficiency"], rows))


def link(rig: Rig, folder: Path, data: Path, frames: int, epochs: int) -> None:
    structures = ase.io.read(data, f":{frames}")
    ase.io.write(folder / "train.xyz", structures[: frames * 9 // 10])
    ase.io.write(folder / "test.xyz", structures[frames * 9 // 10 :])
    trials = Trials(rig, folder, [*NEW_MODEL, "--batch_size", 32, "--epochs", epochs])
    alone = trials.train(1, "--epochs", 2)[0]
    # Between two hosts, an exchange sends one gradient's worth each way.
    megabits = GRADIENT_BITS / (alone / 2) / 1e6
    rig.throttle(f"{megabits:.0f}mbit")
    print(f"One host: {1e3 * alone:.0f} ms a step. Link: {megabits:.0f} Mbit/s.")
    rows = []
    for flags in ("", "--exchange_dtype bf16", "--exchange_dtype bf16 --sync_every 8"):
        predicted = trials.predicted(*flags.split())
        seconds, error = trials.train(2, *flags.split())
        times = [f"{1e3 * seconds:.0f}", f"{1e3 * predicted:.0f}"]
        rows.append([flags or "none", *times, f"{alone / 2 / seconds:.0%}", f"{error:.1f}"])
    print(format_table(["options", "ms a step", "predicted", "efficiency", "force MAE"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["balance", "link"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int)
    parser.add_argument("--epochs", type=int, default=10)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Rig() as rig:
        if given.kind == "balance":
            balance(rig, Path(folder), given.data, given.frames or 192)
        else:
            link(rig, Path(folder), given.data, given.frames or 500, given.epochs)


if __name__ == "__main__":
    main()
