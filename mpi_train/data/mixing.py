"""Two data sets as one, without copying their long columns into each rank's memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpi_train.data.dataset import COLUMNS, Dataset, Subset
from mpi_train.records import Integers

LONG_COLUMNS = ("positions", "forces", "degree", "neighbour", "shift")


class JoinedColumn:
    """Reads like the concatenation of two arrays, for an array of row numbers."""

    def __init__(self, first: NDArray[Any], second: NDArray[Any]) -> None:
        self.first, self.second = first, second

    def take(self, rows: Integers, axis: int = 0) -> NDArray[Any]:
        values = np.empty((len(rows), *self.first.shape[1:]), self.first.dtype)
        is_first = rows < len(self.first)
        values[is_first] = self.first.take(rows[is_first], axis)
        values[~is_first] = self.second.take(rows[~is_first] - len(self.first), axis)
        return values

    __getitem__ = take


def mixed_with(own: Dataset, replayed: Subset) -> Dataset:
    """The rows of `own` keep their numbers."""
    other = replayed.dataset
    columns: dict[str, Any] = {}
    for name in COLUMNS:
        pair = getattr(own, name), getattr(other, name)
        columns[name] = JoinedColumn(*pair) if name in LONG_COLUMNS else np.concatenate(pair)
    columns["place"][len(own) :, 0] += len(own.texts)
    columns["config_type"][len(own) :] += len(own.texts)
    texts = [*own.texts, *other.texts]
    return Dataset(**columns, texts=texts, replay_rows=len(own) + replayed.rows)
