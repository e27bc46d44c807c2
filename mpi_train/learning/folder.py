"""The run folder of `learn`. Its files are the loop's whole state, and only rank 0 has them.

Each phase of a round ends by writing one JSON file, so a phase without its file is done again.
"""

import itertools
import json
from pathlib import Path
from typing import Any

from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.files import LEARN_IDENTITY, LEARN_TRAINING, explaining_write_errors, write_whole
from mpi_train.run.folder import CHECKPOINT, RECORDS, RunFolder
from mpi_train.tables import Row

IDENTITY, LOG, LABELLED, ROUNDS = LEARN_IDENTITY, "learn.log", "labelled.xyz", "rounds.jsonl"
READING = "reading.json"  # the options with which labels were last read
COMMITTEE = "committee"  # a link to the latest round's training
# In a round's folder, in the order in which they are written.
SELECTED, MD_ENDS, SELECTION = "selected.xyz", "md_ends.xyz", "selection.json"
LABELS, LABELLING = "labels", "labelling.json"
TRAINING, TRAINED, FINAL = LEARN_TRAINING, "trained.json", "final"
SIDES = ("train", "valid")


class LearnFolder(RunFolder):
    def round(self, number: int) -> Path:
        """Round 0 has the labels that the user gave."""
        return self.path / "rounds" / str(number)

    def record(self, number: int, name: str) -> Row | None:
        return read_record(self.round(number) / name)

    def rounds_begun(self) -> int:
        number = 0
        while (self.round(number + 1) / SELECTION).exists():
            number += 1
        return number

    def require_same_start(self, identity: Row) -> None:
        """`identity` has a value for each option that cannot change once a label is asked for."""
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
        write_record(self.path / IDENTITY, identity)
        if (self.path / CHECKPOINT).exists():  # `train` has used the folder since
            self.move_aside()

    def follow_reading_options(self, options: Row) -> None:
        """Labels on which training has failed are read again if `options` have changed.

        Others stay as they are, since the options may be meant for a new labeller.
        """
        stored, options = read_record(self.path / READING), json.loads(json.dumps(options))
        if changed := [name for name in options if stored and stored.get(name) != options[name]]:
            last = self.rounds_begun()
            is_open = self.record(last, LABELLING) and self.record(last, TRAINED) is None
            if is_open and self.read_summary().get("status") == "failed":
                self._reopen(last)
            if any(self.record(number, LABELLING) for number in range(last + 1)):
                logger.warning(
                    f"--{changed[0]} has changed. That does not act on the labels that are in "
                    "use, nor on the results that their rounds left out."
                )
        write_record(self.path / READING, options)

    def _reopen(self, number: int) -> None:
        folder = self.round(number)
        names = (folder / f"failed-{n}" for n in itertools.count(1))
        aside = next(name for name in names if not name.exists())
        with explaining_write_errors(aside):
            aside.mkdir()
            for name in (TRAINING, LABELLING, LABELLED):
                if (folder / name).exists():
                    (folder / name).rename(aside / name)
        logger.info(f"The labels of {folder} are read again. The failed attempt is kept in {aside}")


def read_record(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore it, or remove it.") from None


def write_record(path: Path, record: Row) -> None:
    write_file(path, json.dumps(record, indent=1).encode() + b"\n")


def write_file(path: Path, content: bytes) -> None:
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, content)
