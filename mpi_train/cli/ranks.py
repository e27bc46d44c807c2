"""Running a command on all ranks, so that it ends with one message and one exit status."""

import contextlib
import importlib
import os
import warnings

from loguru import logger

from mpi_train.cli.settings import read_settings
from mpi_train.console import log_to_console
from mpi_train.errors import EXIT_FAILED, EXIT_FINISHED, RunError, StoppedEarly
from mpi_train.parallel.group import RanksLost, as_run_error
from mpi_train.parallel.world import World, join_world
from mpi_train.run.log import RunLog
from mpi_train.stop_signals import StopRequest


def run_command(name: str, words: list[str], stop: StopRequest) -> int:
    world = join_world()
    # ASE notices mpi4py even though every call of ours says parallel=False.
    warnings.filterwarnings("ignore", "MPI was initialized in ase.parallel")
    log_to_console(is_speaker=lambda: world.is_root)
    status = _run(world, name, words, stop)
    if world.has_lost_ranks:
        # MPI_Finalize would wait for ever for a host that has lost all its ranks.
        with contextlib.suppress(RanksLost):
            world.any(False)
        os._exit(status)
    return status


def _run(world: World, name: str, words: list[str], stop: StopRequest) -> int:
    try:
        try:
            with RunLog(world).recording() as log:
                config = world.from_root(lambda: read_settings(name, words))
                command = world.each(lambda: importlib.import_module(f"mpi_train.cli.{name}"))
                command.run(world, config, log, stop)
            return EXIT_FINISHED
        except RanksLost:
            world.interrupt()
            raise RunError(f"Lost {', '.join(world.regroup())}. Repeat the command.") from None
    except RunError as error:  # raised on every rank
        if world.is_root:
            logger.log("INFO" if isinstance(error, StoppedEarly) else "ERROR", str(error))
        with contextlib.suppress(RanksLost):
            world.any(False)  # a launcher ends all ranks once one has left with an error
        return error.exit_status
    except KeyboardInterrupt:
        logger.error("Interrupted.")
    except Exception as error:  # raised on this rank alone, as far as it knows
        logger.error(f"On {world.name_of(world.rank)}: {as_run_error(error)}")
    world.abort(EXIT_FAILED)
    return EXIT_FAILED
