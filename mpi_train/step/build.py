"""The one place where a training step is put together."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from mpi_train.data.dataset import Subset
from mpi_train.data.shards import CARD_PASS_EDGES, PassCosts
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.devices.select import allowed_cores, cores_to_itself
from mpi_train.inference.evaluator import Evaluator
from mpi_train.parallel.exchange import Exchange, ExchangeOptions
from mpi_train.parallel.group import Group
from mpi_train.parallel.replicas import Replicas
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Integers
from mpi_train.step.capture import StepCapture
from mpi_train.step.generations import Generations
from mpi_train.step.gradient import LocalGradient
from mpi_train.step.local_sgd import LocalSteps
from mpi_train.step.owners import Owner, choose_owners
from mpi_train.step.planning import Planner, Speeds
from mpi_train.step.splitting import can_split
from mpi_train.step.state import TrainingState
from mpi_train.step.synchronous import Requests, Stepper
from mpi_train.step.timer import StepTimer


class Steps(Protocol):
    """A way to turn batches into updates."""

    @property
    def speeds(self) -> Floats:
        """[ranks], relative."""

    def take(
        self, batches: Sequence[Integers], requests: Callable[[], Requests]
    ) -> Iterator[Requests]:
        """Takes the steps, and yields whenever all ranks agree and so may save. Collective."""


class StepOptions(NamedTuple):
    """How this rank computes. Unlike the settings, these may change when a run is continued."""

    precision: Precision = FULL_PRECISION
    kernels: str = "auto"
    has_device_buffers: bool = False
    between_micro_batches: Callable[[], None] = lambda: None  # of a step that may take minutes


def build_step(
    world: World,
    state: TrainingState,
    train: Subset,
    evaluator: Evaluator,
    timer: StepTimer,
    options: StepOptions,
) -> Steps:
    """The steps that the settings ask for. `evaluator` has the state's model. Collective."""
    settings, device, flat = state.settings, evaluator.micro_batches.device, state.flat
    if settings.optimizer == "snes":
        return Generations(world, state, train, evaluator, timer, options.between_micro_batches)
    is_mixed = options.precision != FULL_PRECISION
    predictor = world.each(  # on every rank, since hosts may differ in their precision
        lambda: (
            state.model.predictor(device, options.precision, options.kernels)
            if is_mixed
            else evaluator.predictor
        )
    )
    is_local = settings.sync_every > 1 and world.host_count > 1
    on_device = options.has_device_buffers
    over_the_link = ExchangeOptions(on_device, settings.exchange_dtype)
    owned = choose_owners(world, flat, settings, on_device)
    if is_local:
        of_gradient = ExchangeOptions(on_device, across_hosts=False, owned=owned)
    else:
        of_gradient = over_the_link._replace(
            residual=state.wire_residual.numpy(), buckets=flat.buckets, owned=owned
        )
    exchange = Exchange(world, device, flat.gradient, of_gradient)
    owner = world.each(
        lambda: Owner(state, exchange, evaluator.micro_batches.capture) if owned else None
    )
    capture = StepCapture(state, train, evaluator.micro_batches, exchange, world.size)
    group = exchange.group
    planner = Planner(
        state,
        train.dataset,
        evaluator.micro_batches,
        capture,
        Speeds(group.size, is_measured=settings.balance == "speed"),
        pass_costs_on(group, evaluator),
        rank=group.rank,
        may_split=can_split(world, device, predictor, settings),
        timer=timer,
    )
    stepper = Stepper(
        state,
        planner,
        LocalGradient(flat, predictor, state.loss, evaluator.micro_batches, options.precision),
        exchange,
        Replicas(group, flat.weights),
        owner=owner,
        timer=timer,
        scales_loss=world.any(options.precision.operand_dtype == torch.float16),
        capture=capture,
        spare_cores=max(cores_to_itself(world.host.all_gather(allowed_cores())) - 1, 1),
    )
    return LocalSteps(world, stepper, over_the_link) if is_local else stepper


def pass_costs_on(group: Group, evaluator: Evaluator) -> PassCosts:
    """Each rank's largest pass, and what a pass costs it in any case. Collective."""
    is_card = evaluator.micro_batches.device.is_accelerator
    fixed = CARD_PASS_EDGES if is_card else evaluator.model.cpu_pass_edges
    return PassCosts(*group.stack(np.array([evaluator.micro_batches.limit, fixed])).T)
