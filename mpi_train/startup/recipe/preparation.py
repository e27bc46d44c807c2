"""What a new run measures before its first step: the link, the whitening and the rate's trial."""

import copy
from collections.abc import Callable

import numpy as np

from mpi_train.config.given import with_fallbacks
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.devices.select import choose_precision
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import evaluator_on
from mpi_train.model.potential import Potential
from mpi_train.optim.flat import FlatParameters, StateTensors
from mpi_train.optim.whitening import (
    FACTOR_DAMPING,
    SHARP_FACTOR_DAMPING,
    Whitening,
    sensitivity,
    whitening_for,
)
from mpi_train.parallel.world import World
from mpi_train.records import LABELS
from mpi_train.startup.general_structures import HELD, elements_of, generated
from mpi_train.startup.labels.outliers import without_large_forces
from mpi_train.startup.recipe.choice import Measured
from mpi_train.startup.recipe.defaults import defaults_for, is_whitened, optimizer_of
from mpi_train.startup.recipe.fisher import (
    STRESS_WEIGHT,
    GradientProbe,
    measure_fisher,
    weighted_sum,
)
from mpi_train.startup.recipe.forecast import Forecaster
from mpi_train.startup.recipe.hosts import measure_for_the_link
from mpi_train.startup.recipe.large_batches import large_batch
from mpi_train.startup.recipe.learning_rate import RateTrial, measure_agreement, needs_a_trial
from mpi_train.startup.references.recording import inherited_rate
from mpi_train.startup.sample import sample_within, split_replay
from mpi_train.startup.splits import Splits
from mpi_train.step.build import StepOptions
from mpi_train.step.state import choose_trained

STRUCTURES_PER_ELEMENT, FEWEST_STRUCTURES = 2, 24  # generated ones
REPLAY_EDGES = 50_000  # at a --replay_ratio of 1
TRAINING_EDGES, FEWEST_FRAMES, MOST_COMPARED = 25_000, 4, 32
NO_FORCE_ERROR = 5e-3  # eV/Å
TRAINING_DATA_WEIGHT = 0.15  # in the Fisher matrix, against 1 for the general structures


def measure(
    world: World,
    device: Device,
    config: TrainConfig,
    options: StepOptions,
    start: Potential,
    splits: Splits,
    between_rounds: Callable[[], None],
) -> tuple[Measured, StateTensors]:
    """What the recipe is chosen from, and the whitening, which may be empty. Collective."""
    link, reason = None, ""
    if config.slow_link and world.host_count > 1:
        forecaster = Forecaster(world, device, config, options, copy.deepcopy(start), splits.train)
        link, reason = measure_for_the_link(config, forecaster)
        config = with_fallbacks(config, link._asdict())  # the rest follows from --sync_every
    if not is_whitened(config):
        return Measured(None, link, reason), {}

    def build() -> GradientProbe:
        model = copy.deepcopy(start)
        choose_trained(model, config)
        evaluator = evaluator_on(device, model, config)
        return GradientProbe(world, evaluator, FlatParameters(model), between_rounds)

    whitening, trial = _measure_the_start(world.each(build), config, splits)
    return Measured(trial, link, reason), whitening


