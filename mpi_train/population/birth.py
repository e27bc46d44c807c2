"""What makes members differ: seeds, first rates, initial weights and frames.

All of it follows from the run's seed and the member's number, and none of it from a rank.
"""

import dataclasses

import numpy as np

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.population.pbt import first_lr_factors
from mpi_train.population.progress import PopulationProgress
from mpi_train.step.progress import Progress
from mpi_train.tables import Row


def config_of(member: int, config: TrainConfig) -> TrainConfig:
    """Member 0 has the run's seed. The others' are unrelated to those of a run with the next."""
    drawn = int(np.random.RandomState([config.seed, member, 3]).randint(2**32, dtype=np.int64))
    return dataclasses.replace(config, seed=drawn) if member else config


def has_own_weights(member: int, config: TrainConfig) -> bool:
    return bool(member) and config.population_mode == "committee" and config.from_scratch


def frames_of(member: int, config: TrainConfig, train: Subset) -> Subset:
    resamples = not config.from_scratch if config.resample is None else config.resample
    if config.population_mode != "committee" or not resamples:
        return train
    random = np.random.RandomState([config.seed, member, 4])
    return Subset(train.dataset, np.sort(random.choice(train.rows, len(train.rows))))


def new_ledger(config: TrainConfig, start: Row) -> PopulationProgress:
    assert config.population is not None
    lr_range = config.pbt_lr_range if config.population_mode == "pbt" else 1.0
    factors = first_lr_factors(config.population, lr_range)
    return PopulationProgress(
        [Progress(config.epochs, start=start, lr_factor=factor) for factor in factors]
    )
