"""The trainer's own step for a small model, on any device."""

import torch
from ase.build import bulk

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.model.m3gnet.shape import ModelShape
from mpi_train.startup.recipe.trial_step import trial_step
from mpi_train.step.build import StepOptions
from tests.structures import amplified_model, labelled_frames, rattled

TINY = ModelShape(units=8, num_blocks=1)
FRAMES = labelled_frames(
    [rattled(bulk("Cu", a=3.6).repeat((1, 1, 2 + n % 2)), seed=n) for n in range(8)]
)


def step_on(world, device, shape, frames, precision=FULL_PRECISION, **flags):
    """The stepper and the evaluator."""
    train = Subset.whole(dataset_from_frames(frames, shape.cutoff))
    config = TrainConfig(**{"batch_size": 2, "epochs": 40, "balance": "edges"} | flags)
    evaluator = evaluator_on(device, amplified_model(shape, torch.float32).requires_grad_(), config)
    options = StepOptions(precision, config.backend)
    return trial_step(evaluator, train, config, options, world), evaluator
