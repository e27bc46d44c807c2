"""The default learning rate, and in words each factor that has entered it."""

import math

from mpi_train.config.resolved import Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.startup.recipe import defaults

LARGEST_RATE_FACTOR = math.sqrt(2)  # for large batches; twice the rate is close to a collapse
# With more, a batch says less about each, and the full rate shuts a new model's last gate for good.
FEW_ELEMENTS = 4
TUNED_UNITS = 128

Rate = tuple[float, str]  # with its reason


def default_rate(config: TrainConfig, train: Subset, tried: Rate | None) -> Rate:
    """`tried` is what a fine-tuning's trials have found."""
    usual = defaults.defaults_for(config)
    if usual.batch_size:
        return usual.lr, f"the default with {defaults.optimizer_of(config)}"
    if config.from_scratch:
        factors = _factors_for_new_weights(config, train)
        rate = _times((usual.lr, f"{usual.lr:g} for new weights"), factors | _length(config, train))
    else:
        rate = tried or (usual.lr, "where the trials of `train` begin")
    return float(f"{rate[0]:.2g}"), rate[1]


def for_its_length(rate: Rate, config: TrainConfig, train: Subset) -> Rate:
    """From the rate of a short run."""
    return _times(rate, _length(config, train))


def rate_of_a_short_run(recipe: Recipe, config: TrainConfig, train: Subset) -> float:
    """What a later round inherits, since it applies the factor of its own length."""
    return recipe.lr / math.prod(_length(config, train).values())


def length_factor(steps: int) -> float:
    """Of the rate, for a run of so many steps."""
    return min(defaults.SHORT_RUN_STEPS / steps, 1) ** (1 / 3)


def _length(config: TrainConfig, train: Subset) -> dict[str, float]:
    """A run that chooses its length lowers its rate as it goes."""
    steps = defaults.batch_and_steps(config, train)[1]
    return {} if defaults.chooses_length(config) else {f"{steps:,} steps": length_factor(steps)}


def _times(rate: Rate, factors: dict[str, float]) -> Rate:
    words = (f", times {value:.2g} for {cause}" for cause, value in factors.items() if value != 1)
    return rate[0] * math.prod(factors.values()), rate[1] + "".join(words)


def _factors_for_new_weights(config: TrainConfig, train: Subset) -> dict[str, float]:
    factor = defaults.defaults_for(config).batch_factor
    # Where one structure exceeds the ideal batch, a part of the gain is already used up.
    room = math.sqrt(min(factor * defaults.ideal_batch_size(train), 1))
    growth = defaults.batch_and_steps(config, train)[0] / defaults.natural_batch_size(train, factor)
    factors = {"the batch size": min(math.sqrt(growth), max(LARGEST_RATE_FACTOR * room, 1))}
    if config.model == "nep":
        return factors
    elements = len(train.elements())
    return factors | {
        "the model's width": math.sqrt(TUNED_UNITS / (config.units or TUNED_UNITS)),
        f"{elements} elements": math.sqrt(FEW_ELEMENTS / max(elements, FEW_ELEMENTS)),
    }
