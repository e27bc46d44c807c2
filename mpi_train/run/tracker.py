"""Weights & Biases, under MatterSim's flags and keys. Its failure never stops training."""

import contextlib
import importlib
import importlib.util
from collections.abc import Iterator
from typing import Any

from loguru import logger

from mpi_train.config.toml_file import storable_values
from mpi_train.config.train import TrainConfig
from mpi_train.errors import InputError


def require_tracker(config: TrainConfig) -> None:
    if config.wandb and importlib.util.find_spec("wandb") is None:
        raise InputError("--wandb needs the wandb package on rank 0's host: pip install wandb")


class Tracker:
    def __init__(self, config: TrainConfig, run_id: str) -> None:
        self._key = config.wandb_api_key
        self._run: Any = None
        if config.wandb:
            with self._shielded():
                wandb = importlib.import_module("wandb")
                self._run = wandb.init(
                    project=config.wandb_project,
                    name=config.run_name,
                    id=run_id,
                    resume="allow",
                    config=storable_values(config),
                    # login() would write the key to ~/.netrc, and metadata holds the command line.
                    settings=wandb.Settings(api_key=self._key, x_disable_meta=True),
                )

    def log_epoch(self, row: dict[str, Any]) -> None:
        if self._run is not None:
            named = {
                key.replace("valid_", "val/").replace("train_", "train/"): value
                for key, value in row.items()
            }
            with self._shielded():
                self._run.log(named | {"train/lr": row["lr"]}, step=row["epoch"] - 1)

    def close(self) -> None:
        if self._run is not None:
            with self._shielded():
                self._run.finish()

    @contextlib.contextmanager
    def _shielded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            reason = str(error).replace(self._key, "***") if self._key else error
            logger.warning(f"Training goes on without Weights & Biases, which failed: {reason}")
