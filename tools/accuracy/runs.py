"""The data's splits, and trainings as a user starts them."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from tests import jobs

Rows = Iterator[tuple[str, str]]  # what was measured, and its value
FILES = {
    "acac": "acac/train_300K.xyz",
    "acac_600K": "acac/test_MD_600K.xyz",
    "silicon": "silicon/train.xyz",
    "silicon_test": "silicon/test.xyz",
    "molybdenum": "molybdenum/train_40.xyz",
    "molybdenum_test": "molybdenum/test.xyz",
    "water30": "water30/train.xyz",
    "water30_test": "water30/test.xyz",
    "pbte": "gpumd/PbTe/train.xyz",
    "water": "mattersim/high_level_water.xyz",
    "alkali": "mattersim/mpf-alkali-TP.xyz",
    "mptrj": "mattersim/mptrj-random-1k.xyz",
}
SMALL = ["--units", 64, "--num_blocks", 2]


class Run(NamedTuple):
    folder: Path
    wall_seconds: float  # of the whole command, from its imports to its last file
    history: list[dict[str, Any]]

    @property
    def train_seconds(self) -> float:
        return sum(row["train_seconds"] for row in self.history)

    @property
    def settings(self) -> dict[str, Any]:
        return values_from_toml(TrainConfig, self.folder / "config.toml")


class Workshop(NamedTuple):
    data: Path
    output: Path
    stock_epochs: int

    def file(self, name: str) -> Path:
        return self.data / FILES[name]

    def part(self, name: str, start: int, stop: int, shuffled: bool = False, step: int = 1) -> Path:
        """Frames of a set, copied as text so that no label changes."""
        lines, frames = self.file(name).read_text().rstrip().splitlines(), []
        while lines:
            length = int(lines[0]) + 2
            frames.append("\n".join(lines[:length]) + "\n")
            del lines[:length]
        if shuffled:
            frames = [frames[index] for index in np.random.RandomState(0).permutation(len(frames))]
        path = self.output / f"{name}.{start}-{stop}.xyz"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(frames[start:stop:step]))
        return path

    def train(
        self, name: str, data: Path, epochs: int, *flags: object, module: str = "mpi_train"
    ) -> Run:
        folder, start = self.output / name, time.perf_counter()
        timing = folder / "wall_seconds.json"
        if not timing.exists():
            flags += ("--overwrite",)  # a continued run would have no whole wall time
            command(
                "--save_path",
                folder,
                "--train_data_path",
                data,
                "--epochs",
                epochs,
                *flags,
                module=module,
            )
            timing.write_text(json.dumps(time.perf_counter() - start))
        return Run(folder, json.loads(timing.read_text()), jobs.history(folder))

    def errors(self, model: Run | str, data: Path) -> dict[str, tuple[float, float]]:
        """MAE and RMSE of "energy" in meV/atom and of "forces" in meV/Å; a run's best model's."""
        output = self.output / "predictions.xyz"
        output.unlink(missing_ok=True)
        loaded = ["--load_model_path", model.folder if isinstance(model, Run) else model]
        printed = command("predict", *loaded, "--data_path", data, "--output", output)
        found = re.findall(r"(energy|forces), meV/\S+ +([\d.]+) +([\d.]+)", printed)
        return {label: (float(mae), float(rmse)) for label, mae, rmse in found}


def command(*words: object, module: str = "mpi_train") -> str:
    """On one thread. Returns what it printed."""
    program = [sys.executable, "-m", module, *map(str, words)]
    done = subprocess.run(program, env=jobs.job_environment(), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout + done.stderr
