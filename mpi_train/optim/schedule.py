"""The part of the peak learning rate that a step takes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

STEP_DECAY = 0.95  # MatterSim's
PLATEAU_DECAY = 0.5
PLATEAU_WARM_UP = 100  # steps; it must not depend on --epochs, which may change
DECAYING_TO_THE_END = ("linear", "cosine")
# Of a run that chooses its length: the epochs that it first plans, and the part that is its decay.
FIRST_PLAN, DECAY_PART = 11, 0.25


def epochs_before_decay(epochs: int) -> int:
    return epochs - round(DECAY_PART * epochs)


@dataclass(frozen=True)
class Schedule:
    kind: str
    steps_per_epoch: int
    epochs: int
    step_size: int  # epochs between the drops of "step"
    warm_up_part: float  # of the steps
    longest_warm_up: int  # steps
    # When --epochs is raised, a decaying rate warms up anew, from this step and part of the peak.
    first_step: int = 0
    first_factor: float = 0.0
    plateaus: int = 0  # so far
    # Without a known end, the rate falls with the root of the steps after these. Its weights'
    # average is then good at any time. 0 in a run that began with its length known.
    steady_steps: int = 0

    def factor(self, step: int) -> float:
        """`step` counts from 0, over the whole run."""
        if self.kind == "step":
            return STEP_DECAY ** (step // self.steps_per_epoch // self.step_size)
        if self.kind == "plateau":
            return min(1, (step + 1) / PLATEAU_WARM_UP) * PLATEAU_DECAY**self.plateaus
        done, total = step - self.first_step, self.epochs * self.steps_per_epoch - self.first_step
        warm_up = min(int(self.warm_up_part * total), self.longest_warm_up)
        level, decay_start = 1.0, warm_up
        if self.steady_steps:
            level = math.sqrt(min(self.steady_steps / (step + 1), 1))
            steps = epochs_before_decay(self.epochs) * self.steps_per_epoch
            decay_start = max(steps - self.first_step, warm_up)
        if done < warm_up:
            rise = (done + 1) / (warm_up + 1)
            return self.first_factor + (level - self.first_factor) * rise
        decayed = max(done - decay_start, 0) / max(total - decay_start, 1)
        if self.kind == "cosine":
            return level * (1 + math.cos(math.pi * decayed)) / 2
        return level * (1 - decayed)


def count_plateaus(scores: Iterable[float], patience: int) -> int:
    """How often `patience` epochs in a row have failed to beat the best score."""
    best, waited, plateaus = math.inf, 0, 0
    for score in scores:
        best, waited = (score, 0) if score < best else (best, waited + 1)
        if waited == patience:
            waited, plateaus = 0, plateaus + 1
    return plateaus
