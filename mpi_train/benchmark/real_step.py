"""The trainer's own step, without a run around it."""

from typing import cast

import torch

from mpi_train.config.resolved import resolve
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.precision import Precision
from mpi_train.evaluation.evaluator import Evaluator
from mpi_train.model.m3gnet import M3GNet, is_matrix
from mpi_train.optim.flat import StateTensors
from mpi_train.parallel.world import World
from mpi_train.startup.recipe import with_recipe
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.state import TrainingState, choose_trained
from mpi_train.step.synchronous import Stepper
from mpi_train.step.timer import StepTimer


def real_step(
    world: World, evaluator: Evaluator, train: Subset, config: TrainConfig, precision: Precision
) -> Stepper:
    """Collective. With the defaults for all that `config` leaves open."""
    config, model = with_recipe(config, train), evaluator.model
    choose_trained(model, config)
    whitening = _unit_whitening(model) if config.keep_general else {}
    state = TrainingState(model, resolve(config, len(train.rows)), train, whitening)
    timer, options = (
        StepTimer(evaluator.passes.device),
        StepOptions(precision, config.backend),
    )
    return cast(Stepper, build_step(world, state, train, evaluator, timer, options))


def _unit_whitening(model: M3GNet) -> StateTensors:
    """It costs what a measured one does."""
    whitening: StateTensors = {"left": {}, "right": {}, "scale": {}}
    for name, part in model.named_parameters():
        if part.requires_grad and is_matrix(name):
            for side, size in zip(("left", "right"), part.shape[-2:], strict=True):
                whitening[side][name] = torch.eye(size).expand(part.shape[:-2].numel(), -1, -1)
        elif part.requires_grad:
            whitening["scale"][name] = torch.ones(1)
    return whitening
