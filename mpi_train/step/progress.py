"""The plain values of a run's state: how far it has come, with what errors, and its loss scale."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.loss import SUMS_SHAPE, Loss
from mpi_train.model.record import outweighs_drift
from mpi_train.optim.schedule import FIRST_PLAN, Schedule, count_plateaus
from mpi_train.records import Floats

STEPS_BEFORE_GROWTH = 1000
LARGEST_SCALE = 2.0**24


@dataclass
class Progress:
    """Plain values only: a checkpoint holds them as JSON."""

    planned_epochs: int
    history: list[dict[str, Any]] = field(default_factory=list)  # a row a finished epoch
    # The starting model's errors, as the row of epoch 0. Empty where the start does not compete.
    start: dict[str, Any] = field(default_factory=dict)
    best_epoch: int = 0  # counts from 1, as in `history`
    lowest_loss_parts: list[float] = field(default_factory=list)  # of the lowest validation loss
    first_comparable_epoch: int = 0  # earlier ones were scored on labels that are since corrected
    chooses_length: bool = False  # then `planned_epochs` may grow
    held_out_until: int = 0  # the epoch after which the validation frames are trained on, if any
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

    @classmethod
    def at_the_start(cls, settings: Settings, **fields: Any) -> "Progress":
        epochs = min(FIRST_PLAN, settings.epochs) if settings.chooses_length else settings.epochs
        return cls(epochs, chooses_length=settings.chooses_length, **fields)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Progress":
        return cls(**json.loads(text))

    @property
    def epoch(self) -> int:
        """Finished epochs."""
        return len(self.history)

    @property
    def best_row(self) -> dict[str, Any]:
        """Empty until an epoch has finished, since no model is chosen before that."""
        return self.row_of(self.best_epoch) if self.history else {}

    @property
    def scores(self) -> list[float]:
        return [row.get("valid_loss", row["train_loss"]) for row in self.history]

    def steps_taken(self, settings: Settings) -> int:
        return self.epoch * settings.steps_per_epoch + self.step

    def has_stalled(self, settings: Settings) -> bool:
        """Whether --early_stop_patience has run out. Raising --epochs renews it."""
        since = max(self.best_epoch, self.raised_at_step // settings.steps_per_epoch)
        return 0 < settings.early_stop_patience <= self.epoch - since

    def is_finished(self, settings: Settings) -> bool:
        return self.epoch >= self.planned_epochs or self.has_stalled(settings)

    def schedule(self, settings: Settings, plateaus: int = 0) -> Schedule:
        return Schedule(
            settings.scheduler,
            settings.steps_per_epoch,
            self.planned_epochs,
            settings.step_size,
            settings.warm_up_part,
            settings.longest_warm_up,
            self.raised_at_step,
            self.raised_at_factor,
            plateaus,
            settings.steady_steps,
        )

    def plan_for(self, settings: Settings) -> None:
        """Raising --epochs begins a new warm-up. Lowering it only brings the end nearer."""
        self.chooses_length = settings.chooses_length
        if self.chooses_length:
            return
        if settings.epochs > self.planned_epochs:
            schedule = self.schedule(settings, count_plateaus(self.scores, settings.step_size))
            self.raised_at_step = self.steps_taken(settings)
            self.raised_at_factor = schedule.factor(self.raised_at_step)
        self.planned_epochs = settings.epochs

    def close_epoch(self, row: dict[str, Any]) -> None:
        self.history.append(row)
        fresh = Progress(0)
        self.step, self.seconds, self.sums, self.counts = 0, 0.0, fresh.sums, fresh.counts

    def note_if_best(self, loss_parts: list[float], prefers_late: bool) -> bool:
        """Whether the last epoch is. `loss_parts` add up to its validation loss, if it has one."""
        if is_void := self.best_epoch < self.first_comparable_epoch:
            self.start = {}
        first = max(self.first_comparable_epoch, self.held_out_until + 1)
        *earlier, loss = self.scores[min(first, self.epoch) - 1 :]
        lowest = min(earlier, default=math.inf)
        start = math.inf if self.held_out_until else self.metrics_of(0).get("loss", math.inf)
        if loss < lowest:
            self.lowest_loss_parts = loss_parts
        may_be_noise = prefers_late and not is_clearly_higher(
            loss_parts or [loss], self.lowest_loss_parts or [lowest]
        )
        if is_best := is_void or (loss < start and (loss < lowest or may_be_noise)):
            self.best_epoch = self.epoch
        return is_best

    def refines_the_start(self, settings: Settings, epoch: int) -> bool:
        """Whether a fine-tuning has, up to `epoch`, had no gain that outweighs drift."""
        if not self.start:
            return False
        loss = Loss(settings.loss_ratios, settings.huber_delta)
        metric = loss.steadiest_metric(self.metrics_of(0))
        has_validation = f"valid_{metric}" in self.start
        key = f"valid_{metric}" if has_validation else f"train_{metric}"
        # Many epochs halve a training error anyway, so it counts only until the pull has begun.
        # But sharp steps, with their own pull, follow a trial that has halved a held-out error.
        if not has_validation and not settings.soap_pull:
            drifts = enumerate((row.get("drift", 0) for row in self.history), 1)
            passed = next((own for own, drift in drifts if drift > settings.drift_target), epoch)
            epoch = min(epoch, passed + 1)
        lowest = min(self.row_of(own).get(key, math.inf) for own in range(epoch + 1))
        return not outweighs_drift(self.start[key], lowest, metric)

    def excess_drift(self, settings: Settings, epoch: int) -> float:
        """The part of the drift after `epoch` that is to be undone."""
        drift, target = self.row_of(epoch).get("drift", 0), settings.drift_target
        is_undone = 0 < target < drift and self.refines_the_start(settings, epoch)
        return 1 - target / drift if is_undone else 0.0

    def pulled_epochs(self, settings: Settings) -> list[int]:
        """Those in which the weights are pulled towards the start, up to the one under way."""
        return [own + 1 for own in range(self.epoch + 1) if self.excess_drift(settings, own)]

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


def is_clearly_higher(loss_parts: list[float], others: list[float]) -> bool:
    """Twice as high, or higher by two standard errors over the same parts of the frames."""
    is_doubled = not sum(loss_parts) < 2 * sum(others)
    if is_doubled or len(loss_parts) < 2 or len(loss_parts) != len(others):
        return is_doubled
    rises = np.subtract(loss_parts, others)
    return not rises.mean() < 2 * rises.std(ddof=1) / math.sqrt(len(rises))


@dataclass
class LossScale:
    """For fp16. Ranks change it only on what they all know, so they agree."""

    value: float = 2.0**16  # a power of 2, so that scaling and unscaling round nothing
    good_steps: int = 0

    @property
    def is_unused(self) -> bool:
        return self == LossScale()

    def back_off(self) -> bool:
        """After an overflow. False if scaling cannot be its cause."""
        if self.value <= 1:
            return False
        self.value, self.good_steps = self.value / 2, 0
        return True

    def note_good_step(self) -> None:
        self.good_steps += 1
        if self.good_steps >= STEPS_BEFORE_GROWTH:
            self.value, self.good_steps = min(2 * self.value, LARGEST_SCALE), 0
