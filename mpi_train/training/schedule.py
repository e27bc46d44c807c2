"""The learning rate, as a function of the step alone."""

import math
from dataclasses import dataclass

STEP_DECAY = 0.95  # MatterSim's
WARM_UP_PART = 0.1
LONGEST_WARM_UP = 500  # steps


@dataclass(frozen=True)
class Schedule:
    kind: str
    peak: float
    steps_per_epoch: int
    epochs: int
    step_size: int  # epochs between the drops of "step"
    # When --epochs is raised, a decaying rate warms up anew, from this step and part of the peak.
    first_step: int = 0
    first_factor: float = 0.0

    def rate(self, step: int) -> float:
        """`step` counts from 0, over the whole run."""
        if self.kind == "step":
            return self.peak * STEP_DECAY ** (step // self.steps_per_epoch // self.step_size)
        done, total = step - self.first_step, self.epochs * self.steps_per_epoch - self.first_step
        warm_up = min(int(WARM_UP_PART * total), LONGEST_WARM_UP)
        if done < warm_up:
            rise = (done + 1) / (warm_up + 1)
            return self.peak * (self.first_factor + (1 - self.first_factor) * rise)
        decayed = (done - warm_up) / max(total - warm_up, 1)
        if self.kind == "cosine":
            return self.peak * (1 + math.cos(math.pi * decayed)) / 2
        return self.peak * (1 - decayed)
