"""Each rank's measured speed, by which batches are shared. All ranks hold the same numbers."""

import numpy as np

from mpi_train.records import Floats

MEMORY = 0.8  # of the running sums, a step
IDLE_OPTIMISM = 1.02  # a step, so that a rank which once seemed too slow is tried again


class Speeds:
    def __init__(self, ranks: int, is_measured: bool) -> None:
        self._is_measured = is_measured
        self._has_worked = np.zeros(ranks, bool)
        self._cost = np.zeros(ranks)
        self._seconds = np.zeros(ranks)

    @property
    def relative(self) -> Floats:
        """[ranks]. One that has not been timed yet is taken to be as fast as the fastest."""
        is_known = self._seconds > 0
        speeds = np.ones(len(is_known))
        if self._is_measured and is_known.any():
            known = self._cost[is_known] / self._seconds[is_known]
            speeds[is_known] = known / known.max()
        return speeds

    def note_step(self, costs: Floats, seconds: Floats) -> None:
        """Both are [ranks]. A rank's first step is not timed, since it loads and compiles."""
        is_timed = (costs > 0) & self._has_worked
        self._has_worked |= costs > 0
        is_behind = (costs == 0) & (self.relative * IDLE_OPTIMISM < 1)
        self._cost[is_behind] *= IDLE_OPTIMISM
        self._cost[is_timed] = MEMORY * self._cost[is_timed] + costs[is_timed]
        self._seconds[is_timed] = MEMORY * self._seconds[is_timed] + seconds[is_timed]
