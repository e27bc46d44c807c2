"""Finding the label that a labeller has left, and whether it can be trusted."""

import contextlib
import dataclasses
import glob
import json
import os
from pathlib import Path

import numpy as np
from ase import Atoms
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist

from mpi_train.config.accept import Doubts
from mpi_train.config.learn import LearnConfig
from mpi_train.config.reading import ReadOptions
from mpi_train.console import logger
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.data.readers.sources import XYZ_SUFFIXES
from mpi_train.errors import InputError
from mpi_train.records import Frame
from mpi_train.tables import Row
from mpi_train.workflows.learn.folder import read_record
from mpi_train.workflows.learn.frames import has_same_labels, labelled_atoms
from mpi_train.workflows.learn.supervisor import OUTCOME, OUTPUT, STARTED

STRUCTURE = "structure.xyz"
USUAL_READING: Row = dataclasses.asdict(ReadOptions()) | {"type_map": [], "label_file": None}
SILENT_ON_CONVERGENCE = (*XYZ_SUFFIXES, ".traj", ".db", ".aselmdb")
SAME_PLACE = 2e-3  # Å, which allows for the digits that codes print
SAME_ENERGY, SAME_FORCE = 1e-3, 1e-2  # eV/atom and eV/Å, between two files of one calculation


class NoLabel(Exception):
    """A labeller has left no label that can be used. The message says why, in sentences."""


class Pending(NoLabel):
    """The label may be there, or on its way, so asking for it again could mean paying twice."""


def reading_of(config: LearnConfig) -> Row:
    """The flags by which results are read, as JSON values, where they are not the defaults."""
    values = json.loads(json.dumps({name: getattr(config, name) for name in USUAL_READING}))
    return {name: value for name, value in values.items() if value != USUAL_READING[name]}


def with_reading(config: LearnConfig, reading: Row) -> LearnConfig:
    return dataclasses.replace(config, **USUAL_READING | reading)


def result_in(folder: Path, asked: Atoms, config: LearnConfig) -> Frame | NoLabel:
    """The label, or why there is none. A labeller without an outcome may still have finished."""
    outcome, notes = read_record(folder / OUTCOME) or {}, ReadNotes()
    result = read_label(folder, asked, config, notes)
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
    result = read_label(folder, asked, config)
    if isinstance(result, NoLabel):
        return result if isinstance(result, Pending) else None
    return None if has_same_labels(labelled_atoms(result), in_use) else result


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


def read_label(
    folder: Path, asked: Atoms, config: LearnConfig, notes: ReadNotes | None = None
) -> Frame | NoLabel:
    """Finds it, or why there is none. A damaged or foreign file does not hide a good one.

    `notes` gets the readers' warnings about the label's own file.
    """
    pattern = folder if config.label_file is None else folder / config.label_file
    if config.label_file and not pattern.exists():
        pattern = Path(glob.escape(str(folder)), config.label_file)
    try:
        sources = find_sources([str(pattern)])
    except InputError as error:
        return _without_the_named_file(str(error), folder, asked, config)
    labels, failures, notes = list[Frame](), list[Exception](), notes or ReadNotes()
    objection, is_vouched_for = "", False  # of the DFT code's own output
    for source in sources:
        own, is_of_the_code = ReadNotes(), source.suffix not in SILENT_ON_CONVERGENCE
        try:
            found = _label_in(source, asked, config, own)
        except (NoLabel, InputError) as error:
            failures.append(error)
            if is_of_the_code and own.left_out and isinstance(error, NoLabel):
                objection = objection or str(error)
        else:
            labels += found
            notes.warnings += own.warnings if found else []
            is_vouched_for |= bool(found) and is_of_the_code
    if not labels:
        kind = Pending if any(isinstance(own, Pending) for own in failures) else NoLabel
        nothing = "The command left no file with an energy and forces that can be read."
        return kind(" ".join(map(str, failures[:3])) or nothing)
    # ASE's calculators return the numbers of an unconverged or biased run, which a script saves.
    if objection and not is_vouched_for:
        return NoLabel(
            f"{objection} If {labels[0].origin.path} is from another calculation, name it "
            "with --label_file."
        )
    label = max(labels, key=lambda frame: frame.stress is not None)
    for other in labels:
        if not _agree(label, other):
            return Pending(
                f"{label.origin.path} and {other.origin.path} hold different labels. Choose one "
                "with --label_file."
            )
    return label


