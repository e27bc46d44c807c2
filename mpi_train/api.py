"""Training from Python. Like the command's entry point, this imports nothing slow."""

import atexit
import contextlib
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from mpi_train.config.train import TrainConfig
from mpi_train.devices.environment import prepare_environment
from mpi_train.errors import EXIT_FAILED, EXIT_FINISHED, InputError, RunError
from mpi_train.launcher import start_mpi
from mpi_train.stop_signals import StopRequest


class TrainResult(NamedTuple):
    best_model: Path  # on rank 0's host
    summary: dict[str, Any]  # the content of summary.json


def train(config: TrainConfig) -> TrainResult:
    """Does what the `train` command does, but reads no mpi_train.toml.

    Under a launcher, every rank calls it, and rank 0's settings count. Where the command would
    exit with 2, 75 or 1, every rank raises InputError, StoppedEarly or RunError.
    """
    if not isinstance(config, TrainConfig):
        raise InputError(f"train() needs a TrainConfig, but got {type(config).__name__}.")
    stop = StopRequest()
    with stop.listening(), contextlib.ExitStack() as borrowed:
        prepare_environment()
        start_mpi()
        import torch

        from mpi_train.cli import ranks
        from mpi_train.cli.settings import with_default_data
        from mpi_train.console import borrowing_the_log
        from mpi_train.devices.accelerators import load_plugins
        from mpi_train.devices.torch_settings import standard_torch_settings
        from mpi_train.parallel.world import join_world
        from mpi_train.run.folder import BEST_MODEL, RunFolder

        def read_result() -> TrainResult:
            folder = RunFolder(Path(config.save_path).expanduser().resolve())
            return TrainResult(folder.path / BEST_MODEL, folder.read_summary())

        load_plugins()
        world = join_world()
        borrowed.callback(torch.set_num_threads, torch.get_num_threads())
        borrowed.enter_context(borrowing_the_log(is_speaker=lambda: world.is_root))
        try:
            borrowed.enter_context(standard_torch_settings())
            ranks.run_together(world, "train", lambda: with_default_data(config), stop)
            return world.from_root(read_result)
        except RunError:
            raise
        except BaseException as error:
            if world.size > 1:
                ranks.end_the_others(world, error)
            raise
        finally:
            if world.has_lost_ranks:
                ranks.meet(world)
                atexit.register(_exit_without_finalizing)


def _exit_without_finalizing() -> None:
    """MPI_Finalize would wait for ever for a host that has lost all its ranks."""
    sys.stdout.flush()
    os._exit(EXIT_FAILED if hasattr(sys, "last_value") else EXIT_FINISHED)
