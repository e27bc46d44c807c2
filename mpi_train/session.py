"""What any work on several ranks needs: the ranks, their devices, the log and the watchdog."""

import contextlib
import warnings
from collections.abc import Iterator

from mpi_train.config.hardware import HardwareOptions
from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.errors import EXIT_FAILED, RunError
from mpi_train.evaluation.placement import place_ranks
from mpi_train.parallel.group import RanksLost, as_run_error
from mpi_train.parallel.watchdog import Watchdog
from mpi_train.parallel.world import World
from mpi_train.run.log import RunLog
from mpi_train.stop_signals import StopRequest


class Session:
    """Commands are functions on one, and may call each other any number of times."""

    def __init__(self, world: World, log: RunLog, stop: StopRequest) -> None:
        self.world, self.log, self.stop = world, log, stop
        self.watchdog = Watchdog(world)
        self.devices: dict[tuple[str, str], Device] = {}

    def device_for(self, options: HardwareOptions) -> Device:
        """Collective. This rank's device, which is opened and announced once."""
        key = options.device, options.dtype
        if key not in self.devices:
            self.devices[key] = place_ranks(self.world, options)
        self.watchdog.has_card = self.devices[key].is_accelerator
        return self.devices[key]


@contextlib.contextmanager
def open_session(world: World, stop: StopRequest) -> Iterator[Session]:
    """Collective. A RunError is raised on every rank, and anything else perhaps on one alone."""
    try:
        with warnings.catch_warnings(), RunLog(world).recording() as log:
            # ASE notices mpi4py even though every call of ours says parallel=False.
            warnings.filterwarnings("ignore", "MPI was initialized in ase.parallel")
            session = Session(world, log, stop)
            with world.freeing_groups(), _stopping_threads(session):
                yield session
    except RanksLost:
        world.interrupt()
        raise RunError(f"Lost {', '.join(world.regroup())}. Repeat the command.") from None


@contextlib.contextmanager
def _stopping_threads(session: Session) -> Iterator[None]:
    can_wait = True
    try:
        yield
    except BaseException as error:
        can_wait = isinstance(error, RunError)  # otherwise one may be inside MPI for good
        raise
    finally:
        for device in session.devices.values():
            device.stop_workers(can_wait)


def end_the_others(world: World, error: BaseException) -> None:
    """They would wait for ever for a rank that has failed alone."""
    if isinstance(error, Exception):
        logger.error(f"On {world.name_of(world.rank)}: {as_run_error(error)}")
    else:
        logger.error("Interrupted.")
    world.abort(EXIT_FAILED)
