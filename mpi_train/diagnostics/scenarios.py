"""What is measured: structures, generated or read, in batches."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpi_train.config.bench import BenchConfig
from mpi_train.config.reading import ReadOptions
from mpi_train.data.dataset import Dataset, dataset_from_frames
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.data.synthetic import typical_frames
from mpi_train.diagnostics.models import CUTOFF, MAX_Z
from mpi_train.errors import InputError
from mpi_train.records import Frame, Integers

BATCH_SIZE, STEPS, DYNAMICS_STEPS = 16, 2, 10
MOST_STRUCTURES, MOST_ATOMS = 100_000, 10_000_000  # of an epoch, which is held in memory


@dataclass(frozen=True)
class Scenario:
    name: str
    frames: list[Frame]
    dataset: Dataset  # the same frames, with their neighbour lists
    batches: list[Integers]  # of one epoch

    @property
    def largest_batch(self) -> int:
        return int(np.argmax([self.dataset.edge_count[batch].sum() for batch in self.batches]))


def scenarios_for(config: BenchConfig) -> Iterator[Scenario]:
    for scenario in _data_sets(config):
        if config.task == "dynamics":
            steps = config.steps or DYNAMICS_STEPS
            _require_moderate_size(steps, len(scenario.frames[0].numbers))
            scenario = scenario_from(scenario.name, scenario.frames[:1] * steps, batch_size=1)
        yield scenario


def _data_sets(config: BenchConfig) -> Iterator[Scenario]:
    if config.data_path:
        yield _from_files(config)
        return
    for name in config.scenarios:
        batch_size = config.batch_size or (1 if name == "water" else BATCH_SIZE)
        count = batch_size * (config.steps or STEPS)
        _require_moderate_size(count, config.water_atoms if name == "water" else 1)
        yield scenario_from(name, typical_frames(name, count, config.water_atoms), batch_size)


def _require_moderate_size(structures: int, atoms_each: int = 1) -> None:
    if structures > MOST_STRUCTURES or structures * atoms_each > MOST_ATOMS:
        raise InputError(
            f"bench holds at most {MOST_STRUCTURES:,} structures and {MOST_ATOMS:,} atoms. Lower "
            "--steps, --batch_size or --water_atoms."
        )


def _from_files(config: BenchConfig) -> Scenario:
    batch_size = config.batch_size or BATCH_SIZE
    wanted = None if config.steps is None else config.steps * batch_size
    _require_moderate_size(wanted or 1)
    sources = find_sources(config.data_path)
    frames = list(itertools.islice(read_frames(sources, ReadOptions(), ReadNotes()), wanted))
    if not frames:
        raise InputError(f"{' '.join(config.data_path)} holds no structures.")
    heaviest = max(frames, key=lambda frame: frame.numbers.max())
    if heaviest.numbers.max() > MAX_Z:
        raise InputError(f"{heaviest.origin}: the models know elements up to {MAX_Z}.")
    frames = list(itertools.islice(itertools.cycle(frames), wanted or len(frames)))
    return scenario_from(Path(sources[0]).name, frames, batch_size)


def batches_of(frames: int, batch_size: int) -> list[Integers]:
    return np.split(np.arange(frames), range(batch_size, frames, batch_size))


def scenario_from(name: str, frames: list[Frame], batch_size: int) -> Scenario:
    batches = batches_of(len(frames), batch_size)
    return Scenario(name, frames, dataset_from_frames(frames, CUTOFF), batches)
