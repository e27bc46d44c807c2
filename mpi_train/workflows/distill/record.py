"""A distillation's record of its plan and progress: a new one, or the one to continue."""

import dataclasses
import math
import os
from collections import Counter
from pathlib import Path

import numpy as np

from mpi_train.config.distill import DEFAULT_ATOMS, FEWEST_BY_DEFAULT, DistillConfig
from mpi_train.config.given import is_given
from mpi_train.console import logger
from mpi_train.data.readers import find_sources
from mpi_train.errors import InputError
from mpi_train.files import PARTIAL_SUFFIX, explaining_write_errors, write_json
from mpi_train.inference.committee import find_models
from mpi_train.launcher import is_automatic_restart
from mpi_train.model.files import model_digest
from mpi_train.run_folder.folder import MODEL_FILES, MODEL_LABELLED, RUN_FILES, RunFolder
from mpi_train.workflows.distill.given_data import GivenData, Sources
from mpi_train.workflows.distill.teacher import Teacher, ThermalMotion, measure_motion

FORMAT = 2
DISTILLATION = "distillation.json"
UNFINISHED = f".{MODEL_LABELLED}.unfinished"
OWN_FILES = (DISTILLATION, MODEL_LABELLED, UNFINISHED)
MEASURED_STRUCTURES = 24


@dataclasses.dataclass
class Record:
    """What distillation.json holds."""

    teacher: str  # as the frames are stamped
    teacher_digests: list[str]
    data_digest: str
    structures: int  # that are asked for
    seed: int
    temperature: float  # K
    amplitudes: dict[str, float]  # Å
    overwrote: bool = False  # an earlier run, which a mirror may still have
    batches: int = 0  # that are on the disk
    length: int = 0  # of those, in bytes
    kinds: dict[str, int] = dataclasses.field(default_factory=dict)  # their frames, by config_type
    held_out: list[int] = dataclasses.field(default_factory=list)  # places in the given structures
    format: int = FORMAT  # when the run began

    @property
    def motion(self) -> ThermalMotion:
        return ThermalMotion(self.temperature, self.amplitudes)

    def write(self, folder: RunFolder) -> None:
        folder.require_in_place()
        write_json(folder.path / DISTILLATION, dataclasses.asdict(self))

    def append(self, folder: RunFolder, text: bytes, kinds: list[str]) -> None:
        """Adds one batch. The frames reach the disk before the record counts them."""
        folder.require_in_place()
        path = folder.path / UNFINISHED
        with explaining_write_errors(path), path.open("ab") as stream:
            stream.truncate(self.length)  # a killed job may have written more
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        self.batches, self.length = self.batches + 1, self.length + len(text)
        self.kinds = dict(Counter(self.kinds) + Counter(kinds))
        self.write(folder)

    def rewind_if_frames_are_lost(self, folder: RunFolder) -> None:
        path = folder.path / UNFINISHED
        if (path.stat().st_size if path.exists() else 0) < self.length:
            self.batches, self.length, self.kinds = 0, 0, {}

    def require_unchanged(
        self, config: DistillConfig, teacher_digests: list[str], data: GivenData
    ) -> None:
        changes = [
            f"--{name} was {getattr(self, name)} and is now {getattr(config, name)}"
            for name in ("structures", "temperature", "seed")
            if is_given(config, name) and getattr(config, name) != getattr(self, name)
        ]
        if teacher_digests != self.teacher_digests:
            changes.append(f"--load_model_path is not its teacher, {self.teacher}")
        if data.digest != self.data_digest and not data.is_read_otherwise:
            changes.append("the structures of --train_data_path have changed")
        if changes:
            raise InputError(
                f"The distillation in {config.save_path} cannot be continued: "
                f"{'; '.join(changes)}. Undo the change, or start a new run in another "
                "--save_path, or here with --overwrite."
            )


def claim_folder(config: DistillConfig, folder: RunFolder) -> tuple[Record | None, bool]:
    """Locks it, on rank 0. Returns the record to continue, and whether to overwrite."""
    inputs = find_models(config.load_model_path)
    for patterns in (config.train_data_path, config.valid_data_path, config.test_data_path):
        inputs += find_sources(patterns) if patterns else []
    folder.claim()
    for leftover in folder.holding((f".{DISTILLATION}.*{PARTIAL_SUFFIX}",)):
        leftover.unlink(missing_ok=True)
    named = [Path(name).expanduser() for name in config.train_data_path]
    _refuse_to_move(inputs, folder, RUN_FILES)
    _refuse_to_move(named, folder, OWN_FILES)
    if folder.decide_overwrite(config.overwrite, is_automatic_restart()):
        return None, True
    return _read_record(folder), False


def open_record(
    config: DistillConfig,
    folder: RunFolder,
    stored: Record | None,
    overwrites: bool,
    data: GivenData,
    teacher: Teacher,
) -> Record:
    """The stored record or a new one, on rank 0. Nothing changes until all input is accepted."""
    digests = list(map(model_digest, find_models(config.load_model_path)))
    if stored is not None and stored.batches:
        stored.require_unchanged(config, digests, data)
        return stored
    if held_out := data.draw_held_out(config.seed):
        logger.info(f"{len(held_out):,} of the structures are not varied, but judge the student")
    sources = Sources(data.holding_out(held_out).varied, config.seed)
    count = max(MEASURED_STRUCTURES, sources.with_every_element)
    sample = [sources[index] for index in range(min(count, len(sources)))]
    motion = measure_motion(sample, teacher, config.temperature)
    usual = math.ceil(DEFAULT_ATOMS / np.mean([len(atoms) for atoms in sample]))
    structures = config.structures or max(usual, FEWEST_BY_DEFAULT)
    record = Record(teacher.name, digests, data.digest, structures, config.seed, *motion)
    record.held_out = held_out
    record.overwrote = overwrites or bool(stored and stored.overwrote)
    if overwrites:
        folder.move_aside((*RUN_FILES, *OWN_FILES), is_expected=True)
    elif stored is None:
        folder.make_room(set(), overwrites=False)
    record.write(folder)
    return record


def _read_record(folder: RunFolder) -> Record | None:
    """The stored record, or None for a folder that is free for a new distillation."""
    if stored := folder.read_json(DISTILLATION):
        if stored.get("format") == 1:
            stored.setdefault("held_out", [])
        if stored.get("format") in (1, FORMAT) and stored.keys() == Record.__annotations__.keys():
            return Record(**stored)
        raise InputError(
            f"{folder.path / DISTILLATION} has been edited, or is from a later version of "
            "mpi_train. Upgrade, or start afresh with --overwrite."
        )
    if found := folder.holding((*MODEL_FILES, "checkpoint*.pt", *OWN_FILES)):
        raise InputError(
            f"{folder.path} holds {', '.join(path.name for path in found[:4])}, but no "
            "distillation to continue. Give the student a folder of its own, as in "
            "--save_path student."
        )
    return None


def _refuse_to_move(inputs: list[Path], folder: RunFolder, names: tuple[str, ...]) -> None:
    own = [path.resolve() for path in folder.holding(names)]
    for path in inputs:
        if any(map(path.resolve().is_relative_to, own)):
            raise InputError(
                f"{path} is an input, and would be replaced by the student's run in {folder.path}. "
                "Give the student a folder of its own, as in --save_path student."
            )
