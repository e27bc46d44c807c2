"""Fitting best_model.pth to the isolated atoms, and validating what that makes of it.

The fit takes seconds, so it is made as a job ends, and not for each epoch.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mpi_train.console import logger
from mpi_train.inference.distributed import broadcast_model
from mpi_train.model.files import read_model
from mpi_train.model.potential import Potential, parameters_of
from mpi_train.startup.references.isolated_atoms import reproduce_atoms
from mpi_train.training.epochs import scoring_loss
from mpi_train.training.model_files import ModelFiles, content_of
from mpi_train.training.setup import Setup
from mpi_train.training.trainee import IS_FITTED, Best


def fit_best_model(setup: Setup, best: Best, path: Path) -> Best:
    """Fits the file at `path`, which holds `best`, and returns what it then holds. Collective.

    The start stays as it is, and so does a model that the fit would make worse than the start.
    """
    world, splits, in_use = setup.session.world, setup.splits, setup.evaluator.model
    if not len(splits.isolated_atoms.rows) or not world.broadcast(bool(best.row)):
        return best
    setup.session.watchdog.activity = "the fit to the isolated atoms"

    def is_fitted(model: Potential) -> bool:
        with best.in_place():
            return world.from_root(lambda: not _have_one_readout(model, in_use))

    saved = broadcast_model(world, lambda: read_model(path, setup.kind))
    is_new = not is_fitted(saved)
    if is_new and world.broadcast(best.progress.best_epoch):
        world.on_root(lambda: reproduce_atoms(saved, splits.isolated_atoms, splits.train))
        saved = broadcast_model(world, lambda: saved)
    if not is_fitted(saved):
        return best

    @contextlib.contextmanager
    def in_place() -> Iterator[None]:
        with best.in_place(), _readout_replaced(in_use, saved):
            yield

    errors = best.progress.metrics_of(best.progress.best_epoch)
    changes: dict[str, float] = {IS_FITTED: True}
    if splits.valid is not None:
        loss, speeds = scoring_loss(setup.settings), np.ones(world.size)
        with in_place():
            errors = setup.evaluator.score(world, splits.valid, loss, speeds)
        changes |= {f"valid_{key}": value for key, value in errors.items()}
    if is_new:
        if world.broadcast(not errors["loss"] <= best.progress.start.get("valid_loss", math.inf)):
            logger.info(f"Fitted to the isolated atoms, {path.name} would lose to the start.")
            return best
        epoch = best.progress.best_epoch
        world.on_root(lambda: ModelFiles(saved).write(path, content_of(saved, epoch, errors)))
    return Best(f"{best.name}, fitted to the isolated atoms", best.progress, in_place, changes)


def _readout(model: Potential) -> list[Tensor]:
    return [part.detach() for part in parameters_of(model, "readout")]


def _have_one_readout(saved: Potential, in_use: Potential) -> bool:
    pairs = zip(_readout(saved), _readout(in_use), strict=True)
    return all(torch.equal(part.to(own.dtype), own.cpu()) for part, own in pairs)


@contextlib.contextmanager
def _readout_replaced(model: Potential, source: Potential) -> Iterator[None]:
    def put(values: list[Tensor]) -> None:
        for part, value in zip(_readout(model), values, strict=True):
            part.copy_(value.to(part.dtype))

    own = [part.clone() for part in _readout(model)]
    put(_readout(source))
    try:
        yield
    finally:
        put(own)
