"""What any work on several ranks needs: the ranks, their devices, the log and the watchdog."""

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from mpi_train.config.hardware import HardwareOptions
from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.devices.select import allowed_cores, divide_cores, open_device
from mpi_train.errors import EXIT_FAILED, RunError, StoppedEarly
from mpi_train.parallel.group import RanksLost
from mpi_train.parallel.watchdog import Watchdog, cause_in_words
from mpi_train.parallel.world import World, library_name
from mpi_train.run_folder.log import RunLog
from mpi_train.stop_signals import StopRequest
from mpi_train.tables import format_table


class Session:
    """Commands are functions on one, and may call each other any number of times."""

    def __init__(self, world: World, log: RunLog, stop: StopRequest) -> None:
        self.world, self.log, self.stop = world, log, stop
        self.watchdog = Watchdog(world)
        self.devices: dict[tuple[str, str], Device] = {}

    def device_for(self, options: HardwareOptions) -> Device:
        """This rank's device, which is opened and announced once. Collective."""
        key = options.device, options.dtype
        if key not in self.devices:
            self.devices[key] = _place_ranks(self.world, options)
        self.watchdog.has_card = self.devices[key].is_accelerator
        return self.devices[key]

    def stop_if_asked(self, *, or_late: bool = False, among: World | None = None) -> None:
        """Raises StoppedEarly on all ranks if one has had a signal. Collective, `among` those.

        With `or_late`, --max_time counts too. That is only for work whose progress is saved, since
        any other would never come to its end.
        """
        own = self.stop.reason if or_late else self.stop.signal_name
        if reason := next(filter(None, (among or self.world).all_gather(own)), None):
            raise StoppedEarly.by(reason)

    @contextlib.contextmanager
    def recording_the_end(self, write: Callable[[str, str], None]) -> Iterator[None]:
        """Has rank 0 call `write(status, message)` if the work within ends early. Collective.

        That covers an error on any rank, a stall and a signal. The status is "stopped" or "failed".
        `write` may be called from the watchdog's thread, so it must need no other rank.
        """

        def record(status: str, message: str) -> None:
            if self.world.is_root:
                self.log.append(f"{status.capitalize()}: {message}")
                with contextlib.suppress(RunError):  # the disk may be what has failed
                    write(status, message)

        try:
            with self.watchdog.reporting_to(lambda cause: record("failed", cause)):
                yield
        except RanksLost:
            record("failed", "Ranks were lost. Repeat the command.")
            raise
        except BaseException as error:
            if isinstance(error, RunError):  # so all ranks are here
                with contextlib.suppress(RanksLost):
                    self.log.relay_warnings()
            record(
                "stopped" if isinstance(error, StoppedEarly) else "failed", cause_in_words(error)
            )
            raise


def _place_ranks(world: World, options: HardwareOptions) -> Device:
    """Gives each rank its cores and its device, and tells the user who got what. Collective."""
    cores = world.host.all_gather(allowed_cores())
    divide_cores(cores)
    device = world.each(lambda: open_device(options.device, world.host.rank, options.dtype))
    description, card = world.each(lambda: (device.describe(), device.card_identity()))

    host = world.host_names[world.rank]
    rows = world.gather([world.rank, host, description, torch.__version__, library_name()])
    logger.info("Ranks:\n" + format_table(["rank", "host", "device", "torch", "MPI"], rows))
    users = Counter(filter(None, world.host.gather(card)))
    if users and max(users.values()) > 1:
        logger.warning(
            f"{max(users.values())} ranks share one card on {host}, which is slower than one "
            "rank alone. Start as many ranks on a host as it has cards."
        )
    if world.host.is_root:
        _warn_if_pinned(frozenset().union(*cores), host)
    return device


def _warn_if_pinned(used: frozenset[int], host: str) -> None:
    try:
        offered = os.sched_getaffinity(os.getppid())
    except (AttributeError, OSError):
        return
    if "OMPI_COMM_WORLD_SIZE" in os.environ and len(used) < len(offered):
        logger.warning(
            f"The launcher has pinned the ranks on {host} to {len(used)} of its {len(offered)} "
            "cores. Pass --bind-to none to mpirun, as the scripts in launch/ do."
        )


@contextlib.contextmanager
def open_session(world: World, stop: StopRequest) -> Iterator[Session]:
    """Opens one. Collective: a RunError comes on every rank, and any other perhaps on one."""
    log = RunLog(world)
    try:
        with warnings.catch_warnings(), contextlib.closing(log), logger.listening(log.note):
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
    """Logs the error and aborts the job, whose other ranks would wait for ever for this one."""
    place = f"On {world.name_of(world.rank)}: " if isinstance(error, Exception) else ""
    logger.error(place + cause_in_words(error))
    world.abort(EXIT_FAILED)
