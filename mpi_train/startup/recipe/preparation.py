"""What a new run measures before its first step: the whitening and the rate."""

import copy
import dataclasses
from collections.abc import Callable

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
from mpi_train.optim.whitening import whitening_for
from mpi_train.parallel.world import World
from mpi_train.startup.general_structures import HELD, elements_of, generated
from mpi_train.startup.labels.outliers import without_large_forces
from mpi_train.startup.recipe.choice import Measured
from mpi_train.startup.recipe.defaults import defaults_for, is_whitened, optimizer_of
from mpi_train.startup.recipe.fisher import (
    GradientProbe,
    measure_fisher,
    weighted_sum,
)
from mpi_train.startup.recipe.learning_rate import Rate, for_its_length
from mpi_train.startup.recipe.precision_trial import precision_after_trial
from mpi_train.startup.recipe.rate_trials import RateTrials
from mpi_train.startup.recipe.soap_settings import may_be_sharp
from mpi_train.startup.references.recording import inherited_rate
from mpi_train.startup.sample import SMALL_SAMPLE_FRAMES, sample_of, sample_within, split_replay
from mpi_train.startup.splits import Splits
from mpi_train.step.build import StepOptions
from mpi_train.step.state import choose_trained

STRUCTURES_PER_ELEMENT, FEWEST_STRUCTURES = 2, 24  # generated ones
REPLAY_EDGES = 50_000  # at a --replay_ratio of 1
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
    if not is_whitened(config):
        return Measured(), {}

    def build() -> GradientProbe:
        model = copy.deepcopy(start)
        choose_trained(model, config)
        # A card would spend longer on capturing graphs than on these few passes.
        evaluator = evaluator_on(device, model, dataclasses.replace(config, graph_capture=False))
        return GradientProbe(world, evaluator, FlatParameters(model), between_rounds)

    probe, train = world.each(build), splits.train
    whitening_if = _measure_fishers(probe, config, splits)
    whitening, is_sharp, rate = whitening_if(False), False, None
    wants_rate = config.lr is None and defaults_for(config).tries_rates
    if wants_rate or may_be_sharp(config, train):
        evaluator = probe.evaluator
        # A card's mixed precision has not been tested yet.
        offered = FULL_PRECISION if device.is_accelerator else options.precision
        with logger.quietly():  # the run itself says what it finds
            precision = world.each(lambda: precision_after_trial(offered, evaluator, train, config))
        options = options._replace(precision=precision)
        with world.freeing_groups():
            trials = RateTrials(world, evaluator, config, options, splits, between_rounds)
            trials.prepare(whitening)
            if is_sharp := may_be_sharp(config, train) and trials.halves_the_error():
                trials.prepare(whitening := whitening_if(is_sharp), is_sharp)
            if wants_rate:
                rate = trials.best_rate()
                # A few steps only harm a start that has just learned these frames.
                rate = rate if is_sharp else max(rate, _inherited(world, config, start, train))
                rate = for_its_length(rate, config, train)
    return Measured(rate, is_sharp=is_sharp, earlier_drift=start.record.drift), whitening


def _inherited(world: World, config: TrainConfig, start: Potential, train: Subset) -> Rate:
    last = world.from_root(lambda: inherited_rate(start.record, train, optimizer_of(config)))
    return last, f"{last:.2g} from the start's last training, on some of these frames"


def _measure_fishers(
    probe: GradientProbe, config: TrainConfig, splits: Splits
) -> Callable[[bool], StateTensors]:
    """Returns what gives the whitening for usual or for sharp steps. Both are collective."""
    group = probe.group
    quick = group.each(lambda: _in_bf16_where_quicker(probe, config))
    rows = group.from_root(lambda: without_large_forces(splits.train).rows)
    own = measure_fisher(quick, sample_of(Subset(splits.train.dataset, rows)))
    if group.broadcast(not own):
        raise InputError(
            "The starting model has no finite gradient on the training frames. Check their "
            "geometry, and the model."
        )
    held = _held_structures(probe, config, splits)
    terms = [(weight, measure_fisher(quick, frames)) for weight, frames in held]
    # A small --replay_loss_ratio must not make the model look insensitive, and so lengthen steps.
    own_weight = max(TRAINING_DATA_WEIGHT, 1.0 - sum(weight for weight, _ in held))

    def whitening_if(is_sharp: bool) -> StateTensors:
        fisher = weighted_sum([(1.0 if is_sharp else own_weight, own), *terms])
        return group.broadcast_tensors(group.on_root(lambda: whitening_for(fisher)))

    return whitening_if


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
        frames = sample_within(replay, config.replay_ratio * REPLAY_EDGES, SMALL_SAMPLE_FRAMES)
        logger.info(
            f"Keeping the start's predictions for {len(frames.rows):,} of the "
            f"{len(splits.replay.rows):,} replay frames"
        )
        held.append((config.replay_loss_ratio, frames))
    return held
