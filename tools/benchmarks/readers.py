"""CPU time and memory from files to the first step."""

import tempfile
import time
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ase.io

from mpi_train.config.reading import ReadOptions
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from tests.data.format_samples import FORMATS, random_crystals
from tools.benchmarks.runs import CPU, Benchmark, Rows, timed_command

ALKALI_COPIES = (22, 218)
SAMPLE_FRAMES = 2000
MILESTONES = {
    "command": "mpi_train.cli.commands.train:run",
    "step": "mpi_train.step.synchronous:Stepper.step",
}


def start(bench: Benchmark) -> Rows:
    """From the imports to the first step, without and then with the store."""
    for copies in ALKALI_COPIES:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train_data").write_text(bench.file("alkali").read_text() * copies)
            words = [f"--{name}_path={folder}/{name}" for name in ("train_data", "cache", "save")]
            words += ["--from_scratch", "--max_time", "0.001s", *bench.flags]
            for turn in ("first", "second"):
                (found,) = timed_command(words, MILESTONES)
                seconds = found["step"][0][0][CPU] - found["command"][0][0][CPU]
                yield {"copies": copies, "start": turn, "s": seconds, "GB": found["private GB"]}


def parsing(bench: Benchmark) -> Rows:
    """CPU seconds for extended XYZ beside ASE, and for generated frames of each format."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "data.xyz")
        file.write_text(bench.file("alkali").read_text() * ALKALI_COPIES[0])
        yield {
            "ours": _seconds(partial(_read, file)),
            "ASE": _seconds(partial(ase.io.read, file, ":")),
        }
    for name, write in FORMATS.items():
        with tempfile.TemporaryDirectory() as folder:
            path = write(random_crystals(0, SAMPLE_FRAMES), Path(folder))
            yield {"format": name, "s": _seconds(partial(_read, path, type_map=("Cu", "Au")))}


def _read(path: Path, **options: object) -> None:
    for _ in read_frames(find_sources([str(path)]), ReadOptions(**options), ReadNotes()):
        pass


def _seconds(work: Callable[[], object]) -> float:
    """The second of two calls, since the first also imports."""
    return timeit.repeat(work, timer=time.process_time, repeat=2, number=1)[1]


CASES = (start, parsing)
