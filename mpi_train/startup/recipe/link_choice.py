"""Choosing the slow-link options from the measured link and a few timed steps."""

import math

from mpi_train.config.given import is_given
from mpi_train.config.train import TrainConfig
from mpi_train.parallel.link_model import Link, LinkSettings, settings_for_link
from mpi_train.parallel.link_probe import measure_link
from mpi_train.startup.recipe.forecast import Forecaster, Timing
from mpi_train.startup.recipe.large_batches import LARGEST_GROWTH

TIMED_STEPS = 4


def best_settings(
    forecaster: Forecaster, timing: Timing, link: Link | None, config: TrainConfig
) -> LinkSettings:
    """For this link. With --slow_link, the options that the user gave stay. Collective."""
    fixed = [name for name in LinkSettings._fields if config.slow_link and is_given(config, name)]
    present = LinkSettings(config.exchange_dtype, config.sync_every)
    # Local steps do not adapt to a large batch, so they need about so many times the epochs.
    epochs = math.sqrt(min(max(timing.batch_growth, 1), LARGEST_GROWTH))

    def seconds(own: LinkSettings) -> float:
        return forecaster.expect(timing, link, own).step * (epochs if own.sync_every > 1 else 1)

    return settings_for_link(seconds, present, fixed)


def measure_for_the_link(config: TrainConfig, forecaster: Forecaster) -> tuple[LinkSettings, str]:
    """The best settings for the job's hosts, and their reason. Collective."""
    link = measure_link(forecaster.world)
    timing = forecaster.time(forecaster.state.settings.batch_size, TIMED_STEPS)
    compute, exchange, _ = forecaster.expect(timing, link, LinkSettings())
    reason = f"a step takes {1e3 * compute:,.0f} ms, and a plain exchange {1e3 * exchange:,.0f} ms"
    return forecaster.world.broadcast((best_settings(forecaster, timing, link, config), reason))
