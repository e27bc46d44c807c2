"""How far a run has come, and with what errors."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpi_train.loss import SUMS_SHAPE
from mpi_train.records import Floats


@dataclass
class Progress:
    """Plain values only: a checkpoint holds them as JSON."""

    planned_epochs: int
    history: list[dict[str, Any]] = field(default_factory=list)  # a row a finished epoch
    # The starting model's errors, as the row of epoch 0. Empty where the start does not compete.
    start: dict[str, Any] = field(default_factory=dict)
    best_epoch: int = 0  # counts from 1, as in `history`
    # Of the epoch under way.
    step: int = 0
    seconds: float = 0.0
    sums: list[list[float]] = field(default_factory=lambda: np.zeros(SUMS_SHAPE).tolist())
    counts: list[float] = field(default_factory=lambda: [0.0] * 3)
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    # Where --epochs was last raised.
    raised_at_step: int = 0
    raised_at_factor: float = 0.0
    # On the rate and on the loss ratios of LABELS, for a member of a population.
    lr_factor: float = 1.0
    loss_factors: list[float] = field(default_factory=lambda: [1.0] * 3)

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return len(self.history)

    @property
    def best_row(self) -> dict[str, Any]:
        """Empty until an epoch has finished, since no model is chosen before that."""
        return self.row_of(self.best_epoch) if self.history else {}

    def row_of(self, epoch: int) -> dict[str, Any]:
        return self.history[epoch - 1] if epoch else self.start

    def add_errors(self, sums: Floats, counts: Floats) -> None:
        self.sums = (self.sums + sums).tolist()
        self.counts = (self.counts + counts).tolist()

    def tallies(self) -> Floats:
        """What adds up over hosts that step on their own."""
        return np.concatenate([np.ravel(self.sums), self.counts, [self.skipped_steps]])

    def set_tallies(self, tallies: Floats) -> None:
        sums, counts, skipped = np.split(tallies, [np.size(self.sums), -1])
        self.sums, self.counts = sums.reshape(SUMS_SHAPE).tolist(), counts.tolist()
        self.skipped_steps = round(skipped[0])

    def metrics_of(self, epoch: int, prefix: str | None = None) -> dict[str, float]:
        """Of "train" or "valid", or by default of the one that chooses the best model."""
        row = self.row_of(epoch)
        start = f"{prefix or ('valid' if 'valid_loss' in row else 'train')}_"
        return {key.removeprefix(start): row[key] for key in row if key.startswith(start)}
