"""The figures of docs/benchmarks/populations.md. Other flags are passed on to `train`.

    python -m tools.benchmark_population pbt cold.xyz
    python -m tools.benchmark_population committee cold.xyz hot.xyz
    python -m tools.benchmark_population snes cold.xyz hot.xyz
    python -m tools.benchmark_population link cold.xyz

cold.xyz is the data to train on, and hot.xyz has structures of another kind. `link` makes hosts of
network namespaces, so it needs root, and two idle cores.
"""

import argparse
import contextlib
import io
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import ase.io
import numpy as np
from ase import Atoms
from scipy.stats import spearmanr

from mpi_train.cli.main import main as mpi_train
from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.tables import format_table
from tests import jobs
from tests.cluster.rig import Rig
from tests.training.population.in_turn import DRAWING

SMALL_MODEL = ["--from_scratch", "--units", 32, "--num_blocks", 2]
VALIDATION_FRAMES = 50
SELECTED_FRAMES = 20


class Trials:
    def __init__(self, folder: Path, given: argparse.Namespace, flags: list[str]) -> None:
        self.folder, self.given = folder, given
        self.flags = ["--epochs", given.epochs, "--no-use_amp", *flags]
        self.cold = self.split("cold", given.cold, given.frames)

    def split(self, name: str, path: Path, count: int) -> list[object]:
        """The flags for `count` frames to train on, and others to validate on."""
        frames = ase.io.read(path, ":", parallel=False)
        frames = [frames[index] for index in np.random.RandomState(0).permutation(len(frames))]
        train = self.write(name, frames[VALIDATION_FRAMES:][:count])
        valid = self.write(f"{name}_valid", frames[:VALIDATION_FRAMES])
        return ["--train_data_path", train, "--valid_data_path", valid]

    def write(self, name: str, frames: list[Atoms]) -> Path:
        ase.io.write(self.folder / f"{name}.xyz", frames, parallel=False)
        return self.folder / f"{name}.xyz"

    def train(self, *flags: object) -> Path:
        run = Path(tempfile.mkdtemp(dir=self.folder))
        quietly(*self.flags, *flags, "--save_path", run)
        return run

    def predict(self, run: Path, *flags: object) -> list[Atoms]:
        output = self.folder / "predicted.xyz"
        files = ["--load_model_path", run, "--data_path", self.given.hot, "--output", output]
        quietly("predict", *files, *flags)
        return ase.io.read(output, ":", parallel=False)


def quietly(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), mock.patch(DRAWING):
        mpi_train(list(map(str, words)))


def force_error(run: Path) -> float:
    """Of the best model on the validation data, in meV/Å. NaN if the run diverged."""
    summary = jobs.summary(run)
    return 1e3 * summary["best"]["valid_mae_f"] if summary["status"] == "finished" else np.nan


def force_gaps(frames: list[Atoms]) -> np.ndarray:
    """[frames, atoms, 3], in meV/Å."""
    return 1e3 * np.array([atoms.get_forces() - atoms.arrays["REF_forces"] for atoms in frames])


def pbt(trials: Trials) -> None:
    new = [*SMALL_MODEL, *trials.cold]
    settings = trials.train(*new, "--epochs", 1) / "config.toml"
    default, rows = values_from_toml(TrainConfig, settings)["lr"], []
    for factor in (1 / 20, 20, 1):
        kinds = ([], ["--population_mode", "pbt"], ["--epochs", 4 * trials.given.epochs])
        alone, tuned, longer = (
            force_error(trials.train(*new, "--lr", default * factor, *kind)) for kind in kinds
        )
        errors = (f"{error:.1f}" for error in (alone, tuned, longer))
        rows.append([f"{default * factor:g}", *errors, f"{tuned / alone - 1:+.0%}"])
    print(format_table(["lr", "one run", "pbt", "one run, 4x the epochs", "pbt over one"], rows))


def committee(trials: Trials) -> None:
    hot, rows = ase.io.read(trials.given.hot, ":", parallel=False), []
    for seed in trials.given.seeds:
        new = [*SMALL_MODEL, *trials.cold, "--seed", seed]
        run = trials.train(*new, "--population_mode", "committee")
        predicted = trials.predict(run)
        spreads, gaps = [atoms.info["force_spread"] for atoms in predicted], force_gaps(predicted)
        errors = np.sqrt((gaps**2).mean(axis=(1, 2))), np.abs(gaps).mean(axis=(1, 2))
        correlations = [f"{spearmanr(spreads, error)[0]:.2f}" for error in errors]

        selected = [
            a.info["source_frame"] for a in trials.predict(run, "--select", SELECTED_FRAMES)
        ]
        drawn = np.random.RandomState(seed).choice(len(hot), len(selected), replace=False)
        # All three models are scored on the same frames, which none of them has seen.
        remaining = np.setdiff1d(np.arange(len(hot)), [*selected, *drawn])
        models = [run / "members" / "0"]
        for added in (drawn, selected):
            data = [trials.cold[1], trials.write("added", [hot[index] for index in added])]
            models.append(trials.train(*new, "--train_data_path", *data))
        left = [force_gaps(trials.predict(model))[remaining] for model in models]
        cells = [f"{np.abs(gaps).mean():.1f} / {np.sqrt((gaps**2).mean()):.1f}" for gaps in left]
        rows.append([seed, *correlations, *cells])
    header = [
        "seed",
        "Spearman with RMSE",
        "with MAE",
        "MAE / RMSE before",
        "+ random",
        "+ selected",
    ]
    print(format_table(header, rows))


