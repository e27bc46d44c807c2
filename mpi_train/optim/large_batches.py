"""How a fine-tuning adapts to a batch above its default, which leaves it few steps.

docs/dev/optimization.md explains it, and docs/benchmarks/scaling.md has the experiments.
"""

import math
from typing import NamedTuple

from mpi_train.optim.soap_settings import IN_WHITENED_COORDINATES, SoapSettings

LARGEST_GROWTH = 8  # beyond it, the settings stay
FULL_GROWTH, FULL_ODDS = 4, 3  # from which `sharpness` is 1
ENOUGH_STEPS = 2000  # from which it is 0
# At a sharpness of 1. Without the pull, the predictions for other materials would be lost.
DAMPING, MOMENTUM_MEMORY = 0.05, 50
PULL_IN_A_RUN, LARGEST_PULL = 1.6, 0.015  # summed over the updates, and in one
MOMENTUM_PART = 0.2  # of the run's updates, that the momentum remembers at most


class LargeBatch(NamedTuple):
    growth: float = 1.0  # over the default batch
    odds: float = 1.0  # of the start's error: the part that the frames share, over the other part
    steps: float = math.inf  # of the run

    @property
    def sharpness(self) -> float:
        """From 0 to 1: how far steps follow the data's weak axes.

        A large batch says more about those only where its frames agree.
        """
        shortage = min(max(min(self.growth, ENOUGH_STEPS / self.steps), 1), FULL_GROWTH)
        return math.log(shortage, FULL_GROWTH) * min((self.odds - 1) / (FULL_ODDS - 1), 1)

    @property
    def rate_factor(self) -> float:
        """Over the default batch's learning rate."""
        return math.sqrt(min(self.growth, LARGEST_GROWTH) / (1 + self.sharpness))

    def between(self, usual: float, sharp: float) -> float:
        return usual * (sharp / usual) ** self.sharpness

    def soap_settings(self, peak_lr: float) -> SoapSettings:
        usual = IN_WHITENED_COORDINATES
        if self.growth <= 1:
            return usual
        # The curvature is renewed after as many frames as with the default batch.
        doublings = round(math.log2(min(self.growth, LARGEST_GROWTH)))
        memory = 1 / (1 - usual.momentum)
        longest = max(min(MOMENTUM_MEMORY, MOMENTUM_PART * self.steps), memory)
        # The mean rate of a run is half its peak.
        pull = self.sharpness * min(2 * PULL_IN_A_RUN / self.steps, LARGEST_PULL)
        return SoapSettings(
            momentum=1 - 1 / self.between(memory, longest),
            damping=self.between(usual.damping, DAMPING),
            covariance_interval=max(usual.covariance_interval >> doublings, 1),
            search_interval=usual.search_interval >> doublings,
            pull=pull / peak_lr if pull else 0.0,
        )


DEFAULT_BATCH = LargeBatch()
