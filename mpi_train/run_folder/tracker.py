"""Weights & Biases and TensorBoard, under MatterSim's keys. Their failure never stops training."""

import contextlib
import importlib
import importlib.util
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mpi_train.config.toml_file import storable_values
from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.liveness import excused_wait
from mpi_train.records import LETTERS
from mpi_train.run_folder.folder import TENSORBOARD

LONGEST_CLOSING_SECONDS = 60.0


class WeightsAndBiases:
    def __init__(self, config: TrainConfig, run_id: str, first_step: int) -> None:
        wandb = importlib.import_module("wandb")
        self._run = wandb.init(
            project=config.wandb_project,
            name=config.run_name,
            id=run_id,
            resume="allow",
            reinit="create_new",  # a caller's own run is left alone
            config=storable_values(config),
            # login() would write the key to ~/.netrc, and metadata holds the command line.
            settings=wandb.Settings(api_key=config.wandb_api_key, x_disable_meta=True),
        )

    def log(self, values: dict[str, float], step: int) -> None:
        self._run.log(values, step=step)

    def close(self) -> None:
        self._run.finish()


class TensorBoard:
    def __init__(self, config: TrainConfig, run_id: str, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = Path(config.save_path).expanduser() / TENSORBOARD
        # The purge hides the epochs that a killed job logged after its last checkpoint.
        self._writer = SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def log(self, values: dict[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


Service = WeightsAndBiases | TensorBoard
# By the name of the flag, which is also that of the package and of our extra.
SERVICES: dict[str, type[Service]] = {"wandb": WeightsAndBiases, "tensorboard": TensorBoard}


def require_tracker(config: TrainConfig) -> None:
    for name in SERVICES:
        if getattr(config, name) and importlib.util.find_spec(name) is None:
            raise InputError(f"--{name} needs its package on rank 0's host: pip install {name}")


class Tracker:
    """Steps are epochs counted from 0, as in MatterSim."""

    def __init__(self, config: TrainConfig, run_id: str, finished_epochs: int) -> None:
        self._keys = [config.wandb_api_key, os.environ.get("WANDB_API_KEY")]
        self._services: dict[str, Service] = {}
        self._failed: set[str] = set()
        for name, service in SERVICES.items():
            if getattr(config, name):
                with self._shielded(name):
                    self._services[name] = service(config, run_id, finished_epochs)

    def log_epoch(self, row: dict[str, Any]) -> None:
        values = {
            key.replace("valid_", "val/")
            .replace("train_", "train/")
            .replace("replay_", "replay/"): value
            for key, value in row.items()
        }
        rate = values.pop("lr")
        for mode in ("train", "val"):
            if f"{mode}/loss" in values:
                total = sum(values.get(f"{mode}/mae_{letter}", 0) for letter in LETTERS)
                values |= {f"{mode}/lr": rate, f"{mode}/mae_tot": total}
        for name, service in self._services.items():
            if name not in self._failed:
                with self._shielded(name):
                    service.log(values, step=row["epoch"] - 1)

    def close(self) -> None:
        for name in self._services:
            # An upload over a dead link would keep the job, and its nodes, for ever.
            closing = threading.Thread(target=self._close, args=(name,), daemon=True)
            closing.start()
            with excused_wait():
                closing.join(LONGEST_CLOSING_SECONDS)
            if closing.is_alive():
                logger.warning(f"--{name} does not answer, and may lack the last epochs.")

    def _close(self, name: str) -> None:
        with self._shielded(name):
            self._services[name].close()

    @contextlib.contextmanager
    def _shielded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error)
            for key in filter(None, self._keys):
                reason = reason.replace(key, "***")
            if name not in self._failed:
                logger.warning(f"Training goes on without --{name}, which failed: {reason}")
            self._failed.add(name)
