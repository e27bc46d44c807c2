"""The defaults of each optimizer, for new weights and for fine-tuning, and the batch size."""

import math
from typing import Any, NamedTuple

from mpi_train.config.resolved import Recipe
from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.shards import cost_of
from mpi_train.optim.schedule import DECAYING_TO_THE_END

DEFAULT_OPTIMIZER = "soap"
WARM_UP_PART, LONGEST_WARM_UP = 0.1, 500
SHORT_RUN_STEPS = 2000  # beyond it, weights wander at the full rate until single frames diverge
# Of --outer_steps. Twice this rate learns faster, but has made a new model diverge.
OUTER_INTERVAL, OUTER_LR, OUTER_MOMENTUM = 8, 0.35, 0.75
LOCAL_RATE_ROOM = 2.8  # over the first rate that a fine-tuning tries
BATCH_COST_FACTOR = 3.0  # times the root of an epoch's edges
FINE_TUNING_BATCH, FEWEST_STEPS_AN_EPOCH = 4, 8
LARGE_CELL = 5000  # edges; half as many such cells make a batch


class Defaults(NamedTuple):
    # For new weights: with the natural batch, a short run and 128 units. Else the first to try.
    lr: float
    batch_size: int | None = None  # if it is fixed, so is the learning rate
    scheduler: str = "linear"
    max_gradient_norm: float = 0.01
    weight_decay: float = 0.0
    step_size: int = 10
    force_error: str = "vector"
    outer_steps: bool = False
    energy_loss_growth: float = 1.0
    # Of --huber_delta. With MatterSim's, the energies' common offset drowns the forces' gradient.
    energy_delta_part: float = 1.0
    keep_general: bool = False
    tries_rates: bool = False
    most_epochs: int = 1000  # without --epochs
    least_gain: float = Recipe.least_gain
    batch_factor: float = 1.0
    fewest_steady_steps: int = 0


ADAM = Defaults(2e-3, batch_size=16, force_error="component")
SNES = Defaults(1.0, 32, scheduler="step", max_gradient_norm=0.0, force_error="component")
FROM_SCRATCH = {
    "soap": Defaults(4e-3, outer_steps=True),
    "muon": Defaults(4e-3),
    "adamw": Defaults(1e-3, weight_decay=0.01),
    "adam": ADAM,
    "snes": SNES,
}
TRIED = Defaults(
    1e-3,
    energy_loss_growth=20.0,
    energy_delta_part=0.3,
    keep_general=True,
    tries_rates=True,
    most_epochs=100,
)
FINE_TUNING = {
    "soap": TRIED,
    "muon": TRIED,
    "adamw": TRIED._replace(lr=1e-3 / 3, weight_decay=0.01),
    "adam": ADAM._replace(lr=2e-4, scheduler="step", max_gradient_norm=1.0),  # MatterSim's
    "snes": SNES,
}
# A NEP's steps are mostly fixed cost, and its epochs are cheap. It has no other materials to keep.
FOR_A_NEP: dict[str, Any] = {
    "batch_factor": 6.0,
    "least_gain": 2e-4,
    "most_epochs": 300,
    "keep_general": False,
}
NEP_RATE_FACTOR = 3.0
FOR_A_NEW_NEP: dict[str, Any] = {
    "energy_loss_growth": 10.0,
    "energy_delta_part": 0.1,
    "weight_decay": 0.02,
    "fewest_steady_steps": SHORT_RUN_STEPS,
}


def optimizer_of(config: TrainConfig) -> str:
    return config.optimizer or DEFAULT_OPTIMIZER


def defaults_for(config: TrainConfig) -> Defaults:
    usual = (FROM_SCRATCH if config.from_scratch else FINE_TUNING)[optimizer_of(config)]
    if config.model == "nep" and not usual.batch_size:
        usual = usual._replace(**FOR_A_NEP)
        if config.from_scratch:
            usual = usual._replace(lr=NEP_RATE_FACTOR * usual.lr, **FOR_A_NEW_NEP)
    # MatterSim's flag, for MatterSim's schedule.
    return usual if config.step_size is None else usual._replace(scheduler="step")


def decays_to_the_end(config: TrainConfig) -> bool:
    """Whether the learning rate does. Otherwise --epochs is only a limit."""
    return (config.scheduler or defaults_for(config).scheduler) in DECAYING_TO_THE_END


def chooses_length(config: TrainConfig) -> bool:
    return config.epochs is None and decays_to_the_end(config)


def most_epochs(config: TrainConfig) -> int:
    """A schedule that never ends keeps MatterSim's limit."""
    usual = defaults_for(config) if chooses_length(config) else ADAM
    return config.epochs or usual.most_epochs


def highest_local_rate(config: TrainConfig) -> float:
    """Up to which hosts raise the rate of their local steps. New weights have no room for that."""
    usual = defaults_for(config)
    return LOCAL_RATE_ROOM * usual.lr * (usual.tries_rates and not config.population_mode)


def wants_a_plan(config: TrainConfig) -> bool:
    """MatterSim's recipe and --balance edges promise a result that no measurement decides."""
    if config.slow_link is not None:
        return config.slow_link
    is_fixed = bool(defaults_for(config).batch_size) or config.balance == "edges"
    return not (is_fixed or config.population_mode)


def is_whitened(config: TrainConfig) -> bool:
    """Whether steps are taken in the coordinates of a Fisher matrix."""
    return bool(defaults_for(config).tries_rates or config.keep_general or config.replay_data_path)


def explained_batch_size(config: TrainConfig, train: Subset) -> tuple[int, str]:
    if fixed := defaults_for(config).batch_size:
        return fixed, f"the default with {optimizer_of(config)}"
    data = f"{len(train.rows):,} frames with {train.dataset.edge_count[train.rows].mean():,.0f}"
    size = default_batch_size(train, config.from_scratch, defaults_for(config).batch_factor)
    return size, f"for {data} neighbour pairs each"


def batch_and_steps(config: TrainConfig, train: Subset) -> tuple[int, int]:
    """The frames of a step, and the most steps of the whole run."""
    size = min(config.batch_size or explained_batch_size(config, train)[0], len(train.rows))
    return size, most_epochs(config) * math.ceil(len(train.rows) / size)


def default_batch_size(train: Subset, from_scratch: bool, factor: float = 1.0) -> int:
    natural = natural_batch_size(train, factor)
    if from_scratch:
        return natural
    floor = FINE_TUNING_BATCH // 2 if cost_of(*train).mean() > LARGE_CELL else FINE_TUNING_BATCH
    return max(natural, min(floor, math.ceil(len(train.rows) / FEWEST_STEPS_AN_EPOCH)))


def natural_batch_size(train: Subset, factor: float = 1.0) -> int:
    """The best for one core. Small sets need many steps; large ones can afford quieter ones."""
    return min(max(round(factor * ideal_batch_size(train)), 1), len(train.rows))


def ideal_batch_size(train: Subset) -> float:
    costs = cost_of(*train)
    return BATCH_COST_FACTOR * math.sqrt(costs.sum()) / costs.mean()