def snes(trials: Trials) -> None:
    start = trials.train(*SMALL_MODEL, *trials.cold) / "last_model.pth"
    tuning = ["--load_model_path", start, *trials.split("hot", trials.given.hot, 100)]
    ways = {
        "no training": ["--optimizer", "adam", "--lr", 1e-30, "--epochs", 1],
        "snes, 200 epochs": ["--optimizer", "snes", "--epochs", 200],
        "gradients, readout alone": ["--freeze_blocks", 2],
        "gradients, whole model": [],
    }
    rows = []
    for name, flags in ways.items():
        run = trials.train(*tuning, *flags)
        seconds = sum(row["train_seconds"] for row in jobs.history(run))
        energy = 1e3 * jobs.summary(run)["best"]["valid_mae_e"]
        rows.append([name, f"{seconds:.1f}", f"{energy:.2f}", f"{force_error(run):.1f}"])
    print(format_table(["", "seconds", "meV/atom", "meV/Å"], rows))


def training_seconds(job: subprocess.Popen) -> float:
    """From before the first step to the last word, with all checkpoints and the report."""
    lines = [(time.monotonic(), line) for line in job.stdout]
    assert job.wait() == 0, "".join(line for _, line in lines)
    start, end = (
        next(moment for moment, line in lines if words in line)
        for words in ("trained parameters", "Finished.")
    )
    return end - start


def link(trials: Trials) -> None:
    new = [*SMALL_MODEL, *trials.cold]
    probe = trials.train(*new, "--epochs", 3)
    step = 3 * jobs.history(probe)[-1]["train_seconds"] / jobs.summary(probe)["steps"]
    count = re.findall(r"([\d,]+) trained", (probe / "train.log").read_text())[0]
    # Between two hosts, an exchange sends one gradient's worth each way.
    megabits = 32 * int(count.replace(",", "")) / step / 1e6
    print(f"{1e3 * step:.1f} ms a step. Link: {megabits:.0f} Mbit/s.")
    with Rig() as rig, ThreadPoolExecutor() as readers:
        rig.throttle(f"{megabits:.0f}mbit")

        def timed(hosts: list[str], *flags: object) -> tuple[float, float]:
            """Seconds in all, and those of a model's steps."""
            run = Path(tempfile.mkdtemp(dir=trials.folder))
            mpirun = ["mpirun", "--host", ",".join(hosts), "-x", "PYTHONPATH"]
            words = [*mpirun, sys.executable, "-m", "mpi_train", *trials.flags, *new, *flags]
            job = rig.start(hosts[0], [*words, "--save_path", run], cwd=trials.folder, seconds=3600)
            seconds = training_seconds(job)
            histories = map(jobs.history, list(run.glob("members/*")) or [run])
            return seconds, np.mean([sum(row["train_seconds"] for row in own) for own in histories])

        for core, host in enumerate(rig.hosts):
            rig.pin(host, core)
        rows = []
        for turn in range(1, trials.given.turns + 1):
            apart, steps_apart = np.mean(list(readers.map(timed, [[h] for h in rig.hosts])), axis=0)
            rows.append([turn, "two unconnected jobs", f"{apart:.1f}", f"{steps_apart:.1f}"])
            rows[-1] += [""] * 3
            for mode in ("committee", "pbt"):
                before = sum(map(rig.tx_bytes, rig.hosts))
                seconds, steps = timed(rig.hosts, "--population", 2, "--population_mode", mode)
                busy = 8e-6 * (sum(map(rig.tx_bytes, rig.hosts)) - before) / megabits
                # The steps are the same work, so their time shows how the machine's pace changed.
                speeds = (apart / seconds, apart / seconds * steps / steps_apart)
                times = (f"{own:.1f}" for own in (seconds, steps, busy))
                rows.append([turn, mode, *times, *(f"{speed:.1%}" for speed in speeds)])
    header = ["turn", "", "seconds", "in steps", "on the wire", "speed", "at equal pace"]
    print(format_table(header, rows))


def main() -> None:
    kinds = {kind.__name__: kind for kind in (pbt, committee, snes, link)}
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("cold", type=Path)
    parser.add_argument("hot", type=Path, nargs="?")
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--turns", type=int, default=3, help="of link's comparison")
    given, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        kinds[given.kind](Trials(Path(folder), given, flags))


if __name__ == "__main__":
    main()
