"""A command's settings, from its flags, its TOML file and the working directory."""

import os
from pathlib import Path
from typing import Any

from mpi_train.cli.borrowed_units import TrainingFile, refuse_borrowed_units
from mpi_train.config.bench import BenchConfig
from mpi_train.config.distill import DistillConfig
from mpi_train.config.flags import Flag, split_flags, values_from_flags
from mpi_train.config.given import ruled_out_by, with_fallbacks
from mpi_train.config.lammps import LammpsConfig, with_lmp_flags_joined
from mpi_train.config.learn import LearnConfig
from mpi_train.config.option import fields_of
from mpi_train.config.predict import PredictConfig
from mpi_train.config.properties import PropertiesConfig
from mpi_train.config.reading import ReadOptions
from mpi_train.config.toml_file import DEFAULT_FILE, values_by_owner, values_from_toml
from mpi_train.config.train import DEFAULT_MODEL, TrainConfig, with_default_data
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.files import BEST_MODEL, NEP_MODEL
from mpi_train.paths import readable_path, require_working_directory

NEARBY_MODELS = (BEST_MODEL, f"*/{BEST_MODEL}", f"*/*/{BEST_MODEL}", "*.pth", NEP_MODEL)


def read_settings(command: str, words: list[str]) -> Any:
    require_working_directory()
    if command == "bench":
        return BenchConfig(**values_from_flags(BenchConfig, split_flags(words)))
    if command == "lammps":
        flags = split_flags(with_lmp_flags_joined(words))
        return LammpsConfig(**values_from_flags(LammpsConfig, flags))
    file, flags = settings_file(split_flags(words))
    is_named = any(flag.name == "config" for flag in split_flags(words))
    if command == "predict":
        return _predict_settings(file, is_named, values_from_flags(PredictConfig, flags))
    if command == "distill":
        return _distill_settings(file, is_named, values_from_flags(DistillConfig, flags))
    if own := {"properties": PropertiesConfig, "learn": LearnConfig}.get(command):
        # Only a file that is named: mpi_train.toml is a training's.
        stored = values_from_toml(own, file) if file and is_named else {}
        return own(**stored | values_from_flags(own, flags))
    given = values_from_flags(TrainConfig, flags)
    values = {}
    if file:
        values = values_from_toml(TrainConfig, file)
        logger.info(f"Settings from {file}")
    for name in ruled_out_by(given):
        values.pop(name, None)
    config = TrainConfig(**values | given)
    if command == "check" and not os.path.lexists("train.xyz"):
        return config  # devices and links can be checked without data
    return with_default_data(config)


def settings_file(flags: list[Flag]) -> tuple[Path | None, list[Flag]]:
    """The TOML file, if there is one, and the flags other than --config."""
    named = [flag.words for flag in flags if flag.name == "config"]
    others = [flag for flag in flags if flag.name != "config"]
    if not named:
        return Path(DEFAULT_FILE) if os.path.lexists(DEFAULT_FILE) else None, others
    if len(named) > 1 or len(named[0]) != 1:
        raise InputError("--config needs one value, a TOML file, and may be given once.")
    return readable_path(named[0][0], "--config"), others


def _predict_settings(file: Path | None, is_named: bool, given: dict[str, Any]) -> PredictConfig:
    owner, of_training = values_by_owner(file, _owner_of) if file else (TrainConfig, {})
    if owner is PredictConfig:
        logger.info(f"Settings from {file}")
        given, of_training = of_training | given, {}
    config = PredictConfig(**given)
    if not config.load_model_path:
        _refuse_if_another_model_may_be_meant(of_training)
        config = with_fallbacks(config, {"load_model_path": (DEFAULT_MODEL,)})
    # A training's load_model_path is the model that it starts from, and not its result.
    shared = fields_of(PredictConfig).keys() - {"load_model_path", *given}
    taken = {name: value for name, value in of_training.items() if name in shared}
    if taken:
        listed = ", ".join(f"{name} = {value!r}" for name, value in taken.items())
        logger.info(f"Settings from {file}: {listed}")
    config = with_fallbacks(config, taken)
    # A file that is named, and has nothing but options of `predict`, is meant for this data.
    if file and not (is_named and of_training.keys() <= fields_of(PredictConfig).keys()):
        runs = config.load_model_path
        refuse_borrowed_units(
            config.data_path, config, taken, TrainingFile(file, of_training, runs)
        )
    return config


def _distill_settings(file: Path | None, is_named: bool, given: dict[str, Any]) -> DistillConfig:
    """mpi_train.toml is the teacher's, so it says only which data there is and how to read it."""
    values: dict[str, Any] = {}
    of_training: dict[str, Any] = {}
    if file and is_named:
        values = values_from_toml(DistillConfig, file)
    elif file:
        shared = {*fields_of(ReadOptions), "accept", "train_data_path"}
        of_training = values_from_toml(TrainConfig, file)
        values = {name: of_training[name] for name in of_training if name in shared}
    if taken := [name for name in values if name not in given]:
        logger.info(f"Settings from {file}: {', '.join(taken)}")
    config = DistillConfig(**values | given)
    if not config.train_data_path:
        if not os.path.lexists("train.xyz"):
            raise InputError("distill needs --train_data_path, a few structures of your material.")
        config = with_fallbacks(config, {"train_data_path": ("train.xyz",)})
    if file and of_training:
        data = (*config.train_data_path, *config.valid_data_path, *config.test_data_path)
        refuse_borrowed_units(data, config, taken, TrainingFile(file, of_training, ()))
    return config


def _owner_of(keys: set[str]) -> type:
    return PredictConfig if "data_path" in keys else TrainConfig


def _refuse_if_another_model_may_be_meant(of_training: dict[str, Any]) -> None:
    nearby = (path for pattern in NEARBY_MODELS for path in Path().glob(pattern))
    start = of_training.get("load_model_path", DEFAULT_MODEL)
    other = of_training.get("save_path") or next(nearby, start)
    if other != DEFAULT_MODEL:
        raise InputError(
            f"predict needs to know which model to use. Give --load_model_path {other} for that "
            f"one, or --load_model_path {DEFAULT_MODEL} for MatterSim's release."
        )
