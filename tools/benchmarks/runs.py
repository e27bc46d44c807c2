"""What the benchmarks share: the public sets, and commands as a user starts them."""

import hashlib
import json
import resource
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
from ase import Atoms

from mpi_train.config.flags import split_flags, values_from_flags
from mpi_train.config.reading import ReadOptions
from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.model.pretrained import find_model
from mpi_train.records import Floats
from tests import jobs

Row = dict[str, object]  # cells, by heading
Rows = Iterator[Row]
Launch = Callable[[list[str]], str]  # runs Python with these arguments, and returns its output

WALL, CPU = 0, 1  # the two clocks of `timed_command`
SETS = {
    "acac": "acac/train_300K.xyz",
    "acac_600K": "acac/test_MD_600K.xyz",
    "silicon": "silicon/train.xyz",
    "silicon_test": "silicon/test.xyz",
    "lithium": "lithium/train_44.xyz",
    "lithium_test": "lithium/test.xyz",
    "lithium_whole": "lithium/train.xyz",
    "monbtaw": "monbtaw/train.xyz",
    "monbtaw_test": "monbtaw/test.xyz",
    "molybdenum": "molybdenum/train_40.xyz",
    "molybdenum_test": "molybdenum/test.xyz",
    "water30": "water30/train.xyz",
    "water30_test": "water30/test.xyz",
    "pbte": "gpumd/PbTe/train.xyz",
    "water": "mattersim/high_level_water.xyz",
    "alkali": "mattersim/mpf-alkali-TP.xyz",
    "mptrj": "mattersim/mptrj-random-1k.xyz",
}


def here(words: list[str], python: Sequence[object] = (sys.executable,), **variables: str) -> str:
    """A Launch on this host, with one thread unless `variables` say otherwise."""
    command, environment = [*map(str, python), *words], jobs.job_environment(**variables)
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout + done.stderr


def probe(function: str, *arguments: object, launch: Launch = here) -> list[Any]:
    """What a "module:function" returns in a process of its own, by rank."""
    with tempfile.TemporaryDirectory() as folder:
        launch(
            ["-m", "tools.benchmarks.probes", function, json.dumps(arguments, default=str), folder]
        )
        return [json.loads(file.read_text()) for file in sorted(Path(folder).iterdir())]


def timed_command(
    words: list[object], functions: dict[str, str], launch: Launch = here
) -> list[dict[str, Any]]:
    """The findings of `probes.command`, by rank."""
    return probe("tools.benchmarks.probes:command", list(map(str, words)), functions, launch=launch)


def seconds_in(calls: Floats) -> Floats:
    """[WALL, CPU], summed over the calls of one function in a `timed_command`."""
    return np.diff(np.reshape(calls, (-1, 2, 2)), axis=1).sum(axis=(0, 1))


class Run(NamedTuple):
    folder: Path
    seconds: float  # of the whole command, from its imports to its last file
    cpu_seconds: float
    output: str

    @property
    def settings(self) -> dict[str, Any]:
        return values_from_toml(TrainConfig, self.folder / "config.toml")

    def errors(self, model: str = "final") -> Row:
        """The validation MAEs of the "start", the "best" or the "final" model."""
        return errors_in(jobs.summary(self.folder)[model], "valid_")


def errors_in(metrics: dict[str, float], prefix: str = "") -> Row:
    return {"meV/Å": 1e3 * metrics[f"{prefix}mae_f"], "meV/atom": 1e3 * metrics[f"{prefix}mae_e"]}


def train_seconds(folder: Path) -> float:
    """The time that a run has spent in its steps."""
    return sum(row["train_seconds"] for row in jobs.history(folder))


def force_errors(predicted: list[Atoms]) -> list[Floats]:
    """[atoms, 3] of each frame, in meV/Å."""
    return [1e3 * (atoms.get_forces() - atoms.arrays["REF_forces"]) for atoms in predicted]


def rms(values: Floats) -> float:
    return float(np.sqrt(np.square(values).mean()))


