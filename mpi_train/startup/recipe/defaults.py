"""The defaults that depend on the optimizer, on whether the weights are new, and on the data.

docs/dev/optimization.md explains them, and docs/benchmarks/ has the experiments.
A run keeps those that it began with.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from mpi_train.config.resolved import Settings
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of
from mpi_train.optim.schedule import DECAYING_TO_THE_END
from mpi_train.optim.soap_settings import SoapSettings
from mpi_train.startup.recipe.large_batches import DEFAULT_BATCH, LargeBatch
from mpi_train.startup.recipe.rate_trial import RateTrial

DEFAULT_OPTIMIZER = "soap"
BATCH_COST_FACTOR = 3.0  # times the root of an epoch's edges
LARGEST_RATE_FACTOR = math.sqrt(2)  # for large batches; twice the rate is close to a collapse
# With more, a batch says less about each, and the full rate shuts a new model's last gate for good.
FEW_ELEMENTS = 4
TUNED_UNITS = 128  # the width for which the rates of new weights are given
# Beyond this, weights drift at the full rate until single frames blow up.
SHORT_RUN_STEPS, LOWEST_LENGTH_FACTOR = 2000, 0.25
# Of the error that a batch's frames share, the part by which one step moves the predictions.
STEP_PARTS = {"soap": 0.1, "muon": 0.05, "adamw": 0.015}
FINE_TUNING_BATCH, FEWEST_STEPS_AN_EPOCH = 4, 8
LARGE_CELL = 5000  # edges; half as many such cells make a batch


class Recipe(NamedTuple):
    lr: float  # without `batch_size`: for the natural batch, a short run and the 1M width
    batch_size: int | None = None
    scheduler: str = "linear"
    max_gradient_norm: float = 0.01
    weight_decay: float = 0.0
    step_size: int = 10
    force_error: str = "vector"
    outer_steps: bool = False
    energy_loss_growth: float = 1.0
    keep_general: bool = False


ADAM = Recipe(2e-3, batch_size=16, force_error="component")
SNES = Recipe(1.0, batch_size=32, scheduler="step", max_gradient_norm=0.0, force_error="component")
FROM_SCRATCH = {
    "soap": Recipe(4e-3, outer_steps=True),
    "muon": Recipe(4e-3),
    "adamw": Recipe(1e-3, weight_decay=0.01),
    "adam": ADAM,
    "snes": SNES,
}
# The rate is measured. This one is its upper limit.
MEASURED = Recipe(8e-3, energy_loss_growth=20.0, keep_general=True)
FINE_TUNING = {
    "soap": MEASURED,
    "muon": MEASURED,
    "adamw": MEASURED._replace(weight_decay=0.01),
    "adam": ADAM._replace(lr=2e-4, scheduler="step", max_gradient_norm=1.0),  # MatterSim's
    "snes": SNES,
}
RECIPE_OPTIONS = ("optimizer", *Recipe._fields)


def recipe_for(config: TrainConfig) -> Recipe:
    recipes = FROM_SCRATCH if config.from_scratch else FINE_TUNING
    recipe = recipes[config.optimizer or DEFAULT_OPTIMIZER]
    # MatterSim's flag, for MatterSim's schedule.
    return recipe if config.step_size is None else recipe._replace(scheduler="step")


def _decays_to_the_end(config: TrainConfig) -> bool:
    """Otherwise --epochs is only a limit."""
    return (config.scheduler or recipe_for(config).scheduler) in DECAYING_TO_THE_END


def with_recipe(config: TrainConfig, train: Subset, trial: RateTrial | None = None) -> TrainConfig:
    """With a value for each of RECIPE_OPTIONS. A fine-tuning's rate comes from `trial`."""
    optimizer, recipe = config.optimizer or DEFAULT_OPTIMIZER, recipe_for(config)
    if recipe.batch_size is None:
        default = default_batch_size(train, config.from_scratch)
        batch_size = min(config.batch_size or default, len(train.rows))
        lr = recipe.lr
        if config.from_scratch:
            lr *= _factor_for_new_weights(config, train, batch_size)
        elif trial is not None:
            # A host that takes local steps sees only a part of the batch.
            frames = batch_size if config.sync_every == 1 else min(batch_size, default)
            measured = STEP_PARTS[optimizer] * trial.rate_that_mends(frames)
            if (large := large_batch(config, train, trial.odds)).growth > 1:
                grown = STEP_PARTS[optimizer] * trial.rate_that_mends(default) * large.rate_factor
                measured = max(measured, grown)
            lr = min(lr, max(measured, trial.inherited))
        lr *= length_factor(config.epochs * math.ceil(len(train.rows) / batch_size))
        recipe = recipe._replace(lr=float(f"{lr:.2g}"), batch_size=default)
    if not _decays_to_the_end(config):
        recipe = recipe._replace(energy_loss_growth=1.0)
    return filled_from(config, recipe._asdict() | {"optimizer": optimizer})


