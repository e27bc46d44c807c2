"""A training's settings file says how to read that training's files. Others may differ."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpi_train.config.option import fields_of
from mpi_train.config.reading import ReadOptions
from mpi_train.config.toml_file import values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.data.readers.keys import is_usual
from mpi_train.errors import InputError
from mpi_train.records import LABELS, Frame
from mpi_train.run_folder.folder import CONFIG

# The options that change what a file's numbers mean, each with the value that changes nothing.
AS_WRITTEN = {
    "length_unit": "A",
    "energy_unit": "eV",
    "forces_unit": "eV/A",
    "stress_unit": "eV/A^3",
    "stress_order": "voigt",
    "type_map": None,
}
GEOMETRY = ("numbers", "positions", "cell")
DATA_OPTIONS = ("train_data_path", "valid_data_path", "test_data_path")


class TrainingFile(NamedTuple):
    path: Path
    values: dict[str, Any]
    runs: Sequence[str]  # models or run folders that may have been trained with it

    def own_sources(self, names: Iterable[str]) -> set[Path]:
        """Those that it names, and those that a run has read with its values for `names`."""
        trainings = [{"train_data_path": ("train.xyz", "test.xyz")} | self.values]
        for run in (self.values.get("save_path", TrainConfig.save_path), *self.runs):
            path = Path(run).expanduser()
            with contextlib.suppress(InputError):  # it is no run
                folder = path.parent if path.is_file() else path
                stored = values_from_toml(TrainConfig, folder / CONFIG)
                if all(stored.get(name) == self.values[name] for name in names):
                    trainings.append(stored)
        sources = set[Path]()
        for pattern in {p for own in trainings for key in DATA_OPTIONS for p in own.get(key, ())}:
            with contextlib.suppress(InputError):  # it has gone
                sources.update(source.resolve() for source in find_sources([pattern]))
        return sources


def refuse_borrowed_units(
    patterns: Sequence[str], options: ReadOptions, taken: Iterable[str], training: TrainingFile
) -> None:
    """If the options that were `taken` from the training would change a file that is not its."""
    names = [name for name in AS_WRITTEN if name in taken]
    names = [name for name in names if getattr(options, name) != getattr(ReadOptions, name)]
    if not names:
        return
    plain = _without(options, names)
    own = training.own_sources(names)
    for source in find_sources(patterns):
        notes = ReadNotes()
        if source.resolve() in own or not (changed := _first_change(source, options, plain, notes)):
            continue
        acting = [
            name
            for name in names
            if _first_change(source, options, _without(options, [name]), ReadNotes())
        ] or names
        flags = " ".join(f"--{name} {_in_words(getattr(options, name))}" for name in acting)
        # A file that has the training's own names for the labels was written in the same way.
        named = ",".join(training.values.get(f"{label}_key", "") for label in LABELS).split(",")
        is_alike = any(
            k in named and not is_usual(k) for ks in notes.label_keys.values() for k in ks
        )
        if is_alike and changed == "labels":
            logger.warning(f"{source} has the keys of {training.path}, so it is read with {flags}.")
            continue
        others = " ".join(f"--{name} {AS_WRITTEN[name] or '...'}" for name in acting)
        raise InputError(
            f"{source} is none of the training's files, and the settings in {training.path} would "
            f"change how its {changed} are read. If they hold for this file too, pass {flags}. If "
            f"not, give its own, as in {others}."
        )


def _without(options: ReadOptions, names: list[str]) -> ReadOptions:
    kept = fields_of(ReadOptions).keys() - names
    return ReadOptions(**{name: getattr(options, name) for name in kept})


def _first_change(
    source: Path, options: ReadOptions, plain: ReadOptions, notes: ReadNotes
) -> str | None:
    """What `options` give otherwise than `plain`: structures, labels, or nothing."""
    pairs = zip_longest(_frames(source, options, notes), _frames(source, plain, ReadNotes()))
    for pair in pairs:
        for part, fields in (("structures", GEOMETRY), ("labels", LABELS)):
            for field in fields:
                one, other = (np.array(getattr(frame, field, None)) for frame in pair)
                if not np.array_equal(one, other):
                    return part
    return None


def _frames(source: Path, options: ReadOptions, notes: ReadNotes) -> Iterator[Frame]:
    """Up to the first fault, which the command will report when it reads the file."""
    with contextlib.suppress(InputError):
        yield from read_frames([source], options, notes, require_keys=False, needs=Needs(()))


def _in_words(value: str | tuple[str, ...]) -> str:
    return value if isinstance(value, str) else " ".join(value)
