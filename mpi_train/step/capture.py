"""Which parts of a training step run as captured graphs. MPI stays between them."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from mpi_train.console import logger
from mpi_train.data.batching import Batcher
from mpi_train.data.dataset import Subset
from mpi_train.data.ladder import Ladder
from mpi_train.data.shards import cost_of, split_into_micro_batches
from mpi_train.devices.capture import Work
from mpi_train.inference.evaluator import batcher_for
from mpi_train.inference.micro_batches import MicroBatches
from mpi_train.optim.optimizer import Optimizer, Variant
from mpi_train.parallel.exchange import Exchange
from mpi_train.step.state import TrainingState

SAMPLED_PASSES = 64
UPDATE_TOLERANCE = 1e-3  # of its trial, since Adam magnifies the rounding of small components
SETTLING_STEPS = 32  # in which most graphs are captured
TIMED_STEPS, STEPS_IN_TURN = 16, 8  # of each kind; every turn has the same kinds of update


class StepCapture:
    """A captured pass cannot start the exchange before it ends, as an eager one does.

    Between hosts, the two kinds therefore take turns for some steps, and the faster is kept.
    """

    def __init__(
        self,
        state: TrainingState,
        train: Subset,
        micro_batches: MicroBatches,
        exchange: Exchange,
        ranks: int,
    ) -> None:
        """Fits the padding to the passes of this run, on so many ranks. Collective."""
        self._capture, self._group = micro_batches.capture, exchange.group
        self._eager = batcher_for(state.model, train.dataset, micro_batches.device)
        frames = max(1, round(state.settings.batch_size / ranks))
        ladder = micro_batches.ladder
        ladder = ladder and fitted_ladder(ladder, self._eager, train, frames, micro_batches.limit)
        self._padded = dataclasses.replace(self._eager, ladder=ladder)
        self._is_choosing = exchange.overlaps and self._group.any(self._capture.is_on)
        self._pads, self._planned, self._taken = True, 0, 0
        self._timings: dict[bool, list[float]] = {True: [], False: []}  # by whether captured

    def next_batcher(self) -> Batcher:
        """For one step. Passes are captured if they are padded."""
        self._planned += 1
        if self._is_choosing and self._planned > SETTLING_STEPS:
            self._pads = self._planned // STEPS_IN_TURN % 2 == 0
        if self._padded.ladder and not self._capture.is_on:
            self._padded = dataclasses.replace(self._padded, ladder=None)
        return self._padded if self._pads else self._eager

    def note_step(self, batcher: Batcher, seconds: float, cost: float) -> None:
        """Counts `seconds`, from the start of the passes to the end of the exchange. Collective."""
        self._taken += 1
        if not self._is_choosing or self._taken <= SETTLING_STEPS:
            return
        self._timings[batcher is not self._eager].append(seconds / cost)
        if min(map(len, self._timings.values())) >= TIMED_STEPS:
            own = np.array([np.median(timings) for timings in self._timings.values()])
            captured, overlapped = self._group.stack(own).max(axis=0)
            self._is_choosing, self._pads = False, bool(captured <= overlapped)
            logger.info(
                f"A step with captured graphs takes {captured / overlapped:.0%} of the time of one "
                f"with an overlapped exchange. Using the {'former' if self._pads else 'latter'}."
            )

    def update(self, optimizer: Optimizer, variant: Variant) -> None:
        if not self._capture.is_on:
            return optimizer.apply(variant)

        def apply() -> Sequence[Tensor]:
            optimizer.apply(variant)
            return ()

        def changes() -> Sequence[Tensor]:
            kept = (part for parts in optimizer.tensors().values() for part in parts.values())
            return [*kept, *optimizer.rule.buffers]

        self._capture.run(Work((optimizer, variant), apply, changes, UPDATE_TOLERANCE))


def fitted_ladder(
    ladder: Ladder, batcher: Batcher, train: Subset, frames: int, limit: int
) -> Ladder:
    """To the passes of shares with so many frames."""
    random, micro_batches = np.random.RandomState(0), []
    for _ in range(SAMPLED_PASSES):
        rows = random.choice(train.rows, frames)
        micro_batches += split_into_micro_batches(rows, cost_of(train.dataset, rows), limit)[:1]
    small = (
        rows for rows in micro_batches if cost_of(train.dataset, rows).sum() <= ladder.most_edges
    )
    return ladder.fitted_to(map(batcher.sizes_of, small))
