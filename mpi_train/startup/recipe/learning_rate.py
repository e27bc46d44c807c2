"""The default learning rate, and in words each factor that has entered it.

A fine-tuning's follows from how much of the start's error the frames have in common. A start that
is wrong about all frames in one way, as about a new level of theory, can take long steps. One that
has another error on each frame can gain little, and long steps only add noise. The frames'
gradients tell these apart: they agree in the first case, and not in the second.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.config.resolved import Recipe, Settings
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.loss import ABSOLUTE, Loss, label_counts
from mpi_train.optim.whitening import Whitening
from mpi_train.records import LABELS
from mpi_train.startup.recipe import defaults
from mpi_train.startup.recipe.fisher import GradientProbe
from mpi_train.startup.recipe.large_batches import large_batch

# For the natural batch, a short run and TUNED_UNITS.
FROM_SCRATCH = {"soap": 4e-3, "muon": 4e-3, "adamw": 1e-3, "adam": 2e-3, "snes": 1.0}
# Adam's is MatterSim's. Where the rate is measured, this is its upper limit.
FINE_TUNING = {"soap": 8e-3, "muon": 8e-3, "adamw": 8e-3, "adam": 2e-4, "snes": 1.0}
LARGEST_RATE_FACTOR = math.sqrt(2)  # for large batches; twice the rate is close to a collapse
# With more, a batch says less about each, and the full rate shuts a new model's last gate for good.
FEW_ELEMENTS = 4
TUNED_UNITS = 128
# Beyond this, weights drift at the full rate until single frames diverge.
SHORT_RUN_STEPS, LOWEST_LENGTH_FACTOR = 2000, 0.25
LARGEST_OUTGROWTH = 1.3  # of a continued run's rate over a new one's
# Of the error that a batch's frames share, the part by which one step moves the predictions.
STEP_PARTS = {"soap": 0.1, "muon": 0.05, "adamw": 0.015}

SMALLEST_AGREEMENT = 2e-4  # less than this cannot be told from none
# eV/Å. Beyond it the rate grows with the error's root: the first steps mend most of such an error.
LARGE_ERROR = 0.033
LARGEST_ODDS = 4  # that limit rises with the ratio of the shared to the other part, up to this
LARGEST_EXCESS = 10.0  # of a frame's error over the median, so that one frame cannot set the rate
SMALLEST_ERROR = 1e-4  # eV/Å, so that a start that fits exactly still gets a rate

Rate = tuple[float, str]  # with its reason


class RateTrial(NamedTuple):
    error: float  # the start's MAE, in eV/Å
    agreement: float  # the mean cosine between two frames' whitened gradients
    sensitivity: float  # eV/Å by which a step at a rate of 1 moves the predictions
    # A floor for the rate. Frames that the start was trained on have gradients that cancel, which
    # says nothing of how much is left to learn.
    inherited: float = 0.0

    @property
    def odds(self) -> float:
        """Of the part of the error that the frames share to the other part, from 1 upwards."""
        odds = self.agreement / (1 - self.agreement) if self.agreement < 1 else math.inf
        return min(max(odds, 1), LARGEST_ODDS)

    def rate_that_mends(self, batch_size: int) -> float:
        """At which one step moves the predictions as far as the error that a batch shares."""
        shared = batch_size * max(self.agreement, SMALLEST_AGREEMENT)
        error = max(self.error, SMALLEST_ERROR) * math.sqrt(shared / (shared + 1 - self.agreement))
        return min(error, math.sqrt(error * LARGE_ERROR * self.odds)) / self.sensitivity


def measure_agreement(
    probe: GradientProbe, frames: Subset, whitening: Whitening, label: str
) -> tuple[float, float]:
    """The MAE of `label` in the loss's unit, and the frames' agreement on it. Collective."""
    kind, total = LABELS.index(label), torch.zeros_like(probe.flat.gradient)
    only, loss = np.eye(len(LABELS))[kind], Loss(has_force_vectors=True)

    def work() -> list[float]:
        errors = []
        for _, rows in probe.own_parts(list(frames.rows[:, None])):
            frame = Subset(frames.dataset, rows)
            sums = probe.compute(frame, loss, only)
            if sums is not None and (norm := float(torch.linalg.vector_norm(whitening.apply()))):
                # The refit leaves energy errors of both signs, also where the frames are alike.
                sign = _sign_of_energy_error(probe, frame) if label == "energy" else 1.0
                total.add_(probe.flat.gradient * (sign / norm))
                errors.append(float(sums[ABSOLUTE, kind] / label_counts(*frame)[kind]))
        return errors

    errors = [error for own in probe.group.all_gather(probe.group.each(work)) for error in own]
    summed = probe.group.sum_on_root(total.cpu().numpy()).astype(np.float64)
    square, count = probe.group.broadcast(float(summed @ summed)), len(errors)
    if count < 2:
        return sum(errors), 1.0
    agreement = (square - count) / (count * (count - 1))
    error = np.minimum(errors, LARGEST_EXCESS * np.median(errors)).mean()
    return float(error), min(max(agreement, 0.0), 1.0)


def _sign_of_energy_error(probe: GradientProbe, frame: Subset) -> float:
    error = probe.evaluator.predict(frame).energy - frame.dataset.energy[frame.rows]
    return float(np.sign(error[0]))


def default_rate(config: TrainConfig, train: Subset, trial: RateTrial | None) -> Rate:
    optimizer = defaults.optimizer_of(config)
    usual = (FROM_SCRATCH if config.from_scratch else FINE_TUNING)[optimizer]
    if defaults.defaults_for(config).batch_size:
        return usual, f"the default with {optimizer}"
    batch_size, steps = defaults.batch_and_steps(config, train)
    if config.from_scratch:
        factors = _factors_for_new_weights(config, train, batch_size)
        rate = _times((usual, f"{usual:g} for new weights"), factors)
    elif trial is None:
        rate = usual, f"an upper limit, since `train` measures the rate: {usual:g}"
    else:
        limit = usual, f"{usual:g}, the upper limit of a measured rate"
        rate = min(limit, _measured(config, train, batch_size, trial))
    lr, reason = _times(rate, {f"{steps:,} steps": length_factor(steps)})
    return float(f"{lr:.2g}"), reason


def needs_a_trial(config: TrainConfig, train: Subset) -> bool:
    """With a given rate, only the rules for large batches use its result."""
    is_used = config.lr is None or large_batch(config, train).growth > 1
    return defaults.defaults_for(config).is_measured and is_used


def length_factor(steps: int) -> float:
    """Of the rate, for a run of so many steps."""
    return max(min(SHORT_RUN_STEPS / steps, 1) ** (1 / 3), LOWEST_LENGTH_FACTOR)


def rate_of_a_short_run(recipe: Recipe, config: TrainConfig, train: Subset) -> float:
    """What a later round inherits, since it applies the factor of its own length."""
    return recipe.lr / length_factor(defaults.batch_and_steps(config, train)[1])


def outgrown_rate(settings: Settings, first_epochs: int) -> str | None:
    """A warning, if --epochs has been raised far beyond what the default rate was chosen for."""
    epochs, steps = settings.epochs, settings.steps_per_epoch
    excess = length_factor(first_epochs * steps) / length_factor(epochs * steps)
    if (
        "lr" in settings.given
        or settings.optimizer not in STEP_PARTS
        or excess <= LARGEST_OUTGROWTH
    ):
        return None
    return (
        f"The rate was chosen for {first_epochs} epochs, and may be too high for {epochs}. A "
        f"new run would take about {settings.lr / excess:.2g}. Start one if the loss leaps."
    )


def _times(rate: Rate, factors: dict[str, float]) -> Rate:
    words = (f", times {value:.2g} for {cause}" for cause, value in factors.items() if value != 1)
    return rate[0] * math.prod(factors.values()), rate[1] + "".join(words)


def _measured(config: TrainConfig, train: Subset, batch_size: int, trial: RateTrial) -> Rate:
    def for_batch(frames: int) -> Rate:
        lr = STEP_PARTS[defaults.optimizer_of(config)] * trial.rate_that_mends(frames)
        return lr, f"{lr:.2g} from the start's errors ({trial.agreement**0.5:.0%} common to frames)"

    default = defaults.default_batch_size(train, from_scratch=False)
    # A host that takes local steps sees only a part of the batch.
    rate = for_batch(batch_size if config.sync_every == 1 else min(batch_size, default))
    if (large := large_batch(config, train, trial.odds)).growth > 1:
        rate = max(rate, _times(for_batch(default), {"the large batch": large.rate_factor}))
    inherited = f"{trial.inherited:.2g} from the start's last training, on some of these frames"
    return max(rate, (trial.inherited, inherited))


def _factors_for_new_weights(config: TrainConfig, train: Subset, batch: int) -> dict[str, float]:
    # Where one structure exceeds the ideal batch, a part of the gain is already used up.
    room = math.sqrt(min(defaults.ideal_batch_size(train), 1))
    # Hosts that take local steps see only their own shares, and their outer step adds to the rate.
    largest = 1 if config.sync_every > 1 else max(LARGEST_RATE_FACTOR * room, 1)
    elements = len(train.elements())
    return {
        "the batch size": min(math.sqrt(batch / defaults.natural_batch_size(train)), largest),
        "the model's width": math.sqrt(TUNED_UNITS / (config.units or TUNED_UNITS)),
        f"{elements} elements": math.sqrt(FEW_ELEMENTS / max(elements, FEW_ELEMENTS)),
    }
