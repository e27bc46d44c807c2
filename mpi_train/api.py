"""Training from Python. Like the command's entry point, this imports nothing slow."""

import atexit
import contextlib
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

from mpi_train.config.train import TrainConfig, with_default_data
from mpi_train.console import sharing_the_log
from mpi_train.devices.environment import import_torch_for_a_caller, keeping_freed_memory
from mpi_train.errors import EXIT_FAILED, EXIT_FINISHED, InputError, RunError
from mpi_train.launcher import start_mpi
from mpi_train.stop_signals import StopRequest


class TrainResult(NamedTuple):
    best_model: Path  # on rank 0's host
    summary: dict[str, Any]  # the content of summary.json


def train(config: TrainConfig) -> TrainResult:
    """Does what the `train` command does, but reads no mpi_train.toml.

    Under a launcher, every rank calls it, and rank 0's settings count. Where the command would
    exit with 2, 75 or 1, every rank raises InputError, StoppedEarly or RunError. Rank 0's
    messages go to the caller's loguru sinks, and to train.log whatever those are.
    """
    if not isinstance(config, TrainConfig):
        raise InputError(f"train() needs a TrainConfig, but got {type(config).__name__}.")
    stop = StopRequest()
    with stop.listening(), contextlib.ExitStack() as borrowed:
        start_mpi()
        import_torch_for_a_caller()
        import torch

        from mpi_train.cli.commands.train import run
        from mpi_train.devices.torch_settings import standard_torch_settings
        from mpi_train.parallel.world import join_world
        from mpi_train.run_folder.folder import BEST_MODEL, RunFolder
        from mpi_train.session import end_the_others, open_session

        def read_result() -> TrainResult:
            folder = RunFolder(Path(config.save_path).expanduser().resolve())
            return TrainResult(folder.path / BEST_MODEL, folder.read_summary())

        world = join_world()
        borrowed.callback(world.free)
        borrowed.callback(torch.set_num_threads, torch.get_num_threads())
        borrowed.enter_context(keeping_freed_memory())
        borrowed.enter_context(sharing_the_log(is_speaker=lambda: world.is_root))
        try:
            with standard_torch_settings(), open_session(world, stop) as session:
                agreed = world.from_root(lambda: with_default_data(config))
                with session.watchdog.watching(agreed.stall_timeout):
                    run(session, agreed)
            return world.from_root(read_result)
        except RunError:
            raise
        except BaseException as error:
            if world.size > 1:
                end_the_others(world, error)
            raise
        finally:
            if world.has_lost_ranks:
                world.wait_for_all()
                atexit.register(_exit_without_finalizing)


def _exit_without_finalizing() -> None:
    """MPI_Finalize would wait for ever for a host that has lost all its ranks."""
    sys.stdout.flush()
    os._exit(EXIT_FAILED if hasattr(sys, "last_value") else EXIT_FINISHED)
