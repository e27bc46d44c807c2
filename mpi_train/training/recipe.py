"""The defaults that depend on the optimizer, on whether the weights are new, and on the data.

docs/accuracy.md has the experiments behind them. A run keeps those that it began with.
"""

import dataclasses
from typing import Any

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset

RECIPE_OPTIONS = (
    "optimizer",
    "batch_size",
    "lr",
    "scheduler",
    "max_gradient_norm",
    "weight_decay",
    "energy_loss_ratio",
)
STOCK_RECIPE = {
    "batch_size": 16,
    "lr": 2e-4,
    "scheduler": "step",
    "max_gradient_norm": 1.0,
    "weight_decay": 0.0,
    "energy_loss_ratio": 1.0,
}


def with_recipe(config: TrainConfig, train: Subset) -> TrainConfig:
    """With a value for each of RECIPE_OPTIONS."""
    recipe: dict[str, Any] = STOCK_RECIPE | {"optimizer": "adam"}
    if config.from_scratch:
        recipe |= {"lr": 2e-3, "scheduler": "linear", "max_gradient_norm": 0.01}
    return filled_from(config, recipe)


def filled_from(config: TrainConfig, values: dict[str, Any]) -> TrainConfig:
    return dataclasses.replace(config, **{name: values[name] for name in unset_options(config)})


def unset_options(config: TrainConfig) -> list[str]:
    return [name for name in RECIPE_OPTIONS if getattr(config, name) is None]
