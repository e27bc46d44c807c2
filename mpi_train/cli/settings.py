"""A command's settings, from its flags, its TOML file and the working directory."""

from pathlib import Path
from typing import Any

from loguru import logger

from mpi_train.config.flags import split_flags, values_from_flags
from mpi_train.config.given import ruled_out_by, with_fallbacks
from mpi_train.config.predict import PredictConfig
from mpi_train.config.toml_file import DEFAULT_FILE, values_from_toml
from mpi_train.config.train import TrainConfig
from mpi_train.errors import InputError


def read_settings(command: str, words: list[str]) -> TrainConfig | PredictConfig:
    flags = split_flags(words)
    if command == "predict":
        return PredictConfig(**values_from_flags(PredictConfig, flags))
    named_file = flags.pop("config", None)
    given = values_from_flags(TrainConfig, flags)
    values = _values_from_file(named_file)
    for name in ruled_out_by(given):
        values.pop(name, None)
    config = TrainConfig(**values | given)
    if command == "check" and not Path("train.xyz").exists():
        return config  # devices and links can be checked without data
    return with_default_data(config)


def _values_from_file(named: list[str] | None) -> dict[str, Any]:
    if named is not None and len(named) != 1:
        raise InputError("--config needs one value, a TOML file.")
    path = Path(named[0] if named else DEFAULT_FILE).expanduser()
    if not named and not path.exists():
        return {}
    values = values_from_toml(TrainConfig, path)
    logger.info(f"Settings from {path}")
    return values


def with_default_data(config: TrainConfig) -> TrainConfig:
    """The files that `nep` would read."""
    if config.train_data_path:
        return config
    if not Path("train.xyz").exists():
        raise InputError(
            f"No training data: there is no train.xyz in {Path.cwd()}. Name the data with "
            "--train_data_path, or see --help."
        )
    found = {"train_data_path": ("train.xyz",)}
    has_validation = config.valid_data_path or config.valid_fraction
    test_paths = {Path(path).resolve() for path in config.test_data_path}
    test_file = Path("test.xyz")
    if test_file.exists() and not has_validation and test_file.resolve() not in test_paths:
        logger.info("test.xyz is the validation set, as in NEP: it chooses the best model")
        found["valid_data_path"] = ("test.xyz",)
    return with_fallbacks(config, found)
