"""A run's list of its frames, by which it finds them again whatever the readers have become."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.data.dataset import Dataset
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
