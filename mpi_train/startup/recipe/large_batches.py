"""How a fine-tuning adapts to a batch above its default, which leaves it few steps."""

import math
from typing import NamedTuple

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.optim.soap import SoapSettings
from mpi_train.startup.recipe import defaults

# A pretrained model forgets by full steps along axes of which the data says little.
IN_WHITENED_COORDINATES = SoapSettings(momentum=0.95, damping=2.0)
LARGEST_GROWTH = 8  # beyond it, the settings stay
FULL_GROWTH, FULL_ODDS = 4, 3  # from which `sharpness` is 1
# Up to the first, the covariances are too rough for it. From the second, it is not needed.
FEWEST_STEPS, ENOUGH_STEPS = 100, 2000
# At a sharpness of 1. Without the pull, the predictions for other materials would be lost.
DAMPING, MOMENTUM_MEMORY = 0.05, 50
PULL_IN_A_RUN = 1.6  # summed over the updates


class LargeBatch(NamedTuple):
    growth: float = 1.0  # over the default batch
    odds: float = 1.0  # of the start's error: the part that the frames share, over the other part
    steps: float = math.inf  # of the run as first planned; infinite where it must not be sharp

    @property
    def sharing(self) -> float:
        """From 0 to 1: whether the frames agree."""
        return min((self.odds - 1) / (FULL_ODDS - 1), 1)

    @property
    def sharpness(self) -> float:
        """From 0 to 1: how far steps follow the data's weak axes.

        A large batch says more about those only where its frames agree.
        """
        shortage = min(max(min(self.growth, ENOUGH_STEPS / self.steps), 1), FULL_GROWTH)
        length = min(max(self.steps / FEWEST_STEPS - 1, 0), 1)
        return math.log(shortage, FULL_GROWTH) * length * self.sharing

    @property
    def rate_factor(self) -> float:
        """Over the default batch's learning rate, as far as noise had limited that."""
        growth = min(self.growth, LARGEST_GROWTH)
        return math.sqrt(growth ** (1 - self.sharing) * (growth / 2) ** self.sharpness)

    @property
    def reasons(self) -> dict[str, str]:
        """For the fields of Recipe that this batch has changed."""
        fresher = {"soap_search_interval": f"the batch is {self.growth:.2g} times the default"}
        sharper = ("soap_momentum", "soap_damping", "soap_pull") if self.sharpness else ()
        reason = "steps are few, and the frames have much of their error in common"
        return fresher | dict.fromkeys(sharper, reason) if self.growth > 1 else {}

    def between(self, usual: float, sharp: float) -> float:
        return usual * (sharp / usual) ** self.sharpness

    def soap_settings(self, peak_lr: float) -> SoapSettings:
        usual = IN_WHITENED_COORDINATES
        if self.growth <= 1:
            return usual
        # The curvature is renewed after as many frames as with the default batch.
        doublings = round(math.log2(min(self.growth, LARGEST_GROWTH)))
        memory = 1 / (1 - usual.momentum)
        # The mean rate of a run is half its peak.
        pull = self.sharpness * 2 * PULL_IN_A_RUN / self.steps
        return SoapSettings(
            momentum=1 - 1 / self.between(memory, MOMENTUM_MEMORY),
            damping=self.between(usual.damping, DAMPING),
            covariance_interval=max(usual.covariance_interval >> doublings, 1),
            search_interval=usual.search_interval >> doublings,
            pull=pull / peak_lr if pull else 0.0,
        )


def adapts_to_the_batch(config: TrainConfig) -> bool:
    """Only SOAP does, in whitened steps that all hosts take together."""
    keeps_general = not config.from_scratch and config.keep_general is not False
    return keeps_general and defaults.optimizer_of(config) == "soap" and config.sync_every == 1


def large_batch(config: TrainConfig, train: Subset, odds: float = 1.0) -> LargeBatch:
    if not adapts_to_the_batch(config):
        return LargeBatch()
    batch_size, steps = defaults.batch_and_steps(config, train)
    # Replay data asks for the least forgetting, and a pull to one start would make members alike.
    is_held_back = config.replay_data_path or config.population_mode
    may_sharpen = defaults.decays_to_the_end(config) and not is_held_back
    growth = batch_size / defaults.default_batch_size(train, from_scratch=False)
    return LargeBatch(growth, round(odds, 1), steps if may_sharpen else math.inf)
