"""The run folder of `distill`: its record, and the summary and log around the training."""

import contextlib
import dataclasses
import math
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpi_train import __version__
from mpi_train.config.distill import DEFAULT_ATOMS, FEWEST_BY_DEFAULT, DistillConfig
from mpi_train.config.given import is_given
from mpi_train.console import logger
from mpi_train.data.readers import find_sources
from mpi_train.errors import InputError
from mpi_train.files import PARTIAL_SUFFIX, SUMMARY, explaining_write_errors, write_json
from mpi_train.inference.committee import find_models
from mpi_train.launcher import is_automatic_restart
from mpi_train.model.files import model_digest
from mpi_train.report.page import mark_the_end, redraw_report
from mpi_train.run_folder.folder import (
    LOG,
    MODEL_FILES,
    MODEL_LABELLED,
    OVERWRITE_PENDING,
    RUN_FILES,
    RunFolder,
)
from mpi_train.run_folder.log import WarningList
from mpi_train.session import Session
from mpi_train.tables import Row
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


@contextlib.contextmanager
def outside_the_training(session: Session, folder: RunFolder) -> Iterator[None]:
    """Records an early end of the work within, and then lets go of the folder. Collective."""

    def write_end(status: str, message: str) -> None:
        if folder.holding((DISTILLATION,)):  # or else it is another command's run
            mark_the_end(folder, session.log.warnings, status, message)

    try:
        with session.recording_the_end(write_end):
            yield
    finally:
        folder.release()
        session.log.close()


def begin_phase(session: Session, folder: RunFolder, phase: str) -> None:
    """Opens the log, and makes the summary say "running" and name the phase. Collective."""

    def begin() -> None:
        session.log.open(folder.path / LOG)
        write_phase(session, folder, phase, "running")
        redraw_report(folder)

    session.watchdog.activity = f"the {phase}"
    session.log.relay_warnings()
    session.world.on_root(begin)


def write_phase(session: Session, folder: RunFolder, phase: str, status: str, **more: str) -> None:
    summary = {"versions": {"mpi_train": __version__}} | folder.read_summary()
    summary.pop("message", None)
    session.log.warnings.take_over(summary, "run")
    now = {"status": status, "phase": phase, "ranks": session.world.size}
    folder.write_summary(summary | now | more | session.log.warnings.for_summary())


def hand_over_to_training(folder: RunFolder, must_not_use_mirror: bool) -> bool:
    """Returns whether the training needs --overwrite, to pass over an earlier run's mirror."""
    with explaining_write_errors(folder.path):
        if must_not_use_mirror and not folder.holding(("checkpoint*.pt",)):
            (folder.path / OVERWRITE_PENDING).touch()  # so that it holds on a restart too
            (folder.path / SUMMARY).touch()  # the marker goes when this is moved aside
            return True
        # A new training would take the labelling's summary for an earlier run's.
        if "epochs" not in folder.read_summary():
            (folder.path / SUMMARY).unlink(missing_ok=True)
    return False


def write_outcome(
    folder: RunFolder, comparison: Row, accepted: list[str], warnings: WarningList
) -> None:
    """Completes the training's summary and report."""
    summary = folder.read_summary() | {"status": "finished", "distillation": comparison}
    del summary["phase"]
    summary["accepted"] = list(dict.fromkeys([*summary["accepted"], *accepted]))
    summary |= warnings.for_summary()
    summary.pop("test", None)
    if test := comparison["models"]["student"]["errors"].get("test"):
        summary["test"] = test
    folder.write_summary(summary)
    redraw_report(folder)
