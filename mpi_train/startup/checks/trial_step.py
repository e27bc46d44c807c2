"""The trainer's own step without a run around it, for checks and timings."""

from typing import cast

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.inference.evaluator import Evaluator
from mpi_train.parallel.world import LoneWorld, World
from mpi_train.startup.recipe.forecast import settled_state
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.synchronous import Stepper
from mpi_train.step.timer import StepTimer


def trial_step(
    evaluator: Evaluator,
    train: Subset,
    config: TrainConfig,
    options: StepOptions,
    world: World | None = None,
) -> Stepper:
    """The step, with the defaults for all that `config` leaves open. Collective, given a world."""
    state = settled_state(evaluator.model, config, train)
    timer = StepTimer(evaluator.micro_batches.device)
    return cast(Stepper, build_step(world or LoneWorld(), state, train, evaluator, timer, options))
