"""Bringing the labels of a loop that release 0.2 began up to date, once.

Its files state neither their units nor the DFT settings, its labels were never reviewed together,
and it misread some outputs. The loop keeps its frames and its split.
"""

import dataclasses
from functools import partial

from ase import Atoms

from mpi_train.config.accept import DOUBTS
from mpi_train.config.learn import LearnConfig
from mpi_train.console import logger
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.errors import InputError
from mpi_train.records import Frame
from mpi_train.tables import Row
from mpi_train.workflows.learn import folder as files
from mpi_train.workflows.learn.folder import LearnFolder, write_record
from mpi_train.workflows.learn.frames import (
    has_same_labels,
    labelled_atoms,
    labels_in_use,
    read_atoms,
    stated_keys,
    write_atoms,
)
from mpi_train.workflows.learn.results import NoLabel, read_label, reading_of, with_reading
from mpi_train.workflows.learn.trainings import Trainings

# With these, the review warns that a new loop would be refused, and a stored one still goes on.
TOLERATED = ("charge_or_spin", "energy_offsets", "label_scale", "mixed_settings", "stress_order")
OWN_KEYS = ("split", "round", "label_folder", "source_file", "source_frame")


def upgrade(trainings: Trainings, reading: Row) -> None:
    """Collective. `reading` has the options with which the labels were last read."""
    session, folder, config = trainings.session, trainings.folder, trainings.config
    world = session.world
    if not (numbers := world.from_root(partial(_old_rounds, folder))):
        return
    with session.log.warnings.about("run"):
        as_then = dataclasses.replace(with_reading(config, reading), accept=tuple(DOUBTS))
        for number in numbers:
            world.on_root(partial(_read_again, folder, number, as_then))
    accepted = []
    if world.from_root(lambda: folder.has_training_labels(numbers[-1])):
        start = str(world.from_root(folder.latest_committee) or config.load_model_path)
        accept = (*config.accept, *TOLERATED)
        accepted = trainings.review_round(numbers[-1], start, [], accept=accept)

    def mark() -> None:
        if tolerated := [name for name in accepted if name not in config.accept]:
            with session.log.warnings.about("run"):
                logger.warning(
                    f"A new loop would refuse these labels ({', '.join(tolerated)}). This one goes "
                    "on as if that were accepted, since an earlier release began it."
                )
        for number in numbers:
            record: Row = folder.labelling(number) | {"accepted": accepted}
            record.pop("new_rmse_v", None)  # which was always 0
            for row in record["labels"]:
                row["reading"] = reading_of(as_then)
            write_record(folder.round(number) / files.LABELLING, record)

    world.on_root(mark)


def _old_rounds(folder: LearnFolder) -> list[int]:
    return [n for n in folder.closed_rounds() if "accepted" not in folder.labelling(n)]


def _read_again(folder: LearnFolder, number: int, config: LearnConfig) -> None:
    """Values change only where a reader says that it has changed, since the flags may have too."""
    path, record = folder.round(number) / files.LABELLED, folder.labelling(number)
    stored, notes = labels_in_use(folder, [number]), ReadNotes()
    if number:
        found = _results(folder, number, stored, config, notes)
    else:
        found = _given_labels(len(stored), config, notes)
    kept, rows, changed = [], {row["folder"]: row for row in record["labels"]}, 0
    for atoms, (now, is_corrected) in zip(stored, found, strict=True):
        if isinstance(now, Frame):
            if is_corrected and not has_same_labels(corrected := labelled_atoms(now), atoms):
                corrected.info |= {key: atoms.info[key] for key in OWN_KEYS if key in atoms.info}
                atoms, changed = corrected, changed + 1
            atoms.info |= stated_keys(now)
        elif is_corrected:
            rows.get(atoms.info.get("label_folder"), {})["failure"] = str(now)
            changed += 1
            continue
        kept.append(atoms)
    if changed:
        what, place = next(iter(notes.corrections.items()))
        logger.warning(
            f"An earlier release misread {changed} of the labels in {path}, as in {place}: {what}. "
            "They are now corrected or left out, and the models that saw them are trained again."
        )
        for later in range(number, folder.rounds_begun() + 1):
            folder.set_aside_trainings(later)
        # The errors before training were against the wrong values.
        record = {"labels": [row | {"force_rmse": None} for row in rows.values()]}
        record |= {} if number else {"given": len(kept)}
        write_record(path.with_name(files.LABELLING), record)
    write_atoms(path, kept)


def _results(
    folder: LearnFolder, number: int, stored: list[Atoms], config: LearnConfig, notes: ReadNotes
) -> list[tuple[Frame | NoLabel, bool]]:
    """For each stored label, its result today, and whether a reader has changed there."""
    found: list[tuple[Frame | NoLabel, bool]] = []
    asked = read_atoms(folder.round(number) / files.SELECTED)
    for atoms in stored:
        place, own = folder.path / atoms.info["label_folder"], ReadNotes()
        result: Frame | NoLabel
        try:
            result = read_label(place, asked[int(place.name)], config, own)
        except NoLabel as failure:
            result = failure
        found.append((result, bool(own.corrections)))
        notes.corrections |= own.corrections
    return found


def _given_labels(
    count: int, config: LearnConfig, notes: ReadNotes
) -> list[tuple[Frame | NoLabel, bool]]:
    """Likewise. They are matched by their order, since their files may have moved."""
    try:
        frames = [
            frame if frame.has_labels else NoLabel()
            for patterns in (config.train_data_path, config.valid_data_path)
            for frame in read_frames(
                find_sources(patterns), config, notes, require_keys=False, needs=Needs()
            )
            if not frame.is_new_since_0_2 and (frame.has_labels or frame.was_label_in_0_2)
        ]
    except InputError as error:
        logger.warning(f"The given labels stay as an earlier release read them. Today: {error}")
        frames = []
    if len(frames) != count:
        return [(NoLabel(), False)] * count
    return [(frame, bool(notes.corrections)) for frame in frames]
