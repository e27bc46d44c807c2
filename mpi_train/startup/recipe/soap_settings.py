"""SOAP's settings in a fine-tuning: by the batch, and by how wrong the start is."""

import math

from mpi_train.config.resolved import Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.optim.soap import SEARCH_LEAD, SoapSettings
from mpi_train.startup.recipe import defaults

# A pretrained model forgets by full steps along axes of which the data says little.
IN_WHITENED_COORDINATES = SoapSettings(momentum=0.95, damping=2.0)
LARGEST_GROWTH = 8  # beyond it, the settings stay
# Sharp steps follow those axes further. They pay if the start is wrong about all frames alike.
# The pull limits what they forget.
SHARP = SoapSettings(momentum=0.98, damping=0.05, pull=2.0)


def adapts_to_the_batch(config: TrainConfig) -> bool:
    """Only SOAP does, in whitened steps."""
    keeps_general = defaults.defaults_for(config).keep_general and config.keep_general is not False
    return keeps_general and defaults.optimizer_of(config) == "soap"


def batch_growth(config: TrainConfig, train: Subset) -> float:
    """Over the default batch, where the optimizer adapts to it. Otherwise 1."""
    if not adapts_to_the_batch(config):
        return 1.0
    default = defaults.default_batch_size(train, from_scratch=False)
    return max(defaults.batch_and_steps(config, train)[0] / default, 1.0)


def highest_sharp_rate(config: TrainConfig, train: Subset) -> float:
    """At three times this, sharp steps have gone astray later than any trial would see.

    A larger batch has less noise, and fewer steps to get there in.
    """
    growth = min(batch_growth(config, train), LARGEST_GROWTH)
    return float(f"{defaults.TRIED.lr * math.sqrt(growth):.2g}")  # as a run's rate is rounded


def may_be_sharp(config: TrainConfig, train: Subset) -> bool:
    """Replay data asks for the least forgetting, and a population's members for their own rates."""
    is_single = not (config.replay_data_path or config.population_mode)
    is_safe = is_single and (config.lr or 0) <= highest_sharp_rate(config, train)
    return is_safe and adapts_to_the_batch(config) and defaults.decays_to_the_end(config)


def soap_settings(config: TrainConfig, train: Subset, is_sharp: bool) -> SoapSettings:
    """The curvature is renewed after as many frames as with the default batch, or nearly."""
    usual = SHARP if is_sharp else IN_WHITENED_COORDINATES
    doublings = round(math.log2(min(batch_growth(config, train), LARGEST_GROWTH)))
    return usual._replace(
        covariance_interval=max(usual.covariance_interval >> doublings, 1),
        search_interval=max(usual.search_interval >> doublings, 2 * SEARCH_LEAD),
    )


def momentum_on_hosts(recipe: Recipe, hosts: int) -> float:
    """Of local steps. That of sharp ones should remember as many frames as on one host.

    But near the highest rate, only the long memory keeps them stable.
    """
    if not recipe.soap_pull:
        return recipe.soap_momentum
    shortening = min(hosts, recipe.highest_local_rate / (hosts * recipe.lr))
    if shortening <= 1:
        return SHARP.momentum
    return max(1 - (1 - SHARP.momentum) * shortening, IN_WHITENED_COORDINATES.momentum)
