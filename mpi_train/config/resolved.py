"""The settings that decide a run's steps, once every default is known. None of them is optional."""

from dataclasses import dataclass, field, replace
from typing import Any

from mpi_train.config.train import TrainConfig

# The fields of Recipe that a flag can set.
RECIPE_OPTIONS = (
    *("optimizer", "batch_size", "lr", "scheduler", "step_size", "max_gradient_norm"),
    *("weight_decay", "outer_steps", "force_error", "energy_loss_growth", "keep_general"),
    *("energy_huber_delta", "exchange_dtype", "sync_every"),
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each value that depends on the data, the start or the hosts. startup/recipe chooses them.

    A checkpoint holds the fields by name, so they change only with an upgrade.
    """

    optimizer: str
    batch_size: int
    lr: float
    scheduler: str
    step_size: int
    max_gradient_norm: float
    weight_decay: float
    outer_steps: bool
    force_error: str
    energy_loss_growth: float
    energy_huber_delta: float
    keep_general: bool
    exchange_dtype: str
    sync_every: int

    most_epochs: int  # without --epochs
    steady_steps: int  # after which the rate begins to fall, if the run chooses its length; or 0
    least_gain: float = 0.00125  # of the error, for which such a run takes another epoch
    takes_held_out: bool  # whether the validation frames are trained on during the last decay
    scored_energy_weight: float  # in the loss that compares epochs
    prefers_late_epochs: bool  # to an earlier one whose lower loss may be noise
    records_drift: bool  # in the history and the models
    drift_target: float  # eV/Å, beyond which the weights are pulled towards the start; or 0
    warm_up_part: float  # of the steps, under a rate that decays to the end
    longest_warm_up: int  # steps
    outer_steps_interval: int
    outer_steps_lr: float
    outer_steps_momentum: float
    soap_momentum: float
    soap_damping: float
    soap_covariance_interval: int
    soap_search_interval: int
    soap_pull: float
    highest_local_rate: float = 0.0  # up to which local steps raise the rate with the hosts
    layer_rates: bool  # whether layers with large weights take larger steps
    resample: bool  # whether a committee's members draw their own frames

    # The rest of the plan. A run that has none is without `hosts`.
    hosts: list[str] = field(default_factory=list)  # that it was made for, with their devices
    spare_hosts: list[int] = field(default_factory=list)  # those of them that do not train
    host_speeds: list[float] = field(default_factory=list)  # of the others, as they were timed
    update_batch: int = 0  # frames; the rate and SOAP's settings were chosen for it

    release: str  # of mpi_train, that began the run
    given: list[str]  # the options that flags have set
    reasons: dict[str, str]  # by field, for those that matter to this run

    @property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in RECIPE_OPTIONS}


@dataclass(frozen=True, kw_only=True)
class Settings(Recipe):
    """The recipe, with `batch_size` at most the training frames, and the other options of steps."""

    seed: int
    epochs: int  # at most
    chooses_length: bool
    steps_per_epoch: int
    early_stop_patience: int  # 0 is never
    loss_ratios: tuple[float, float, float]  # of energy, forces and stress
    huber_delta: float
    ema_decay: float
    freeze_blocks: int
    trainable_scale: bool
    trainable_shift: bool
    balance: str
    outer_lr: float
    outer_momentum: float | None  # None leaves it to the hosts and the rounds
    population: int  # members or individuals; 1 in a single run
    population_mode: str  # or empty
    pbt_interval: int  # 0 leaves it to the length of an epoch
    pbt_lr_range: float  # 0 leaves it to the number of members
    snes_sigma: float
    save_checkpoint: bool


def resolve(config: TrainConfig, recipe: Recipe, frames: int) -> Settings:
    batch_size = min(recipe.batch_size, frames)
    return Settings(
        **vars(replace(recipe, batch_size=batch_size)),
        seed=config.seed,
        epochs=config.epochs or recipe.most_epochs,
        chooses_length=config.epochs is None and recipe.steady_steps > 0,
        steps_per_epoch=-(-frames // batch_size),
        early_stop_patience=config.early_stop_patience or 0,
        loss_ratios=config.loss_ratios,
        huber_delta=config.huber_delta,
        ema_decay=config.ema_decay,
        freeze_blocks=config.freeze_blocks,
        trainable_scale=config.trainable_scale,
        trainable_shift=config.trainable_shift,
        balance=config.balance,
        outer_lr=config.outer_lr,
        outer_momentum=config.outer_momentum,
        population=config.population or 1,
        population_mode=config.population_mode or "",
        pbt_interval=config.pbt_interval or 0,
        pbt_lr_range=config.pbt_lr_range or 0.0,
        snes_sigma=config.snes_sigma,
        save_checkpoint=config.save_checkpoint,
    )
