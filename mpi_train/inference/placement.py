"""Putting a model on a device, and telling the user which kernels run there."""

from mpi_train.config.hardware import HardwareOptions
from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import Evaluator
from mpi_train.inference.micro_batches import MicroBatches, default_micro_batch_edges, ladder_for
from mpi_train.inference.pieces import predictor_on
from mpi_train.model.potential import Potential
from mpi_train.parallel.group import Group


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