def adapts_to_the_batch(config: TrainConfig) -> bool:
    """Only SOAP does, in whitened steps that all hosts take together."""
    is_whitened = not config.from_scratch and config.keep_general is not False
    is_soap = (config.optimizer or DEFAULT_OPTIMIZER) == "soap"
    return is_whitened and is_soap and config.sync_every == 1


def large_batch(config: TrainConfig, train: Subset, odds: float = 1.0) -> LargeBatch:
    if not adapts_to_the_batch(config):
        return DEFAULT_BATCH
    default = default_batch_size(train, from_scratch=False)
    batch_size = min(config.batch_size or default, len(train.rows))
    steps = config.epochs * math.ceil(len(train.rows) / batch_size)
    # Replay data asks for the least forgetting, and a pull to one start would make members alike.
    is_held_back = config.replay_data_path or config.population_mode
    may_sharpen = _decays_to_the_end(config) and not is_held_back
    return LargeBatch(batch_size / default, round(odds, 1), steps if may_sharpen else math.inf)


def soap_settings(
    config: TrainConfig, train: Subset, is_whitened: bool, odds: float = 1.0
) -> SoapSettings:
    """`config` has its recipe filled in."""
    if not is_whitened:
        return SoapSettings()
    return large_batch(config, train, odds).soap_settings(config.lr or 0.0)


def rate_of_a_short_run(settings: Settings) -> float:
    """What a later round inherits, since it applies the factor of its own length."""
    return settings.lr / length_factor(settings.epochs * settings.steps_per_epoch)


def _factor_for_new_weights(config: TrainConfig, train: Subset, batch_size: int) -> float:
    # Where one structure exceeds the ideal batch, a part of the gain is already used up.
    room = math.sqrt(min(_ideal_batch_size(train), 1))
    # Hosts that step apart see only their own shares, and their outer step adds to the rate.
    largest = 1 if config.sync_every > 1 else max(LARGEST_RATE_FACTOR * room, 1)
    factor = min(math.sqrt(batch_size / natural_batch_size(train)), largest)
    factor *= math.sqrt(TUNED_UNITS / (config.units or TUNED_UNITS))
    return factor * math.sqrt(FEW_ELEMENTS / max(len(train.elements()), FEW_ELEMENTS))


def length_factor(steps: int) -> float:
    """Of the rate, for a run of so many steps."""
    return max(min(SHORT_RUN_STEPS / steps, 1) ** (1 / 3), LOWEST_LENGTH_FACTOR)


def default_batch_size(train: Subset, from_scratch: bool) -> int:
    natural = natural_batch_size(train)
    if from_scratch:
        return natural
    floor = FINE_TUNING_BATCH // 2 if cost_of(*train).mean() > LARGE_CELL else FINE_TUNING_BATCH
    return max(natural, min(floor, math.ceil(len(train.rows) / FEWEST_STEPS_AN_EPOCH)))


def natural_batch_size(train: Subset) -> int:
    """The best for one core. Small sets need many steps; large ones can afford quieter ones."""
    return min(max(round(_ideal_batch_size(train)), 1), len(train.rows))


def _ideal_batch_size(train: Subset) -> float:
    costs = cost_of(*train)
    return BATCH_COST_FACTOR * math.sqrt(costs.sum()) / costs.mean()


def filled_from(config: TrainConfig, values: dict[str, Any]) -> TrainConfig:
    return dataclasses.replace(config, **{name: values[name] for name in unset_options(config)})


def unset_options(config: TrainConfig) -> list[str]:
    return [name for name in RECIPE_OPTIONS if getattr(config, name) is None]
