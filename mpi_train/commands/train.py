"""The `train` command."""

from mpi_train.commands.preflight import check_before_training
from mpi_train.config.train import TrainConfig
from mpi_train.parallel.world import World
from mpi_train.population.choice import run_training
from mpi_train.run.log import RunLog
from mpi_train.stop_signals import StopRequest


def run(world: World, config: TrainConfig, log: RunLog, stop: StopRequest) -> None:
    check_before_training(world, config)
    run_training(world, config, log, stop)
