"""Giving each rank its device, and telling the user who got what."""

import os
from collections import Counter

import torch

from mpi_train.config.hardware import HardwareOptions
from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.devices.select import allowed_cores, divide_cores, open_device
from mpi_train.inference.evaluator import Evaluator
from mpi_train.inference.micro_batches import MicroBatches, default_micro_batch_edges, ladder_for
from mpi_train.inference.pieces import predictor_on
from mpi_train.model.potential import Potential
from mpi_train.parallel.group import Group
from mpi_train.parallel.world import World, library_name
from mpi_train.tables import format_table


def place_ranks(world: World, options: HardwareOptions) -> Device:
    """Collective."""
    cores = world.host.all_gather(allowed_cores())
    divide_cores(cores)
    device = world.each(lambda: open_device(options.device, world.host.rank, options.dtype))
    description, card = world.each(lambda: (device.describe(), device.card_identity()))

    host = world.host_names[world.rank]
    rows = world.gather([world.rank, host, description, torch.__version__, library_name()])
    logger.info("Ranks:\n" + format_table(["rank", "host", "device", "torch", "MPI"], rows))
    users = Counter(filter(None, world.host.gather(card)))
    if users and max(users.values()) > 1:
        logger.warning(
            f"{max(users.values())} ranks share one card on {host}, which is slower than one "
            "rank alone. Start as many ranks on a host as it has cards."
        )
    if world.host.is_root:
        _warn_if_pinned(frozenset().union(*cores), host)
    return device


def evaluator_on(device: Device, model: Potential, options: HardwareOptions) -> Evaluator:
    """Moves `model` to the device, and checks the kernels there."""
    predictor = predictor_on(device, model, options)
    limit = options.micro_batch_edges or default_micro_batch_edges(device, model)
    micro_batches = MicroBatches(device, limit, ladder_for(device, model, options))
    return Evaluator(model, predictor, micro_batches)


def log_kernels(group: Group, backend: str) -> None:
    """Collective. Ranks may differ, since all backends give the same results and exchanges."""
    names = group.gather(backend)
    if len(set(names)) == 1:
        logger.info(f"Kernels: {names[0]}")
    elif names:
        logger.info(f"Kernels, by rank: {', '.join(names)}")


def _warn_if_pinned(used: frozenset[int], host: str) -> None:
    try:
        offered = os.sched_getaffinity(os.getppid())
    except (AttributeError, OSError):
        return
    if "OMPI_COMM_WORLD_SIZE" in os.environ and len(used) < len(offered):
        logger.warning(
            f"The launcher has pinned the ranks on {host} to {len(used)} of its {len(offered)} "
            "cores. Pass --bind-to none to mpirun, as the scripts in launch/ do."
        )
