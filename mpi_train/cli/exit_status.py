"""Running a command on all ranks, so that it ends with one message and one exit status."""

import importlib
import os

from mpi_train.cli.settings import read_settings
from mpi_train.config.run import STALL_TIMEOUT
from mpi_train.console import logger, printing_the_log
from mpi_train.errors import EXIT_FAILED, EXIT_FINISHED, RunError, StoppedEarly
from mpi_train.launcher import tell_launch_script
from mpi_train.parallel.world import LaunchedApart, World, join_world
from mpi_train.session import end_the_others, open_session
from mpi_train.stop_signals import StopRequest


def run_command(name: str, words: list[str], stop: StopRequest) -> int:
    try:
        world = join_world(name)
    except LaunchedApart as error:  # each host may have a terminal of its own
        with printing_the_log():
            logger.error(str(error))
        return error.exit_status
    with printing_the_log(is_speaker=lambda: world.is_root):
        status = _status_of(world, name, words, stop)
    if world.is_root:
        tell_launch_script(status)
    if world.has_lost_ranks:
        world.wait_for_all()
        os._exit(status)  # MPI_Finalize would wait for ever for a host that has lost all its ranks
    world.free()
    return status


def _status_of(world: World, name: str, words: list[str], stop: StopRequest) -> int:
    try:
        with open_session(world, stop) as session:
            config = world.from_root(lambda: read_settings(name, words))
            # Only the command that runs is imported, since each takes a while.
            command = world.each(lambda: importlib.import_module(f"mpi_train.cli.commands.{name}"))
            session.watchdog.activity = f"the {name} command"
            with session.watchdog.watching(getattr(config, "stall_timeout", STALL_TIMEOUT)):
                command.run(session, config)
    except RunError as error:
        if world.is_root:
            (logger.info if isinstance(error, StoppedEarly) else logger.error)(str(error))
        world.wait_for_all()  # a launcher ends all ranks once one has left with an error
        return error.exit_status
    except (Exception, KeyboardInterrupt) as error:
        end_the_others(world, error)
        return EXIT_FAILED
    return EXIT_FINISHED
