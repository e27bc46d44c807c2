"""The trainer's own step, without a run around it."""

from typing import cast

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.devices.precision import Precision
from mpi_train.inference.evaluator import Evaluator
from mpi_train.parallel.world import World
from mpi_train.startup.recipe.forecast import settled_state
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.synchronous import Stepper
from mpi_train.step.timer import StepTimer


def real_step(
    world: World, evaluator: Evaluator, train: Subset, config: TrainConfig, precision: Precision
) -> Stepper:
    """Collective. With the defaults for all that `config` leaves open."""
    state, timer = (
        settled_state(evaluator.model, config, train),
        StepTimer(evaluator.micro_batches.device),
    )
    options = StepOptions(precision, config.backend)
    return cast(Stepper, build_step(world, state, train, evaluator, timer, options))