def _without_the_named_file(
    message: str, folder: Path, asked: Atoms, config: LearnConfig
) -> NoLabel:
    """A slip in --label_file must not pass for a failed calculation."""
    if config.label_file:
        other = read_label(folder, asked, dataclasses.replace(config, label_file=None))
        if isinstance(other, NoLabel):
            return type(other)(message)
        return Pending(f"{message} But {other.origin.path} has a label. Correct --label_file.")
    return NoLabel(message)


def _label_in(source: Path, asked: Atoms, config: LearnConfig, notes: ReadNotes) -> list[Frame]:
    """The first for that structure, since a relaxation moves on from it; or none without labels."""
    trained = ("energy", "forces", "stress")
    needs = Needs(trained[: 3 - (config.include_stresses is False)], config.accept)
    frames = read_frames([source], config, notes, require_keys=False, needs=needs)
    labelled = [frame for frame in frames if frame.has_labels]
    if not labelled:
        if notes.left_out:
            raise NoLabel(f"{next(iter(notes.left_out))}.")
        if notes.doubts:
            raise Pending(" ".join(next(iter(notes.doubts.values()))))
        return []
    differences = [difference(asked, frame) for frame in labelled]
    left_out = "".join(f" Left out: {reason}." for reason in list(notes.left_out)[:1])
    if all(differences):
        raise NoLabel(f"{source} is for the wrong structure: {differences[0]}.{left_out}")
    try:
        for name, (cause, mend) in notes.doubts.items():
            Doubts(config.accept).refuse(name, cause, mend)
    except InputError as error:
        raise Pending(str(error)) from None
    frame = labelled[differences.index("")]
    for label in trained[not config.include_energy : 2 + bool(config.include_stresses)]:
        if getattr(frame, label) is None:
            raise NoLabel(f"{source} has no {label}.{left_out}")
    return [frame]


def difference(asked: Atoms, found: Frame) -> str:
    """How two structures differ, in words, or "" if only in order, orientation and origin."""
    if not np.array_equal(np.sort(asked.numbers), np.sort(found.numbers)):
        return f"it has {Atoms(found.numbers).symbols.formula:metal}"
    if (asked.pbc & ~found.pbc).any():
        return "it is not periodic"
    moved = "its atoms are in other places"
    if not (asked.pbc.any() or (found.pbc.any() and _has_the_cell(asked, found))):
        return "" if _has_the_distances(asked, found) else moved
    if not _has_the_cell(asked, found):
        return "it has another cell"
    return "" if _has_the_sites(asked, found) else moved


def _has_the_cell(asked: Atoms, found: Frame) -> bool:
    """By lengths and diagonals, which no rotation changes."""
    corners = [np.vstack([np.zeros(3), cell]) for cell in (asked.cell.array, found.cell)]
    ours, theirs = (cdist(own, own) for own in corners)
    return np.allclose(ours, theirs, rtol=0, atol=SAME_PLACE)


def _has_the_sites(asked: Atoms, found: Frame) -> bool:
    """Along the cell's own axes, with the element as a fourth coordinate."""
    box = np.append(asked.cell.lengths(), 1000.0)

    def sites(numbers: np.ndarray, fractions: np.ndarray) -> np.ndarray:
        return np.column_stack([fractions % 1 % 1 * box[:3], numbers]) % box

    ours, theirs = asked.get_scaled_positions(), found.positions @ np.linalg.inv(found.cell)
    tree = cKDTree(sites(found.numbers, theirs), boxsize=box)
    for partner in np.flatnonzero(found.numbers == asked.numbers[0]):
        gaps, _ = tree.query(sites(asked.numbers, ours + theirs[partner] - ours[0]))
        if gaps.max() < SAME_PLACE:
            return True
    return False


def _has_the_distances(asked: Atoms, found: Frame) -> bool:
    def distances(own: Atoms | Frame, first: int, second: int) -> np.ndarray:
        groups = own.positions[own.numbers == first], own.positions[own.numbers == second]
        return np.sort(cdist(*groups), axis=None)

    elements = np.unique(asked.numbers)
    return all(
        np.abs(distances(asked, one, other) - distances(found, one, other)).max() < SAME_PLACE
        for one in elements
        for other in elements
    )


def _agree(one: Frame, other: Frame) -> bool:
    sizes = [np.sort(np.linalg.norm(np.array(own.forces), axis=1)) for own in (one, other)]
    gap = abs((one.energy or 0) - (other.energy or 0)) / len(one.numbers)
    return gap < SAME_ENERGY and np.abs(sizes[0] - sizes[1]).max() < SAME_FORCE
