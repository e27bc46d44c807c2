"""Bringing the labels of a loop that release 0.2 began up to date, once.

Its files state neither their units nor the DFT settings, its labels were never reviewed together,
and it misread some outputs. The loop keeps its frames and its split.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import cache, partial

from ase import Atoms

from mpi_train.config.accept import DOUBTS
from mpi_train.config.learn import LearnConfig
from mpi_train.console import logger
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.errors import InputError
from mpi_train.files import write_json
from mpi_train.records import Frame
from mpi_train.startup.earlier_frames import corrected_in, rows_today
from mpi_train.tables import Row
from mpi_train.workflows.learn import folder as files
from mpi_train.workflows.learn.folder import LearnFolder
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
SAME_VALUE = 2e-4  # Å, eV and so on. Release 0.2 took fewer digits, and other constants.
Reread = tuple[Frame | NoLabel, str | None]  # a label today, and what its reader has corrected


def upgrade(trainings: Trainings, reading: Row) -> None:
    """Reads the old labels again, with the `reading` options that they last had. Collective."""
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
            write_json(folder.round(number) / files.LABELLING, record)

    world.on_root(mark)


def _old_rounds(folder: LearnFolder) -> list[int]:
    return [n for n in folder.closed_rounds() if "accepted" not in folder.labelling(n)]


def _read_again(folder: LearnFolder, number: int, config: LearnConfig) -> None:
    """Values change only in files whose reader has changed, since the flags may have too."""
    path, record = folder.round(number) / files.LABELLED, folder.labelling(number)
    stored = labels_in_use(folder, [number])
    found = _results(folder, number, stored, config) if number else _given_labels(stored, config)
    kept, rows, changes = [], {row["folder"]: row for row in record["labels"]}, []
    for atoms, (now, correction) in zip(stored, found, strict=True):
        if isinstance(now, Frame):
            corrected = labelled_atoms(now)
            if correction and not has_same_labels(corrected, atoms, SAME_VALUE):
                corrected.info |= {key: atoms.info[key] for key in OWN_KEYS if key in atoms.info}
                atoms = corrected
                changes.append(f"as {now.origin}, whose reader was corrected for {correction}")
            atoms.info |= stated_keys(now)
        elif correction:
            rows.get(atoms.info.get("label_folder"), {})["failure"] = str(now)
            changes.append(str(now).rstrip("."))
            continue
        kept.append(atoms)
    if changes:
        logger.warning(
            f"An earlier release misread {len(changes)} of the labels in {path} ({changes[0]}). "
            "They are now corrected or left out, and the models that saw them are trained again."
        )
        for later in range(number, folder.rounds_begun() + 1):
            folder.set_aside_trainings(later)
        # The errors before training were against the wrong values.
        record = {"labels": [row | {"force_rmse": None} for row in rows.values()]}
        record |= {} if number else {"given": len(kept)}
        write_json(path.with_name(files.LABELLING), record)
    write_atoms(path, kept)


def _results(
    folder: LearnFolder, number: int, stored: list[Atoms], config: LearnConfig
) -> Iterator[Reread]:
    asked = read_atoms(folder.round(number) / files.SELECTED)
    for atoms in stored:
        place = folder.path / atoms.info["label_folder"]
        result = read_label(place, asked[int(place.name)], config)
        if isinstance(result, Frame):
            yield result, corrected_in(result.origin.path)
        else:
            # A label stays where only its files are gone.
            frames = []
            with contextlib.suppress(InputError):
                frames = _frames([str(place)], config)
            corrections = (corrected_in(own.origin.path) for own in frames if own.remarks)
            yield result, next(filter(None, corrections), None)


def _given_labels(stored: list[Atoms], config: LearnConfig) -> Iterator[Reread]:
    try:
        frames = _frames([*config.train_data_path, *config.valid_data_path], config)
    except InputError as error:
        logger.warning(f"The given labels stay as an earlier release read them. Today: {error}")
        frames = []
    then = [(str(own.info["source_file"]), int(own.info["source_frame"])) for own in stored]
    correction = cache(corrected_in)
    for row in rows_today(then, [frame.origin[:2] for frame in frames]):
        if row < 0:
            yield NoLabel(), None
            continue
        frame = frames[row]
        failure = NoLabel(": ".join([str(frame.origin), *frame.remarks]))
        yield frame if frame.has_labels else failure, correction(frame.origin.path)


def _frames(patterns: list[str], config: LearnConfig) -> list[Frame]:
    sources = find_sources(patterns) if patterns else []
    return list(read_frames(sources, config, ReadNotes(), require_keys=False))
