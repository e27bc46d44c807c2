"""The run folder of `learn`. Its files are the loop's whole state, and only rank 0 has them.

Each phase of a round ends by writing one JSON file, so a phase without its file is done again.
"""

import itertools
import json
from pathlib import Path
from typing import Any

from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.files import (
    LEARN_IDENTITY,
    LEARN_TRAINING,
    explaining_write_errors,
    numbered_path,
    write_json,
    write_whole,
)
from mpi_train.run_folder.folder import CHECKPOINT, RECORDS, RunFolder
from mpi_train.tables import Row

IDENTITY, LOG, LABELLED, ROUNDS = LEARN_IDENTITY, "learn.log", "labelled.xyz", "rounds.jsonl"
READING = "reading.json"  # the options with which labels were last read
COMMITTEE = "committee"  # a link to the latest round's training
# In a round's folder, in the order in which they are written.
SELECTED, MD_ENDS, SELECTION = "selected.xyz", "md_ends.xyz", "selection.json"
LABELS, REVIEW, LABELLING = "labels", "review", "labelling.json"
TRAINING, TRAINED, FINAL = LEARN_TRAINING, "trained.json", "final"
SIDES = ("train", "valid")


class LearnFolder(RunFolder):
    def round(self, number: int) -> Path:
        """A round's folder. Round 0 has the labels that the user gave."""
        return self.path / "rounds" / str(number)

    def record(self, number: int, name: str) -> Row | None:
        return read_record(self.round(number) / name)

    def rounds_begun(self) -> int:
        number = 0
        while (self.round(number + 1) / SELECTION).exists():
            number += 1
        return number

    def closed_rounds(self) -> list[int]:
        """The numbers of those that have their labels."""
        numbers = range(self.rounds_begun() + 1)
        return [number for number in numbers if (self.round(number) / LABELLING).exists()]

    def labelling(self, number: int) -> Row:
        """A round's record of its labels, which is empty if it is not closed."""
        return self.record(number, LABELLING) or {}

    def accepted(self) -> list[str]:
        """The names of --accept that have come up."""
        lists = (self.labelling(number).get("accepted", ()) for number in self.closed_rounds())
        return list(dict.fromkeys(itertools.chain.from_iterable(lists)))

    def has_training_labels(self, number: int) -> bool:
        """Whether rounds up to `number` have any. Only corrected stored labels can leave none."""
        records = [self.labelling(own) for own in range(number + 1)]
        rows = (row for record in records for row in record.get("labels", ()))
        is_trained = (row.get("split") == "train" and not row["failure"] for row in rows)
        return bool(records[0].get("given")) or any(is_trained)

    def trainings(self) -> list[RunFolder]:
        """Their run folders, the latest first. Of the final ones, only the present model's."""
        paths = [self.round(number) / TRAINING for number in reversed(self.closed_rounds())]
        if committee := self.latest_committee():
            paths.insert(paths.index(committee), committee.with_name(FINAL))
        return list(map(RunFolder, paths))

    def latest_committee(self) -> Path | None:
        trained = [number for number in self.closed_rounds() if self.record(number, TRAINED)]
        return self.round(trained[-1]) / TRAINING if trained else None

    def require_same_start(self, identity: Row) -> None:
        """Refuses another `identity`: the options that cannot change once a label is asked for."""
        stored = read_record(self.path / IDENTITY)
        if stored is None and (found := self.holding((*RECORDS, LABELLED, ROUNDS, "rounds"))):
            raise InputError(
                f"{self.path} holds {found[0].name}, which is not from a run of learn. Choose "
                "another --save_path."
            )
        has_begun = self.rounds_begun() or (self.round(0) / LABELLING).exists()
        changed = [name for name in identity if stored and stored.get(name) != identity[name]]
        if has_begun and changed:
            raise InputError(
                f"The run in {self.path} began with another --{changed[0]}. Undo the change, or "
                f"start in another --save_path. --train_data_path {self.path / LABELLED} takes "
                "this run's labels along."
            )
        write_json(self.path / IDENTITY, identity)
        if (self.path / CHECKPOINT).exists():  # `train` has used the folder since
            self.move_aside()

    def follow_reading_options(self, options: Row) -> Row:
        """Labels on which training has failed are read again if `options` have changed.

        Others in use stay as they are, since the options may be meant for a new labeller. Returns
        the options of the job before.
        """
        stored = options | (read_record(self.path / READING) or {})
        if changed := [name for name in options if stored[name] != options[name]]:
            last = self.rounds_begun()
            is_open = self.record(last, LABELLING) and self.record(last, TRAINED) is None
            if is_open and self.read_summary().get("status") == "failed":
                aside = self._set_aside(last, (TRAINING, LABELLING, LABELLED), "failed")
                logger.info(
                    f"The labels of {self.round(last)} are read again. The failed attempt is kept "
                    f"in {aside}"
                )
            if self.closed_rounds() and changed[0] != "label_file":
                logger.warning(
                    f"--{changed[0]} has changed. That does not act on the labels that are in use."
                )
        write_json(self.path / READING, options)
        return {name: stored[name] for name in options}

    def set_aside_trainings(self, number: int) -> None:
        """Moves a round's models away, before the labels that they have seen are changed."""
        if (self.round(number) / TRAINING).exists():
            aside = self._set_aside(number, (FINAL, TRAINED, TRAINING), "superseded")
            logger.info(f"Round {number} is trained again. Its earlier models are kept in {aside}")

    def _set_aside(self, number: int, names: tuple[str, ...], word: str) -> Path:
        folder = self.round(number)
        aside = numbered_path(str(folder / word))
        with explaining_write_errors(aside):
            aside.mkdir()
            for name in names:
                if (folder / name).exists():
                    (folder / name).rename(aside / name)
        return aside


def read_record(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it, or remove it.") from None


def write_file(path: Path, content: bytes) -> None:
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
