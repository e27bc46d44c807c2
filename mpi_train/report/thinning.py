"""A scatter plot of any number of points, in bounded memory."""

import numpy as np

from mpi_train.records import Floats, Integers

MOST_POINTS = 2000
FIRST_CELLS_ACROSS = 4096


class ThinnedPoints:
    """Keeps the worst point of each cell of a grid, which coarsens until few cells are in use.

    Unlike a random sample, this never loses an outlier.
    """

    def __init__(self) -> None:
        self.points: Floats = np.zeros((0, 2))  # [points, 2]: label, prediction
        self.frames: Integers = np.zeros(0, np.int64)  # [points], rows of the dataset
        self.counts: Integers = np.zeros(0, np.int64)  # [points], how many each stands for
        self._width = 0.0  # of a cell; 0 while every point is kept

    def add(self, labels: Floats, predictions: Floats, frames: Integers) -> None:
        is_finite = np.isfinite(predictions)
        added = np.column_stack([labels, predictions])[is_finite]
        self.points = np.concatenate([self.points, added])
        self.frames = np.concatenate([self.frames, frames[is_finite]])
        self.counts = np.concatenate([self.counts, np.ones(len(added), np.int64)])
        if self._width:
            self._merge()
        while len(self.points) > MOST_POINTS:
            self._width = 2 * self._width or self._first_width()
            self._merge()

    def _first_width(self) -> float:
        low, high = np.percentile(self.points[:, 0], [1, 99])
        return max(float(high - low), 1e-6) / FIRST_CELLS_ACROSS

    def _merge(self) -> None:
        cells = np.floor(self.points / self._width)
        error = np.abs(self.points[:, 1] - self.points[:, 0])
        order = np.lexsort([-error, *cells.T])
        is_first = np.concatenate([[True], np.diff(cells[order], axis=0).any(axis=1)])
        self.counts = np.add.reduceat(self.counts[order], np.flatnonzero(is_first))
        self.points, self.frames = self.points[order[is_first]], self.frames[order[is_first]]