def read_set(path: Path, flags: Sequence[str] = ()) -> Subset:
    """As training reads it, with the released models' cutoff."""
    options = ReadOptions(**values_from_flags(ReadOptions, split_flags(flags)))
    frames = read_frames(find_sources([str(path)]), options, ReadNotes())
    kept = [frame for frame in frames if not frame.isolated_atom]
    return Subset.whole(dataset_from_frames(kept, ModelShape.cutoff))


@dataclass(frozen=True)
class Benchmark:
    data: Path
    output: Path
    model_name: str
    sets: Sequence[str]  # names in SETS, or paths
    flags: Sequence[str]  # they come last, and so override a case's own

    @property
    def model(self) -> Path:
        return find_model(self.model_name).resolve()

    def file(self, name: str) -> Path:
        return self.data / SETS[name] if name in SETS else Path(name)

    def part(self, name: str, frames: slice | Sequence[int], shuffled: bool = False) -> Path:
        """A file with these frames of a set, copied as text so that no label changes."""
        lines, texts = self.file(name).read_text().rstrip().splitlines(), []
        while lines:
            length = int(lines[0]) + 2
            texts.append("\n".join(lines[:length]) + "\n")
            del lines[:length]
        order = np.random.RandomState(0).permutation(len(texts)) if shuffled else range(len(texts))
        text = "".join(texts[index] for index in np.array(order)[frames])
        (path := self.output / f"{name}_{_digest(text)}.xyz").write_text(text)
        return path

    def split(self, name: str, train: slice, valid: slice, shuffled: bool = False) -> list[object]:
        """The flags to train on some frames of a set, and to validate on others."""
        parts = [self.part(name, frames, shuffled) for frames in (train, valid)]
        return ["--train_data_path", parts[0], "--valid_data_path", parts[1]]

    def acac(self) -> list[object]:
        return self.split("acac", np.s_[:450], np.s_[450:500])

    def run(self, *words: object, module: str = "mpi_train", launch: Launch = here) -> Run:
        """A command that writes a run folder. With a `launch` of its own, it always runs anew."""
        command = ["-m", module, *map(str, words), *self.flags]
        folder = self.output / (_digest(repr(command)) if launch is here else uuid.uuid4().hex)
        record = folder.with_suffix(".json")
        if not record.exists():
            shutil.rmtree(folder, ignore_errors=True)  # a continued run would have no whole time
            start, used = time.perf_counter(), _cpu_seconds_of_children()
            output = launch([*command, "--save_path", str(folder)])
            times = [time.perf_counter() - start, _cpu_seconds_of_children() - used]
            record.write_text(json.dumps([*times, output]))
        return Run(folder, *json.loads(record.read_text()))

    def tune(self, epochs: int, *flags: object, **how: Any) -> Run:
        return self.run("--load_model_path", self.model, "--epochs", epochs, *flags, **how)

    def train_anew(self, epochs: int, *flags: object) -> Run:
        return self.run("--from_scratch", "--epochs", epochs, *flags)

    def predict(self, model: Path, data: Path, *flags: object) -> list[Atoms]:
        (output := self.output / "predicted.xyz").unlink(missing_ok=True)
        files = ["--load_model_path", model, "--data_path", data, "--output", output]
        here(["-m", "mpi_train", "predict", *map(str, [*files, *flags])])
        return ase.io.read(output, ":", parallel=False)

    def score(self, model: Path, data: Path) -> dict[str, float]:
        """The errors of forces in meV/Å, and of energies in meV/atom."""
        frames = self.predict(model, data, "--accept", "unseen_elements")
        energy = [
            (own.get_potential_energy() - own.info["REF_energy"]) / len(own) for own in frames
        ]
        errors = {"force": np.concatenate(force_errors(frames)), "energy": 1e3 * np.array(energy)}
        means = {f"{label} MAE": np.abs(own).mean() for label, own in errors.items()}
        return means | {f"{label} RMSE": rms(own) for label, own in errors.items()}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _cpu_seconds_of_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
