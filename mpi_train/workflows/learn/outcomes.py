"""Whether the result in a labeller's folder can be trusted, given how its command ended."""

import contextlib
import os
from pathlib import Path

from ase import Atoms

from mpi_train.config.learn import LearnConfig
from mpi_train.console import logger
from mpi_train.data.readers import ReadNotes
from mpi_train.records import Frame
from mpi_train.tables import Row
from mpi_train.workflows.learn.folder import read_record
from mpi_train.workflows.learn.frames import has_same_labels, labelled_atoms
from mpi_train.workflows.learn.results import NoLabel, Pending, read_label
from mpi_train.workflows.learn.supervisor import OUTCOME, OUTPUT, STARTED


def result_in(folder: Path, asked: Atoms, config: LearnConfig) -> Frame | NoLabel:
    """The label, or why there is none. A labeller without an outcome may still have finished."""
    outcome, notes = read_record(folder / OUTCOME) or {}, ReadNotes()
    result: Frame | NoLabel
    try:
        result = read_label(folder, asked, config, notes)
    except NoLabel as failure:
        result = failure
    if has_ended_badly(folder):
        result = _after_a_bad_end(folder, outcome, result, bool(config.label_file))
    for warning in notes.warnings if isinstance(result, Frame) else ():
        logger.warning(warning)
    return result


def result_left_in(folder: Path, asked: Atoms, config: LearnConfig) -> Frame | NoLabel:
    """Likewise, in a closed round, whose labellers nobody waits for."""
    result = result_in(folder, asked, config)
    if isinstance(result, Frame) and not (config.label_file or (folder / OUTCOME).exists()):
        return Pending(
            f"Its labeller was killed, so {result.origin.path} may be from an early stage. If it "
            "is the final result, name it with --label_file."
        )
    return result


def later_stage_in(
    folder: Path, asked: Atoms, in_use: Atoms, config: LearnConfig
) -> Frame | NoLabel | None:
    """A newer result than `in_use`, if a job outlived its command and has gone on since."""
    try:
        frame = read_label(folder, asked, config)
    except NoLabel as failure:
        return failure if isinstance(failure, Pending) else None
    return None if has_same_labels(labelled_atoms(frame), in_use) else frame


def has_ended_badly(folder: Path) -> bool:
    outcome = read_record(folder / OUTCOME) or {}
    return bool(outcome.get("timed_out") or outcome.get("status"))


def left_out_warning(folder: Path, reason: str) -> str:
    return f"{folder} is left out. {reason}"


def _after_a_bad_end(
    folder: Path, outcome: Row, result: Frame | NoLabel, is_named: bool
) -> Frame | NoLabel:
    """What the command left may be from an early stage. What came later is from a job it began."""
    if outcome["timed_out"]:
        cause = (
            f"It took longer than --label_timeout, and was ended after {outcome['seconds']:g} s."
        )
    else:
        cause = f"The command failed with status {outcome['status']}.{_last_line(folder)}"
    if isinstance(result, Pending):
        return Pending(f"{cause} {result}")
    if isinstance(result, NoLabel) and outcome["timed_out"]:
        return Pending(f"{cause} A result that comes later is still read. So far: {result}")
    if isinstance(result, NoLabel):
        return NoLabel(cause)
    path, ended = Path(result.origin.path), (folder / OUTCOME).stat().st_mtime
    with contextlib.suppress(OSError):  # in a copy of the folder, all files may be of one age
        ended = max(ended, (folder / STARTED).stat().st_mtime + outcome.get("seconds", 0) - 1)
    if path.stat().st_mtime > ended or (outcome["timed_out"] and is_named):
        return result
    return Pending(
        f"{cause} {path} is from before that, so it may be from an early stage. If it is the "
        "final result, run `touch` on it, and repeat the command."
    )


def _last_line(folder: Path) -> str:
    with contextlib.suppress(OSError, IndexError), (folder / OUTPUT).open("rb") as stream:
        stream.seek(max(stream.seek(0, os.SEEK_END) - 1000, 0))
        line = stream.read().decode(errors="replace").strip().splitlines()[-1]
        return f" {OUTPUT} ends with {line[-200:]!r}"
    return ""
