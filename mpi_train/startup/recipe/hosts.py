"""What suits a job's ranks and hosts: a batch that keeps them busy, and the slow-link options."""

import math

import numpy as np

from mpi_train.config.given import is_given
from mpi_train.config.resolved import Settings
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import CARD_PASS_EDGES, cost_of
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import Evaluator
from mpi_train.parallel.group import Group
from mpi_train.parallel.link import Link, LinkSettings, measure_link, settings_for_link
from mpi_train.parallel.world import World
from mpi_train.startup.recipe.defaults import (
    FEWEST_STEPS_AN_EPOCH,
    default_batch_size,
    most_epochs,
    natural_batch_size,
)
from mpi_train.startup.recipe.forecast import Forecaster, Timing
from mpi_train.startup.recipe.soap_settings import LARGEST_GROWTH, adapts_to_the_batch
from mpi_train.step.build import pass_costs_on
from mpi_train.step.planning import divide_batch
from mpi_train.step.splitting import can_split

LARGEST_PLAIN_GROWTH = 16  # over the natural batch; the rule for the rate is tested that far
FEWEST_STEPS = 128  # of a fine-tuning that has few of them per epoch
MORE_EPOCHS = "A larger batch needs more epochs, but each takes less time."
LARGE_FIXED_PART = 0.2  # of a rank's time
TIMED_STEPS = 4


def advised_batch_size(group: Group, device: Device, train: Subset, config: TrainConfig) -> int:
    """A multiple of the ranks, unless the data has fewer frames than that. Collective."""
    frames = len(train.rows)
    most = frames // FEWEST_STEPS_AN_EPOCH
    if adapts_to_the_batch(config):
        usual = own = default_batch_size(train, from_scratch=False)
        most = max(most, min(frames // 4, frames * most_epochs(config) // FEWEST_STEPS))
        most = min(most, LARGEST_GROWTH * usual)
    else:
        usual = natural_batch_size(train)
        # Steps count most here, so a batch that grew as fast as the ranks would gain nothing.
        own, most = (
            math.ceil(usual / math.sqrt(group.size)),
            min(most, LARGEST_PLAIN_GROWTH * usual),
        )
    filling = math.ceil(CARD_PASS_EDGES / cost_of(*train).mean())
    wanted = sum(group.all_gather(max(own, filling * device.is_accelerator)))
    return min(group.size * max(min(wanted, max(usual, most)) // group.size, 1), frames)


def advise_on_the_batch(
    world: World, evaluator: Evaluator, train: Subset, config: TrainConfig, settings: Settings
) -> None:
    """Logs it, if the run's batch leaves ranks idle or nearly so. Collective."""
    batch_size = settings.batch_size
    device, passes = evaluator.micro_batches.device, pass_costs_on(world, evaluator)
    advised = advised_batch_size(world, device, train, config)
    advice = f"For these ranks, give a new run --batch_size {advised}. {MORE_EPOCHS}"
    may_split = can_split(world, device, evaluator.predictor, settings)
    if not world.is_root:
        return
    by_cost = train.rows[np.argsort(cost_of(*train))]
    typical = by_cost[((np.arange(batch_size) + 0.5) * len(by_cost) / batch_size).astype(int)]
    costs = divide_batch(train.dataset, typical, np.ones(world.size), passes, may_split).costs
    is_wasteful = passes.fixed.sum() > LARGE_FIXED_PART * costs.sum()
    if not costs.all():
        idle = f"A batch of {batch_size} leaves some of the {world.size} ranks idle."
        logger.warning(f"{idle} {advice}" if advised > batch_size else idle)
    elif is_wasteful and 2 * batch_size <= advised and (world.size > 1 or device.is_accelerator):
        logger.info(f"A batch of {batch_size} gives a rank little to do. {advice}")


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
