"""Running a command on all ranks, so that it ends with one message and one exit status."""

import contextlib
import importlib
import os
import warnings
from collections.abc import Callable

from loguru import logger

from mpi_train.cli.settings import read_settings
from mpi_train.config.run import STALL_TIMEOUT
from mpi_train.console import log_to_console
from mpi_train.errors import EXIT_FAILED, EXIT_FINISHED, RunError, StoppedEarly
from mpi_train.launcher import tell_launch_script
from mpi_train.parallel.agreement import LaunchedApart
from mpi_train.parallel.group import RanksLost, as_run_error
from mpi_train.parallel.watchdog import Watchdog
from mpi_train.parallel.world import World, join_world
from mpi_train.run.log import RunLog
from mpi_train.stop_signals import StopRequest


def run_command(name: str, words: list[str], stop: StopRequest) -> int:
    try:
        world = join_world(name)
    except LaunchedApart as error:  # each host may have a terminal of its own
        log_to_console()
        logger.error(str(error))
        return error.exit_status
    log_to_console(is_speaker=lambda: world.is_root)
    try:
        run_together(world, name, lambda: read_settings(name, words), stop)
        status = EXIT_FINISHED
    except RunError as error:
        if world.is_root:
            logger.log("INFO" if isinstance(error, StoppedEarly) else "ERROR", str(error))
        meet(world)  # a launcher ends all ranks once one has left with an error
        status = error.exit_status
    except (Exception, KeyboardInterrupt) as error:
        end_the_others(world, error)
        status = EXIT_FAILED
    if world.is_root:
        tell_launch_script(status)
    if world.has_lost_ranks:
        meet(world)
        os._exit(status)  # MPI_Finalize would wait for ever for a host that has lost all its ranks
    return status


def run_together(
    world: World, name: str, settings: Callable[[], object], stop: StopRequest
) -> None:
    """Collective. A RunError is raised on every rank, and anything else perhaps on one alone."""
    try:
        with warnings.catch_warnings(), RunLog(world).recording() as log:
            # ASE notices mpi4py even though every call of ours says parallel=False.
            warnings.filterwarnings("ignore", "MPI was initialized in ase.parallel")
            config = world.from_root(settings)
            command = world.each(lambda: importlib.import_module(f"mpi_train.commands.{name}"))
            with _watched(world, name, config):
                command.run(world, config, log, stop)
    except RanksLost:
        world.interrupt()
        raise RunError(f"Lost {', '.join(world.regroup())}. Repeat the command.") from None


def _watched(world: World, name: str, config: object) -> contextlib.AbstractContextManager[object]:
    if name == "train":  # which has its own watchdog, since it may regroup
        return contextlib.nullcontext()
    watchdog = Watchdog(world, getattr(config, "stall_timeout", STALL_TIMEOUT))
    watchdog.activity = f"the {name} command"
    return watchdog.watching()


def end_the_others(world: World, error: BaseException) -> None:
    """They would wait for ever for a rank that has failed alone."""
    if isinstance(error, Exception):
        logger.error(f"On {world.name_of(world.rank)}: {as_run_error(error)}")
    else:
        logger.error("Interrupted.")
    world.abort(EXIT_FAILED)


def meet(world: World) -> None:
    with contextlib.suppress(RanksLost):
        world.any(False)
