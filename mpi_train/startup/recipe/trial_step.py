"""The trainer's own step without a run around it, for checks and timings."""

from typing import cast

from mpi_train.config.resolved import Recipe, resolve
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.inference.evaluator import Evaluator
from mpi_train.optim.flat import FlatParameters
from mpi_train.optim.optimizer import Optimizer
from mpi_train.optim.soap import Soap
from mpi_train.optim.whitening import unit_whitening
from mpi_train.parallel.world import LoneWorld, World
from mpi_train.startup.recipe.choice import choose_recipe
from mpi_train.startup.recipe.defaults import is_whitened
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.state import TrainingState, choose_trained
from mpi_train.step.synchronous import Stepper
from mpi_train.step.timer import StepTimer

SETTLED_UPDATES = 1024  # by when SOAP seldom searches for its axes


def trial_step(
    evaluator: Evaluator,
    train: Subset,
    config: TrainConfig,
    options: StepOptions,
    world: World | None = None,
    recipe: Recipe | None = None,
) -> Stepper:
    """One that costs what a run's steps do. Collective, given a world."""
    model, timer = evaluator.model, StepTimer(evaluator.micro_batches.device)
    settings = resolve(config, recipe or choose_recipe(config, train), len(train.rows))
    choose_trained(model, settings)
    whitening = unit_whitening(FlatParameters(model)) if is_whitened(config) else {}
    state = TrainingState(model, settings, train, whitening)
    return cast(Stepper, build_step(world or LoneWorld(), state, train, evaluator, timer, options))


def search_seconds(optimizer: Optimizer, device: Device) -> float:
    """Of one search for SOAP's axes, which a few timed steps would miss. It spoils the state."""
    return device.seconds_of(optimizer.rule.realign) if isinstance(optimizer.rule, Soap) else 0.0
