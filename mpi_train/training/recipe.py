"""The defaults that depend on the optimizer, on whether the weights are new, and on the data.

docs/accuracy.md has the experiments behind them. A run keeps those that it began with.
"""

import dataclasses
import math
from typing import Any, NamedTuple

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.shares import cost_of
from mpi_train.model.shape import ModelShape

DEFAULT_OPTIMIZER = "soap"
BATCH_COST_FACTOR = 3.0  # times the root of an epoch's edges
LARGEST_RATE_FACTOR = math.sqrt(2)  # for large batches; twice the rate is close to a collapse
# With more, a batch says less about each, and the full rate shuts a new model's last gate for good.
FEW_ELEMENTS = 4
# Beyond this, weights drift at the full rate until single frames blow up.
SHORT_RUN_STEPS, LOWEST_LENGTH_FACTOR = 2000, 0.25


class Recipe(NamedTuple):
    lr: float  # without `batch_size`: for the natural batch, a short run and the 1M width
    batch_size: int | None = None
    scheduler: str = "linear"
    max_gradient_norm: float = 0.01
    weight_decay: float = 0.0
    step_size: int = 10
    force_error: str = "vector"
    outer_steps: bool = False


SOAP = Recipe(4e-3, outer_steps=True)
ADAM = Recipe(2e-3, batch_size=16, force_error="component")
SNES = Recipe(1.0, batch_size=32, scheduler="step", max_gradient_norm=0.0, force_error="component")
FROM_SCRATCH = {
    "soap": SOAP,
    "muon": Recipe(4e-3),
    "adamw": Recipe(1e-3, weight_decay=0.01),
    "adam": ADAM,
    "snes": SNES,
}
FINE_TUNING = {
    "soap": SOAP._replace(lr=1e-3),
    "muon": Recipe(1e-3),
    "adamw": Recipe(2e-4, weight_decay=0.01),
    "adam": ADAM._replace(lr=2e-4, scheduler="step", max_gradient_norm=1.0),  # MatterSim's
    "snes": SNES,
}
RECIPE_OPTIONS = ("optimizer", *Recipe._fields)


def with_recipe(config: TrainConfig, train: Subset) -> TrainConfig:
    """With a value for each of RECIPE_OPTIONS."""
    optimizer = config.optimizer or DEFAULT_OPTIMIZER
    recipe = (FROM_SCRATCH if config.from_scratch else FINE_TUNING)[optimizer]
    if recipe.batch_size is None:
        natural = natural_batch_size(train)
        batch_size = min(config.batch_size or natural, len(train.rows))
        factor = math.sqrt(batch_size / natural)
        # Where one structure exceeds the ideal batch, a part of the gain is already used up.
        room = math.sqrt(min(_ideal_batch_size(train), 1))
        # Hosts that step apart see only their own shares, and their outer step adds to the rate.
        largest = 1 if config.sync_every > 1 else max(LARGEST_RATE_FACTOR * room, 1)
        factor = min(factor, largest)
        factor *= length_factor(config.epochs * math.ceil(len(train.rows) / batch_size))
        if config.from_scratch:
            factor *= math.sqrt(ModelShape.units / (config.units or ModelShape.units))
            factor *= math.sqrt(FEW_ELEMENTS / max(len(train.elements()), FEW_ELEMENTS))
        lr = float(f"{recipe.lr * factor:.2g}")
        recipe = recipe._replace(lr=lr, batch_size=natural)
    if config.step_size is not None:  # MatterSim's flag, for MatterSim's schedule
        recipe = recipe._replace(scheduler="step")
    return filled_from(config, recipe._asdict() | {"optimizer": optimizer})


def length_factor(steps: int) -> float:
    """Of the rate, for a run of so many steps."""
    return max(min(SHORT_RUN_STEPS / steps, 1) ** (1 / 3), LOWEST_LENGTH_FACTOR)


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
