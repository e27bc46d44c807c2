"""Mixing general structures into each batch, so that fine-tuning does not forget them."""

import functools
from typing import NamedTuple

import numpy as np

from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.mixing import mixed_with
from mpi_train.records import Integers

HELD_OUT_PART = 0.1
MOST_HELD_OUT = 32  # frames, which are scored after every epoch


class Replay(NamedTuple):
    mixed: Dataset  # the training data's frames, and then the general ones
    held_out: Subset  # general frames that are never trained on, and so show the drift


def replay_from(train: Dataset, general: Subset) -> Replay:
    """`general` has labels, and at least two frames."""
    order = np.random.RandomState(0).permutation(general.rows)
    count = int(np.clip(HELD_OUT_PART * len(order), 1, MOST_HELD_OUT))
    held_out, replayed = (
        Subset(general.dataset, np.sort(rows)) for rows in np.split(order, [count])
    )
    return Replay(mixed_with(train, replayed), held_out)


def with_replay(
    batch: Integers, step: int, dataset: Dataset, per_step: float, seed: int
) -> Integers:
    if not len(dataset.replay_rows):
        return batch
    return np.concatenate([batch, replayed_at(step, dataset.replay_rows, per_step, seed)])


def replayed_at(step: int, rows: Integers, per_step: float, seed: int) -> Integers:
    """The next of `rows`, which are gone through again and again, each time in a new order."""
    positions = range(int(step * per_step), int((step + 1) * per_step))
    places = (divmod(position, len(rows)) for position in positions)
    return rows[[_order(len(rows), seed, cycle)[place] for cycle, place in places]]


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, cycle: int) -> Integers:
    return np.random.RandomState([seed, cycle, 1]).permutation(count)
