"""The data that a run reads when none is named."""

import os
from pathlib import Path

from mpi_train.config.given import with_fallbacks
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.paths import require_working_directory


def with_default_data(config: TrainConfig) -> TrainConfig:
    """The files that `nep` would read."""
    if config.train_data_path:
        return config
    require_working_directory()
    if not os.path.lexists("train.xyz"):
        raise InputError(
            f"No training data: there is no train.xyz in {Path.cwd()}. Name the data with "
            "--train_data_path, or see --help."
        )
    found = {"train_data_path": ("train.xyz",)}
    has_validation = config.valid_data_path or config.valid_fraction
    is_test_data = os.path.realpath("test.xyz") in map(os.path.realpath, config.test_data_path)
    if os.path.lexists("test.xyz") and not has_validation and not is_test_data:
        logger.info("test.xyz is the validation set, as in NEP: it chooses the best model")
        found["valid_data_path"] = ("test.xyz",)
    return with_fallbacks(config, found)
