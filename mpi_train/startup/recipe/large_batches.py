"""How a fine-tuning adapts to a batch above its default, which leaves it few steps."""

import math

import numpy as np

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.optim.soap import SoapSettings
from mpi_train.startup.recipe import defaults

# A pretrained model forgets by full steps along axes of which the data says little.
IN_WHITENED_COORDINATES = SoapSettings(momentum=0.95, damping=2.0)
LARGEST_GROWTH = 8  # beyond it, the settings stay
# Sharp steps follow those axes further. Without the pull, other materials would be lost.
SHARP, PULL_IN_A_RUN = SoapSettings(momentum=0.98, damping=0.05), 1.6  # summed over the updates
FEWEST_STEPS = 100  # up to which the covariances are too rough for that


def adapts_to_the_batch(config: TrainConfig) -> bool:
    """Only SOAP does, in whitened steps that all hosts take together."""
    keeps_general = not config.from_scratch and config.keep_general is not False
    return keeps_general and defaults.optimizer_of(config) == "soap" and config.sync_every == 1


def batch_growth(config: TrainConfig, train: Subset) -> float:
    """Over the default batch, where the optimizer adapts to it. Otherwise 1."""
    if not adapts_to_the_batch(config):
        return 1.0
    default = defaults.default_batch_size(train, from_scratch=False)
    return max(defaults.batch_and_steps(config, train)[0] / default, 1.0)


def possible_sharpness(config: TrainConfig, train: Subset) -> float:
    """From 0 to 1: how far the steps may follow the data's weak axes, as steps are scarce.

    A large batch says more about those axes only if the start is wrong about all frames alike.
    """
    # Replay data asks for the least forgetting, and a pull to one start would make members alike.
    if config.replay_data_path or config.population_mode or not defaults.decays_to_the_end(config):
        return 0.0
    steps, full = defaults.batch_and_steps(config, train)[1], LARGEST_GROWTH / 2
    shortage = np.clip(min(batch_growth(config, train), defaults.SHORT_RUN_STEPS / steps), 1, full)
    return float(math.log(shortage, full) * np.clip(steps / FEWEST_STEPS - 1, 0, 1))


def between(usual: float, sharp: float, sharpness: float) -> float:
    return usual * (sharp / usual) ** sharpness


def soap_settings(config: TrainConfig, train: Subset, sharpness: float, lr: float) -> SoapSettings:
    """The curvature is renewed after as many frames as with the default batch."""
    usual, growth = IN_WHITENED_COORDINATES, min(batch_growth(config, train), LARGEST_GROWTH)
    doublings = round(math.log2(growth))
    usual = usual._replace(
        covariance_interval=max(usual.covariance_interval >> doublings, 1),
        search_interval=usual.search_interval >> doublings,
    )
    if not sharpness:
        return usual
    return usual._replace(
        momentum=1 - between(1 - usual.momentum, 1 - SHARP.momentum, sharpness),
        damping=between(usual.damping, SHARP.damping, sharpness),
        # The mean rate of a run is half its peak.
        pull=sharpness * 2 * PULL_IN_A_RUN / defaults.batch_and_steps(config, train)[1] / lr,
    )
