"""Choosing the kind of job that the settings ask for."""

import dataclasses

from mpi_train.config.population import DEFAULT_INDIVIDUALS, DEFAULT_MEMBERS
from mpi_train.config.train import TrainConfig
from mpi_train.parallel.world import World
from mpi_train.population.run import PopulationJob
from mpi_train.population.snes_job import SnesJob
from mpi_train.run.log import RunLog
from mpi_train.stop_signals import StopRequest
from mpi_train.training.job import Job, run_job


def run_training(world: World, config: TrainConfig, log: RunLog, stop: StopRequest) -> None:
    """Collective. Raises the same RunError on every rank."""
    run_job(_choose_job, world, config, log, stop)


def _choose_job(config: TrainConfig) -> tuple[type[Job], TrainConfig]:
    config.require_validation_for_pbt()
    job_class, size = Job, None
    if config.optimizer == "snes":
        job_class, size = SnesJob, config.population or DEFAULT_INDIVIDUALS
    elif config.population_mode:
        job_class, size = PopulationJob, config.population or DEFAULT_MEMBERS
    return job_class, dataclasses.replace(config, population=size)
