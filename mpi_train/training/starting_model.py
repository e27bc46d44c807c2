"""The model that a new run starts from: loaded or made on rank 0, adapted, and sent to all."""

import copy
import dataclasses

import numpy as np
import torch
from loguru import logger

from mpi_train.calibration.initial_weights import new_model
from mpi_train.calibration.references import refit_correction
from mpi_train.calibration.sample import MOST_FRAMES, MOST_FRAMES_FOR_NEW_WEIGHTS, draw_sample
from mpi_train.calibration.slopes import suspicious_labels
from mpi_train.calibration.statistics import statistic_by_element
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.summary import symbols
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.evaluation.evaluator import Predicted
from mpi_train.evaluation.placement import evaluator_on
from mpi_train.evaluation.shipping import ship_model
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.shape import ModelShape
from mpi_train.parallel.world import World
from mpi_train.training.splits import Splits

SHAPE_OPTIONS = ("units", "num_blocks", "cutoff", "threebody_cutoff")
MOST_SLOPE_WARNINGS = 6


def shape_for(config: TrainConfig, loaded: ModelShape | None) -> ModelShape:
    asked = {name: value for name in SHAPE_OPTIONS if (value := getattr(config, name)) is not None}
    if loaded is None:
        shape = ModelShape(**asked)
        if shape.threebody_cutoff > shape.cutoff:
            if config.threebody_cutoff is not None:
                raise InputError(
                    f"--threebody_cutoff must not exceed the cutoff, {shape.cutoff} Å."
                )
            return dataclasses.replace(shape, threebody_cutoff=shape.cutoff)
        return shape
    if config.freeze_blocks > loaded.num_blocks:
        raise InputError(
            f"--freeze_blocks is {config.freeze_blocks}, but {config.load_model_path} has "
            f"{loaded.num_blocks} blocks. With that many frozen, the readout alone is trained."
        )
    for name, value in asked.items():
        if value != getattr(loaded, name):
            raise InputError(
                f"--{name} {value} differs from the {getattr(loaded, name)} that "
                f"{config.load_model_path} was trained with. Leave it out of the flags and of "
                "mpi_train.toml, or train new weights with --from_scratch."
            )
    return loaded


def starting_model(
    world: World,
    device: Device,
    config: TrainConfig,
    splits: Splits,
    shape: ModelShape,
    loaded: M3GNet | None,
) -> M3GNet:
    """Collective. `loaded` matters on the root only. The result is on the CPU."""
    data = splits.train.dataset
    # A small sample could miss the few frames that have a label.
    is_labelled = data.has_label[splits.train.rows, :2].all()
    most_frames = (
        MOST_FRAMES_FOR_NEW_WEIGHTS if config.from_scratch and is_labelled else MOST_FRAMES
    )
    sample = Subset(data, world.from_root(lambda: draw_sample(splits.train, most_frames).rows))
    model = ship_model(world, lambda: loaded or new_model(shape, sample, config.seed))
    probed = Subset(data, np.concatenate([sample.rows, splits.isolated_atoms.rows]))
    evaluator = world.each(lambda: evaluator_on(device, copy.deepcopy(model), config))
    predicted = evaluator.predict_together(world, probed)

    def adapted() -> M3GNet:
        _check_predictions(config, probed, predicted)
        if config.re_normalize:
            _re_normalize(model, config, splits.train)
        elif config.reference_energies == "refit":
            _refit(model, splits.train, probed, predicted)
        if not config.re_normalize and (config.init_scale, config.init_shift) != (None, None):
            logger.warning("--init_scale and --init_shift have no effect without --re_normalize.")
        return model

    return ship_model(world, adapted)


def _check_predictions(config: TrainConfig, probed: Subset, predicted: Predicted) -> None:
    is_broken = ~np.isfinite(predicted.energy)
    if is_broken.any():
        raise InputError(
            f"{probed.dataset.origin(probed.rows[is_broken][0])}: the starting model predicts no "
            "finite energy for this structure. Check its geometry, and the model."
        )
    if not config.from_scratch:
        warnings = suspicious_labels(probed, predicted)
        for index, warning in enumerate(warnings):
            logger.log("WARNING" if index < MOST_SLOPE_WARNINGS else "DEBUG", warning)


def _refit(model: M3GNet, train: Subset, probed: Subset, predicted: Predicted) -> None:
    size = len(model.reference_energies)
    correction = refit_correction(train, probed, predicted.energy, size)
    model.reference_energies = model.reference_energies + correction
    changes = [f"{symbols([int(z)])} {correction[z]:+.3f}" for z in np.flatnonzero(correction)]
    if changes:
        logger.info(f"Reference energies refitted, by (eV): {', '.join(changes)}")


def _re_normalize(model: M3GNet, config: TrainConfig, train: Subset) -> None:
    def chosen(key: str, given: float | None, current: np.ndarray) -> np.ndarray:
        if given is None:
            return statistic_by_element(key, train, current)
        return np.full_like(current, given)

    scale = chosen(config.scale_key, config.init_scale, model.scale.numpy())
    if not scale[train.elements()].all():
        dead = symbols(z for z in train.elements() if not scale[z])
        raise InputError(
            f"--re_normalize gives {dead} a scale of 0, with which nothing can be learnt. "
            "Choose another --scale_key, or set --init_scale."
        )
    model.scale.copy_(torch.from_numpy(scale))
    model.reference_energies = chosen(config.shift_key, config.init_shift, model.reference_energies)
    logger.info(f"Scale and shift set anew for {symbols(train.elements())}")
