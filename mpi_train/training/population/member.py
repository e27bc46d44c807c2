"""What makes members differ: seeds, first learning rates, initial weights and frames.

All of it follows from the run's seed and the member's number, and none of it from a rank.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch

from mpi_train.config.resolved import Settings
from mpi_train.data.dataset import Subset
from mpi_train.model.potential import Potential
from mpi_train.startup.starting_model import Calibration
from mpi_train.step.progress import Progress
from mpi_train.training.setup import Setup


class Member(NamedTuple):
    """All but its tensors, which only its team has."""

    number: int
    settings: Settings  # with its own seed
    progress: Progress


def seed_of(member: int, seed: int) -> int:
    """Member 0 has the run's seed. The others' are unrelated to those of a run with the next."""
    drawn = int(np.random.RandomState([seed, member, 3]).randint(2**32, dtype=np.int64))
    return drawn if member else seed


def frames_of(member: int, settings: Settings, train: Subset) -> Subset:
    if settings.population_mode != "committee" or not settings.resample:
        return train
    random = np.random.RandomState([settings.seed, member, 4])
    return Subset(train.dataset, np.sort(random.choice(train.rows, len(train.rows))))


def initial_model(member: int, setup: Setup) -> Potential:
    """The run's start, or new weights of the member's own. Collective."""
    config, model = setup.config, setup.starting_model()
    if member and config.population_mode == "committee" and config.from_scratch:
        own = dataclasses.replace(config, seed=seed_of(member, config.seed))
        calibration = Calibration(setup.session.world, setup.device, own)
        model = calibration.other_new_model(setup.splits, model)
    return model.to(getattr(torch, config.dtype))
