"""The trainer's own step, with the defaults of fine-tuning, on any device."""

import torch
from ase.build import bulk

from mpi_train.config.resolved import resolve
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset, dataset_from_frames
from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.evaluation.placement import evaluator_on
from mpi_train.model.m3gnet import is_matrix
from mpi_train.model.shape import ModelShape
from mpi_train.startup.recipe import with_recipe
from mpi_train.step.build import StepOptions, build_step
from mpi_train.step.state import TrainingState
from mpi_train.step.timer import StepTimer
from tests.structures import amplified_model, labelled_frames, rattled

TINY = ModelShape(units=8, num_blocks=1)
FRAMES = labelled_frames(
    [rattled(bulk("Cu", a=3.6).repeat((1, 1, 2 + n % 2)), seed=n) for n in range(8)]
)


def real_step(world, device, shape, frames, precision=FULL_PRECISION, **flags):
    """The stepper and the evaluator. The whitening costs what a measured one does."""
    train = Subset.whole(dataset_from_frames(frames, shape.cutoff))
    config = TrainConfig(**{"batch_size": 2, "epochs": 40, "balance": "edges"} | flags)
    config = with_recipe(config, train)
    settings = resolve(config, len(frames))
    model = amplified_model(shape, torch.float32).requires_grad_()
    evaluator = evaluator_on(device, model, config)
    whitening = _whitening(TrainingState(model, settings, train, {}).flat)
    state = TrainingState(model, settings, train, whitening if config.keep_general else {})
    options = StepOptions(precision, config.backend)
    return build_step(world, state, train, evaluator, StepTimer(device), options), evaluator


def _whitening(flat):
    whitening = {"left": {}, "right": {}, "scale": {}}
    for name, part in flat.by_name(flat.weights).items():
        if is_matrix(name):
            for side, size in zip(("left", "right"), part.shape[-2:], strict=True):
                whitening[side][name] = 0.8 * torch.eye(size).repeat(part.shape[:-2].numel(), 1, 1)
        else:
            whitening["scale"][name] = torch.ones(1)
    return whitening
