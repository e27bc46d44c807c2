"""Which set each of a run's frames is in, and the list by which a continued run finds it again."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.data.dataset import Dataset, Subset
from mpi_train.records import Integers

UNUSED, TRAINING, VALIDATION = range(3)


class FrameList(NamedTuple):
    """Of one option's files. Each column is int64 [frames], in the order of reading."""

    use: Integers  # UNUSED, TRAINING or VALIDATION
    file: Integers  # counted in the order of reading, since the files may move
    frame: Integers  # within its file
    fingerprint: Integers  # of the structure
    label_checksum: Integers

    @classmethod
    def of(cls, data: Dataset, use: Integers) -> "FrameList":
        file = np.cumsum(np.diff(data.place[:, 0], prepend=data.place[:1, 0]) != 0)
        columns = use, file, data.place[:, 1], data.fingerprint, data.label_checksum
        return cls(*(np.asarray(column).astype(np.int64) for column in columns))

    def rows_in(self, other: "FrameList") -> Integers:
        """[frames]: each one's row there, or -1. A corrected structure is known by its place."""
        if np.array_equal(self.fingerprint, other.fingerprint):
            return np.arange(len(self.use))
        rows = np.full(len(self.use), -1)
        for names in (("fingerprint", "file", "frame"), ("fingerprint",), ("file", "frame")):
            free = defaultdict[tuple[int, ...], deque[int]](deque)
            for row in np.setdiff1d(np.arange(len(other.use)), rows).tolist():
                free[other._key(names, row)].append(row)
            for row in np.flatnonzero(rows < 0).tolist():
                if alike := free[self._key(names, row)]:
                    rows[row] = alike.popleft()
        return rows

    def _key(self, names: tuple[str, ...], row: int) -> tuple[int, ...]:
        return tuple(getattr(self, name)[row] for name in names)


def as_tensors(lists: Mapping[str, FrameList]) -> dict[str, torch.Tensor]:
    """As a checkpoint holds them."""
    return {name: torch.from_numpy(np.stack(own)) for name, own in lists.items()}


class Refound(NamedTuple):
    """A stored run's frames in today's reading of one option's files."""

    use: Integers  # [today's frames]
    rows: Integers  # [stored frames]: today's row of each, or -1
    # What is read differently, each with its first place.
    corrected: list[str]
    passed_over: list[str]  # which the run goes on without


def find_again(stored: FrameList, data: Dataset) -> Refound:
    use = np.full(len(data), UNUSED)
    today = FrameList.of(data, use)
    rows = stored.rows_in(today)
    is_found, is_used = rows >= 0, stored.use != UNUSED
    use[rows[is_found]] = stored.use[is_found]
    differs = stored.fingerprint != today.fingerprint[rows]
    differs |= stored.label_checksum != today.label_checksum[rows]
    found = Refound(use, rows, [], [])
    if len(own := rows[is_found & is_used & differs]):
        found.corrected.append(
            f"{data.origin(own[0])}: other values, in {len(own):,} of the frames"
        )
    if missing := np.count_nonzero(is_used & ~is_found):
        found.corrected.append(f"{missing:,} of the run's frames are no longer found")
    if len(own := np.setdiff1d(np.flatnonzero(data.has_label.any(axis=1)), rows)):
        found.passed_over.append(f"{data.origin(own[0])}: a new run would read more frames")
    return found


def also_held_out(train: Subset, held_out: list[Subset]) -> Integers:
    """The rows of `train` that validation or test files have too.

    None for a set that has them all, since the same file is then given twice on purpose.
    """
    fingerprints, is_held = train.dataset.fingerprint[train.rows], np.zeros(len(train.rows), bool)
    for data, rows in held_out:
        with_these = is_held | np.isin(fingerprints, data.fingerprint[rows])
        is_held = is_held if with_these.all() else with_these
    return train.rows[is_held]


def draw_uses(
    labelled: dict[str, Subset], held_out: Integers, draw: Callable[[Subset], Integers]
) -> dict[str, Integers]:
    """By option, a FrameList's `use`.

    `held_out` are the rows that `also_held_out` gives. Of the others, `draw` picks any for
    validation.
    """
    uses = {name: np.full(len(data), UNUSED) for name, (data, _) in labelled.items()}
    if valid := labelled.get("valid_data_path"):
        uses["valid_data_path"][valid.rows] = VALIDATION
    data, rows = labelled["train_data_path"]
    train = Subset(data, np.setdiff1d(rows, held_out))
    uses["train_data_path"][train.rows] = TRAINING
    uses["train_data_path"][draw(train)] = VALIDATION
    return uses
