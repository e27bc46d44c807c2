"""The options of `train`. Each class's docstring is its heading in the help."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from mpi_train.config.accept import AcceptOptions
from mpi_train.config.given import is_given, with_fallbacks
from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.nep import NepOptions, whole_l_max
from mpi_train.config.option import check_values, fields_of, free_option, option
from mpi_train.config.population import DEFAULT_INDIVIDUALS, DEFAULT_MEMBERS, PopulationOptions
from mpi_train.config.reading import ReadOptions
from mpi_train.config.references import reference_choice
from mpi_train.config.run import RunOptions
from mpi_train.config.updates import ForgettingOptions, LossOptions, UpdateOptions
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.paths import require_working_directory

DEFAULT_MODEL = "mattersim-v1.0.0-1m"
MODELS = ("m3gnet", "nep")
NEP_STRESS_RATIO = 0.02  # so few weights fit forces clearly worse under MatterSim's
LONGEST_CUTOFF = 100  # Å
RE_NORMALIZING_OPTIONS = ("scale_key", "shift_key", "init_scale", "init_shift")
SPARED_OPTIONS = (
    *RE_NORMALIZING_OPTIONS,
    *("force_loss_ratio", "stress_loss_ratio", "ckpt_interval", "run_name", "wandb_project"),
)
NOT_FOR_A_NEP = (
    *("num_blocks", "re_normalize", "trainable_scale", "trainable_shift", "use_amp", "amp_dtype"),
    *("keep_general", "replay_data_path"),
)
# A run's config.toml has these whether or not they act, and may be given to a new run.
RECIPE_VALUES = {
    "step_size": (10,),
    "energy_loss_growth": (1, 20),
    "outer_lr": (0.7,),
    "outer_momentum": (0.6,),
}


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Data"""

    # A continued run compares the files' content, so the paths are free to change.
    train_data_path: tuple[str, ...] = free_option(
        (),
        "Files, folders or globs. Default: train.xyz, with test.xyz for validation if present.",
        path="input",
    )
    valid_data_path: tuple[str, ...] = free_option(
        (), "Data that chooses the best model.", path="input"
    )
    valid_fraction: float = option(
        0.0,
        "Hold out this fraction of the training data for validation. A run without --epochs or "
        "validation data holds out a tenth, and at most 100 frames.",
        at_least=0,
        below=1,
    )
    test_data_path: tuple[str, ...] = free_option(
        (), "Data that is scored once, at the end.", path="input"
    )
    max_force: float | None = option(
        None, "Leave out training and validation frames with a larger force, in eV/Å.", above=0
    )
    offset_per_file: bool = option(
        False, "Shift each file's energies to match the largest's, as for a mix of DFT settings."
    )
    cache_path: str | None = free_option(
        None,
        "Each host's folder for parsed data. Default: ~/.cache/mpi_train/stores.",
        path="output_folder",
        on_every_host=True,
    )


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Model"""

    model: str | None = free_option(
        None, "Default: that of --load_model_path. nep reads nep.in.", choices=MODELS
    )
    load_model_path: str | None = free_option(
        None,
        f"A checkpoint, nep.txt, a run folder, or mattersim-v1.0.0-5m. Default: {DEFAULT_MODEL}.",
        path="input",
    )
    from_scratch: bool = option(False, "Start from new weights.")
    # These four are compared with the model's own values instead.
    units: int | None = free_option(
        None, "Width of a new model. Default: 128, or 30 for a NEP.", at_least=1, at_most=4096
    )
    num_blocks: int | None = free_option(
        None, "Depth of a new model. Default: 3.", at_least=1, at_most=100
    )
    cutoff: float | None = free_option(
        None, "A new model's cutoff, in Å. Default: 5, or 6.", above=0, at_most=LONGEST_CUTOFF
    )
    threebody_cutoff: float | None = free_option(
        None,
        "Its cutoff for angles, in Å. Default: 4, or by the data.",
        above=0,
        at_most=LONGEST_CUTOFF,
    )


@dataclass(frozen=True, kw_only=True)
class ScalingOptions:
    """Reference energies and scales"""

    reference_energies: tuple[str, ...] = option(
        ("refit",),
        "refit each element's energy where that helps, or keep it. Values in eV may follow, as in "
        "refit Cu=-3.7.",
    )
    re_normalize: bool = option(
        False, "Instead of the refit, set scale and shift from statistics, as MatterSim does."
    )
    scale_key: str = option(
        "per_species_forces_rms",
        "The statistic for --re_normalize's scale.",
        choices=(
            "per_species_forces_rms",
            "forces_rms",
            "per_species_energy_std",
            "per_atom_energy_std",
            "total_energy_std",
        ),
    )
    shift_key: str = option(
        "per_species_energy_mean_linear_reg",
        "The statistic for --re_normalize's shift.",
        choices=(
            "per_species_energy_mean_linear_reg",
            "per_species_energy_mean",
            "per_atom_energy_mean",
            "total_energy_mean",
        ),
    )
    init_scale: float | None = option(None, "With --re_normalize: every element's scale, in eV.")
    init_shift: float | None = option(None, "With --re_normalize: every element's shift, in eV.")
    trainable_scale: bool = option(False, "Train each element's scale.")
    trainable_shift: bool = option(False, "Train a correction to each element's shift.")


@dataclass(frozen=True, kw_only=True)
class SpeedOptions:
    """Precision and ranks"""

    use_amp: bool | None = free_option(
        None,
        "Mixed precision in training steps. Default: where the device has it, and a trial "
        "finds it close to fp32.",
    )
    amp_dtype: str | None = free_option(
        None,
        "fp16 scales the loss. Default: fp16 on cards, and bf16 on CPUs.",
        choices=("bf16", "fp16"),
    )
    balance: str = free_option(
        "speed",
        "Divide batches by measured speed, or by edges alone, which repeats bit for bit.",
        choices=("speed", "edges"),
    )
    mpi_buffers: str = free_option(
        "auto",
        "Give MPI the device's memory, or a copy on the host.",
        choices=("auto", "host", "device"),
    )
    slow_link: bool | None = option(
        None,
        "Plan the batch, the hosts that train, --exchange_dtype and --sync_every from the measured "
        "devices and link. Default: on, except with adam, snes, populations and --balance edges.",
    )
    exchange_dtype: str = option(
        "fp32",
        "The precision between hosts, if the plan does not choose it.",
        choices=("fp32", "bf16", "int8", "int4"),
    )
    sync_every: int = option(
        1, "Most local steps between exchanges, if the plan does not choose them.", at_least=1
    )
    outer_lr: float = option(1.0, "With --sync_every: the outer learning rate.", above=0)
    outer_momentum: float | None = option(
        None,
        "With --sync_every: the outer momentum. Default: by the hosts and the round.",
        at_least=0,
        below=1,
    )
    enable_profiling: bool = free_option(False, "Trace a few steps, and log where their time goes.")
    profiler_output_dir: str = free_option(
        "profiles",
        "Each host's folder for the traces.",
        path="output_folder",
        on_every_host=True,
        used_with="enable_profiling",
    )


@dataclass(frozen=True, kw_only=True)
class TrainConfig(
    DataOptions,
    ReadOptions,
    AcceptOptions,
    ModelOptions,
    NepOptions,
    ScalingOptions,
    LossOptions,
    UpdateOptions,
    ForgettingOptions,
    PopulationOptions,
    HardwareOptions,
    SpeedOptions,
    RunOptions,
):
    """Train or fine-tune a potential."""

    def __post_init__(self, _fallbacks: object) -> None:
        check_values(self)
        self.check_kernels()
        object.__setattr__(self, "l_max", whole_l_max(self.l_max))
        given = reference_choice(self.reference_energies).given
        is_snes = self.optimizer == "snes"
        self.check_population(is_snes)
        conflicts = {
            "--from_scratch and --load_model_path": self.from_scratch and self.load_model_path,
            "--valid_fraction and --valid_data_path": self.valid_fraction and self.valid_data_path,
            "--from_scratch and --freeze_blocks": self.from_scratch and self.freeze_blocks,
            "--from_scratch and --replay_data_path": self.from_scratch and self.replay_data_path,
            "--from_scratch and --keep_general": self.from_scratch and self.keep_general,
            "--optimizer snes and --keep_general": is_snes and self.keep_general,
            "--re_normalize and --replay_data_path": self.re_normalize and self.replay_data_path,
            "--re_normalize and values in --reference_energies": self.re_normalize and given,
            "--use_amp and --dtype float64": self.use_amp and self.dtype == "float64",
            "--optimizer snes and --population_mode": is_snes and self.population_mode,
            "--optimizer snes and --replay_data_path": is_snes and self.replay_data_path,
            "--optimizer snes and --sync_every": is_snes and self.sync_every > 1,
            "--optimizer snes and --slow_link": is_snes and self.slow_link,
            "--population_mode and --slow_link": self.population_mode and self.slow_link,
            "--optimizer snes and --use_amp": is_snes and self.use_amp,
            "--optimizer snes and --freeze_blocks": is_snes and self.freeze_blocks,
            "--optimizer snes and --weight_decay": is_snes and self.weight_decay,
            "--optimizer snes and --outer_steps": is_snes and self.outer_steps,
            "--optimizer snes and --force_error vector": is_snes and self.force_error == "vector",
            "--optimizer snes and --max_gradient_norm": is_snes and self.max_gradient_norm,
        }
        if self.model == "nep":
            conflicts |= {f"A NEP and --{name}": getattr(self, name) for name in NOT_FOR_A_NEP}
            conflicts["A NEP and --optimizer snes"] = is_snes
        for pair, is_conflict in conflicts.items():
            if is_conflict:
                raise InputError(f"{pair} exclude each other. Leave one out.")
        if not any(self.loss_ratios):
            raise InputError("Every term of the loss is switched off. Include at least one label.")

    @property
    def loss_ratios(self) -> tuple[float, float, float]:
        """Of energy, forces and stress."""
        return (
            float(self.include_energy),
            self.force_loss_ratio * self.include_forces,
            self.stress_loss_ratio * (self.include_stresses is not False),
        )

    @property
    def has_validation(self) -> bool:
        """By a flag. A run that chooses its length holds frames out without one."""
        return bool(self.valid_data_path or self.valid_fraction)

    @property
    def wants_amp(self) -> bool | None:
        is_possible = self.dtype == "float32" and self.optimizer != "snes" and self.model != "nep"
        return self.use_amp if is_possible else False

    def refuse_options_without_effect(self) -> None:
        """For a new run. MatterSim's own flags only warn, so that its command lines carry over."""
        if self.population_mode == "pbt" and self.epochs and not self.has_validation:
            raise InputError(
                "pbt ranks its members on validation data. Set --valid_data_path or "
                "--valid_fraction."
            )
        steps_apart = self.sync_every > 1 or self.slow_link
        has_steps = self.scheduler in (None, "step", "plateau")
        needs = {
            "--sync_every": (steps_apart, ["outer_lr", "outer_momentum"]),
            "--replay_data_path": (self.replay_data_path, ["replay_ratio", "replay_loss_ratio"]),
            "--scheduler step or plateau": (has_steps, ["step_size"]),
            "--include_energy": (self.include_energy, ["energy_loss_growth", "offset_per_file"]),
            "--include_forces": (self.include_forces, ["force_loss_ratio"]),
            "--include_stresses": (self.include_stresses is not False, ["stress_loss_ratio"]),
            "mixed precision": (self.wants_amp is not False, ["amp_dtype"]),
            "--re_normalize": (self.re_normalize, list(RE_NORMALIZING_OPTIONS)),
            "--save_checkpoint": (self.save_checkpoint, ["ckpt_interval"]),
            "--enable_profiling": (self.enable_profiling, ["profiler_output_dir"]),
            "--wandb": (self.wandb, ["run_name", "wandb_project"]),
        }
        for needed, (is_met, names) in needs.items():
            for name in names:
                usual = (getattr(TrainConfig, name), *RECIPE_VALUES.get(name, ()))
                if is_met or getattr(self, name) in usual:
                    continue
                message = f"--{name} has no effect without {needed}. Leave it out."
                if name not in SPARED_OPTIONS:
                    raise InputError(message)
                logger.warning(message)

    def with_population(self, members_of_the_start: int = 0) -> "TrainConfig":
        size = None
        if self.optimizer == "snes" or self.population_mode:
            default = DEFAULT_MEMBERS if self.population_mode else DEFAULT_INDIVIDUALS
            size = self.population or members_of_the_start or default
        return dataclasses.replace(self, population=size)

    def for_a_new_run(self) -> "TrainConfig":
        """With the defaults of its kind of model."""
        if self.model != "nep":
            for name in fields_of(NepOptions):
                if getattr(self, name) not in (None, ()):
                    raise InputError(f"--{name} has no effect without --model nep. Leave it out.")
            return self
        usual = {"keep_isolated_atoms": True, "stress_loss_ratio": NEP_STRESS_RATIO}
        return with_fallbacks(
            self, {name: usual[name] for name in usual if not is_given(self, name)}
        )

    def with_starting_model(self) -> "TrainConfig":
        if self.from_scratch or self.load_model_path:
            return self
        if self.model == "nep":
            return with_fallbacks(self, {"from_scratch": True})
        return dataclasses.replace(self, load_model_path=DEFAULT_MODEL)


def with_default_data(config: TrainConfig) -> TrainConfig:
    """Where no data is named, the files that `nep` would read."""
    if config.train_data_path:
        return config
    require_working_directory()
    if not os.path.lexists("train.xyz"):
        raise InputError(
            f"No training data: there is no train.xyz in {Path.cwd()}. Name the data with "
            "--train_data_path, or see --help."
        )
    found = {"train_data_path": ("train.xyz",)}
    is_test_data = os.path.realpath("test.xyz") in map(os.path.realpath, config.test_data_path)
    if os.path.lexists("test.xyz") and not config.has_validation and not is_test_data:
        logger.info("test.xyz is the validation set, as in NEP: it chooses the best model")
        found["valid_data_path"] = ("test.xyz",)
    return with_fallbacks(config, found)
