"""The batch size that keeps the ranks of a job busy."""

import math

from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import CARD_PASS_EDGES, cost_of
from mpi_train.devices.device import Device
from mpi_train.parallel.group import Group
from mpi_train.startup.recipe import FEWEST_STEPS_AN_EPOCH, natural_batch_size

LARGEST_GROWTH = 16  # over the natural batch; the rule for the rate is tested that far


def advised_batch_size(group: Group, device: Device, train: Subset) -> int:
    """Collective. A multiple of the ranks, unless the data has fewer frames than that."""
    natural, frames = natural_batch_size(train), len(train.rows)
    filling = math.ceil(CARD_PASS_EDGES / cost_of(*train).mean())
    # The number of steps counts most, so a batch that grew as fast as the ranks would gain nothing.
    own = math.ceil(natural / math.sqrt(group.size))
    wanted = sum(group.all_gather(max(own, filling * device.is_accelerator)))
    bearable = max(natural, min(LARGEST_GROWTH * natural, frames // FEWEST_STEPS_AN_EPOCH))
    return min(group.size * max(min(wanted, bearable) // group.size, 1), frames)


def advise_on_the_batch(group: Group, device: Device, train: Subset, batch_size: int) -> None:
    """Collective."""
    advised = advised_batch_size(group, device, train)
    advice = f"For these ranks, give a new run --batch_size {advised}."
    if not group.is_root:
        return
    if batch_size < group.size:
        idle = f"A batch of {batch_size} leaves some of the {group.size} ranks idle."
        logger.warning(f"{idle} {advice}" if advised > batch_size else idle)
    elif 2 * batch_size <= advised and (group.size > 1 or device.is_accelerator):
        logger.info(f"A batch of {batch_size} gives a rank little to do. {advice}")
