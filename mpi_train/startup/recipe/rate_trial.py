"""A fine-tuning's learning rate, from how much of the start's error the frames have in common.

A start that is wrong about all frames in one way, as about a new level of theory, can take long
steps. One that has another error on each frame can gain little, and long steps only add noise.
The frames' gradients tell these apart: they agree in the first case, and not in the second.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.data.dataset import Subset
from mpi_train.loss import ABSOLUTE, Loss, label_counts
from mpi_train.optim.whitening import Whitening
from mpi_train.records import LABELS
from mpi_train.startup.recipe.fisher import GradientProbe

SMALLEST_AGREEMENT = 2e-4  # less than this cannot be told from none
# eV/Å. Beyond it the rate grows with the error's root: the first steps mend most of such an error.
LARGE_ERROR = 0.033
LARGEST_ODDS = 4  # that limit rises with the ratio of the shared to the other part, up to this
LARGEST_EXCESS = 10.0  # of a frame's error over the median, so that one frame cannot set the rate
SMALLEST_ERROR = 1e-4  # eV/Å, so that a start that fits exactly still gets a rate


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
