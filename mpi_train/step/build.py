"""Building the parts of a step that depend on which ranks there are."""

import torch
from loguru import logger

from mpi_train.data.batching import Batcher
from mpi_train.devices.precision import Precision
from mpi_train.parallel.exchange import Exchange, ExchangeOptions
from mpi_train.parallel.replicas import Replicas
from mpi_train.parallel.world import World
from mpi_train.step.gradient import LocalGradient
from mpi_train.step.local_sgd import LocalSteps
from mpi_train.step.shared_steps import SharedSteps
from mpi_train.step.speeds import Speeds
from mpi_train.step.state import TrainingState
from mpi_train.step.synchronous import Stepper
from mpi_train.step.timer import StepTimer


def build_step(
    world: World,
    state: TrainingState,
    batcher: Batcher,
    local: LocalGradient,
    precision: Precision,
    timer: StepTimer,
    on_device: bool,
) -> SharedSteps | LocalSteps:
    """Collective."""
    config, device, flat = state.config, local.passes.device, state.flat
    if world.host_count == 1 and (config.sync_every > 1 or config.exchange_dtype != "fp32"):
        logger.info("With all ranks on one host, --sync_every and --exchange_dtype do nothing")
    is_local = config.sync_every > 1 and world.host_count > 1
    residual = state.wire_residual.numpy() if config.exchange_dtype == "bf16" else None
    over_the_link = ExchangeOptions(on_device, residual=residual)
    if is_local:
        options = ExchangeOptions(on_device, across_hosts=False)
    else:
        options = over_the_link._replace(buckets=flat.buckets)
    exchange = Exchange(world, device, flat.gradient, options)
    stepper = Stepper(
        state,
        batcher,
        local,
        exchange,
        Replicas(exchange.group, flat.weights),
        members=exchange.group.all_gather(world.rank),
        speeds=Speeds(world.size, is_measured=config.balance == "speed"),
        timer=timer,
        scales_loss=world.any(precision.operand_dtype == torch.float16),
    )
    return LocalSteps(world, stepper, over_the_link) if is_local else SharedSteps(stepper)