def _measure_the_start(
    probe: GradientProbe, config: TrainConfig, splits: Splits
) -> tuple[StateTensors, RateTrial | None]:
    group = probe.group
    quick = group.each(lambda: _in_bf16_where_quicker(probe, config))
    train = Subset(
        splits.train.dataset, group.from_root(lambda: without_large_forces(splits.train).rows)
    )
    own = measure_fisher(quick, sample_within(train, TRAINING_EDGES, FEWEST_FRAMES))
    if group.broadcast(not own):
        raise InputError(
            "The starting model has no finite gradient on the training frames. Check their "
            "geometry, and the model."
        )
    held = _held_structures(probe, config, splits)
    terms = [(weight, measure_fisher(quick, frames)) for weight, frames in held]
    # A small --replay_loss_ratio must not make the model look insensitive, and so raise the rate.
    own_weight = max(TRAINING_DATA_WEIGHT, 1.0 - sum(weight for weight, _ in held))
    fisher = weighted_sum([(own_weight, own), *terms])
    whitening = group.broadcast_tensors(group.on_root(lambda: whitening_for(fisher)))
    if not needs_a_trial(config, splits.train):
        return whitening, None
    moved = group.from_root(lambda: sensitivity(fisher))
    trial = _try_the_start(probe, config, train, whitening, moved)
    if (large := large_batch(config, splits.train, trial.odds)).sharpness:
        fisher = weighted_sum([(large.between(own_weight, 1.0), own), *terms])
        damping = large.between(FACTOR_DAMPING, SHARP_FACTOR_DAMPING)
        whitening = group.broadcast_tensors(group.on_root(lambda: whitening_for(fisher, damping)))
        trial = trial._replace(sensitivity=group.from_root(lambda: sensitivity(fisher)))
    record, optimizer = probe.evaluator.model.record, optimizer_of(config)
    inherited = group.from_root(lambda: inherited_rate(record, splits.train, optimizer))
    return whitening, trial._replace(inherited=inherited)


def _in_bf16_where_quicker(probe: GradientProbe, config: TrainConfig) -> GradientProbe:
    """Random labels leave far more noise in the Fisher matrix than its rounding does."""
    model, device = probe.evaluator.model, probe.evaluator.micro_batches.device
    if device.is_accelerator:  # whose mixed precision has not been tested yet
        return probe
    precision = choose_precision(device, config.wants_amp, "bf16", warns=False)
    if precision == FULL_PRECISION or precision.emulated:
        return probe
    return probe.predicting_with(model.predictor(device, precision, config.backend))


def _held_structures(
    probe: GradientProbe, config: TrainConfig, splits: Splits
) -> list[tuple[float, Subset]]:
    """Each kind with its weight."""
    model, held = probe.evaluator.model, []
    if defaults_for(config).keep_general if config.keep_general is None else config.keep_general:
        elements = len(elements_of(model)[0])
        count = max(STRUCTURES_PER_ELEMENT * elements, FEWEST_STRUCTURES)
        logger.info(f"Keeping the start's predictions for {count} generated structures")
        held.append((1.0, generated(probe.group, model, count, HELD)))
    if splits.replay is not None:
        replay, _ = split_replay(splits.replay)
        frames = sample_within(replay, config.replay_ratio * REPLAY_EDGES, FEWEST_FRAMES)
        logger.info(
            f"Keeping the start's predictions for {len(frames.rows):,} of the "
            f"{len(splits.replay.rows):,} replay frames"
        )
        held.append((config.replay_loss_ratio, frames))
    return held


def _try_the_start(
    probe: GradientProbe,
    config: TrainConfig,
    train: Subset,
    whitening: StateTensors,
    sensitivity: float,
) -> RateTrial:
    """On the forces. Where they are absent, or zero by symmetry, on the other labels too."""
    data, rows = train
    is_trained = data.has_label[rows] * data.weights[rows] * np.array(config.loss_ratios) > 0
    mapping, trials = Whitening(probe.flat, whitening), list[RateTrial]()
    for label, weight in (("forces", 1.0), ("energy", 1.0), ("stress", STRESS_WEIGHT)):
        labelled = Subset(data, rows[is_trained[:, LABELS.index(label)]])
        frames = sample_within(labelled, TRAINING_EDGES, FEWEST_FRAMES, MOST_COMPARED)
        error, agreement = measure_agreement(probe, frames, mapping, label)
        trials.append(RateTrial(weight * error, agreement, sensitivity))
        if trials[0].error > NO_FORCE_ERROR:
            break
    return max(trials, key=lambda own: own.rate_that_mends(1))
