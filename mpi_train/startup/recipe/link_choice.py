"""Choosing the slow-link options from the measured link and a few timed steps."""

import math

from mpi_train.config.given import is_given, with_fallbacks
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.parallel.link_model import Link, LinkSettings, settings_for_link
from mpi_train.parallel.link_probe import measure_link
from mpi_train.startup.checks.forecast import Forecaster, Timing
from mpi_train.startup.recipe.large_batches import LARGEST_GROWTH

TIMED_STEPS = 4


def best_settings(
    forecaster: Forecaster, timing: Timing, link: Link | None, config: TrainConfig
) -> LinkSettings:
    """Collective. With --slow_link, the options that the user gave stay as they are."""
    fixed = [name for name in LinkSettings._fields if config.slow_link and is_given(config, name)]
    present = LinkSettings(config.exchange_dtype, config.sync_every)
    # Local steps do not adapt to a large batch, so they need about so many times the epochs.
    epochs = math.sqrt(min(max(timing.batch_growth, 1), LARGEST_GROWTH))

    def seconds(own: LinkSettings) -> float:
        return forecaster.expect(timing, link, own).step * (epochs if own.sync_every > 1 else 1)

    return settings_for_link(seconds, present, fixed)


def with_link_settings(config: TrainConfig, forecaster: Forecaster) -> TrainConfig:
    """Collective, on several hosts."""
    world = forecaster.world
    link = measure_link(world)
    timing = forecaster.time(forecaster.state.settings.batch_size, TIMED_STEPS)
    chosen = world.broadcast(best_settings(forecaster, timing, link, config))
    plain = forecaster.expect(timing, link, LinkSettings())
    logger.info(
        f"A step computes for {1e3 * plain.compute:,.0f} ms, and a plain exchange takes "
        f"{1e3 * plain.exchange:,.0f} ms. This run keeps --exchange_dtype {chosen.exchange_dtype} "
        f"--sync_every {chosen.sync_every}"
    )
    return with_fallbacks(config, chosen._asdict())
