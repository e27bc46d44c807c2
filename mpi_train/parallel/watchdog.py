"""Ending a job whose ranks wait for one that will never answer.

A thread on each rank exchanges heartbeats with rank 0's, whatever the rank is doing, so slow work
is never mistaken for silence. A rank whose device hangs still has a heartbeat; it is noticed by its
own thread instead, which sees that the rank stands still. A rank that must end the job alone tells
rank 0's thread why, so that the run's status says so.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from mpi4py import MPI

from mpi_train.console import logger
from mpi_train.errors import EXIT_FAILED, RunError
from mpi_train.launcher import tell_launch_script
from mpi_train.liveness import Position, position_of
from mpi_train.parallel.group import RanksLost, as_run_error
from mpi_train.parallel.world import World, is_fault_tolerant

ALIVE, LEAVING, FAILING = 1, 2, 3  # tags of messages; the last has a text
BEATS_PER_TIMEOUT = 10
LONGEST_BEAT_SECONDS = 5.0
LAST_WORDS_SECONDS = 5.0


def cause_in_words(error: BaseException) -> str:
    return str(as_run_error(error)) if isinstance(error, Exception) else "Interrupted."


class Watchdog:
    def __init__(self, world: World) -> None:
        self.world = world
        self.activity = "the start of the job"
        self._reports: list[Callable[[str], None]] = []
        # Without a card, a busy process shows that it advances. A driver may spin while stuck.
        self.has_card = True
        self._worker = threading.current_thread()
        self._position: Position | None = None
        self._cpu_seconds = self._stuck_seconds = 0.0
        self._silence: dict[int, float] = {}  # seconds, by rank
        self._sends: list[MPI.Request] = []

    @contextlib.contextmanager
    def watching(self, timeout: float) -> Iterator[None]:
        """Ends the job if a rank is silent or stuck for `timeout` seconds within it. Collective."""
        self.timeout = timeout
        self._interval = min(timeout / BEATS_PER_TIMEOUT, LONGEST_BEAT_SECONDS)
        self.start()
        try:
            yield
        except BaseException as error:
            self.stop(with_farewell=isinstance(error, RunError))  # which all ranks raise together
            if not isinstance(error, RunError | RanksLost):
                self._tell_root(
                    f"On {self.world.name_of(self.world.rank)}: {cause_in_words(error)}"
                )
            raise
        self.stop(with_farewell=True)

    def start(self) -> None:
        """Starts this rank's thread, on a communicator of its own. Collective."""
        self._comm = self.world.split().comm
        peers = range(1, self.world.size) if self.world.is_root else [0]
        has_threads = MPI.Query_thread() == MPI.THREAD_MULTIPLE
        self._peers = [] if self.world.any(not has_threads) else list(peers)
        if self.world.size > 1 and not self._peers:
            logger.warning("This MPI is not thread-safe, so a silent rank will not be noticed.")
        self._silence = dict.fromkeys(self._peers, 0.0)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def stop(self, *, with_farewell: bool) -> None:
        """`with_farewell` where all ranks stop: MPI may complain of heartbeats left unread."""
        self._stopping.set()
        self._thread.join()
        if with_farewell:
            deadline = time.monotonic() + LAST_WORDS_SECONDS
            with contextlib.suppress(MPI.Exception):
                self._send(LEAVING)
                while (self._silence or self._sends) and time.monotonic() < deadline:
                    self._listen()
                    time.sleep(0.001)

    @contextlib.contextmanager
    def reporting_to(self, report: Callable[[str], None]) -> Iterator[None]:
        """On rank 0, `report` gets the cause if the job ends without a turn of the main thread."""
        self._reports.append(report)
        try:
            yield
        finally:
            self._reports.pop()

    def _watch(self) -> None:
        # Time is counted in beats, so a job that is suspended and woken as a whole sees no silence.
        while not self._stopping.wait(self._interval):
            self._silence = {rank: gap + self._interval for rank, gap in self._silence.items()}
            with contextlib.suppress(MPI.Exception):  # a dead rank is the main thread's business
                self._send(ALIVE)
            with contextlib.suppress(MPI.Exception):
                self._listen()
            self._check_own_rank()
            # If rank 0 is the silent one, the others speak up one after another.
            patience = self.timeout + min(self.world.rank, 2) * 2 * self._interval
            silent = [rank for rank, gap in self._silence.items() if gap > patience]
            if silent:
                names = ", ".join(map(self.world.name_of, silent))
                self._give_up(f"No word from {names}", "Check that host and the link to it")

    def _check_own_rank(self) -> None:
        position, cpu_seconds = position_of(self._worker), time.process_time()
        is_busy = not self.has_card and cpu_seconds - self._cpu_seconds > 0.05 * self._interval
        is_stuck = position is not None and position == self._position and not is_busy
        self._position, self._cpu_seconds = position, cpu_seconds
        self._stuck_seconds = self._stuck_seconds + self._interval if is_stuck else 0.0
        if self._stuck_seconds > self.timeout:
            name = self.world.name_of(self.world.rank)
            self._give_up(
                f"No answer from the disk or the device of {name}",
                f"The rank stands still at {position}. Check its device and its disks",
                is_own_fault=True,
            )

    def _send(self, tag: int, text: str = "") -> None:
        content = text.encode(errors="backslashreplace")
        self._sends += [self._comm.Isend(content, rank, tag) for rank in self._peers]

    def _listen(self) -> None:
        if not self._peers:  # then this thread may not be allowed to call MPI
            return
        self._sends = [request for request in self._sends if not request.Test()]
        status = MPI.Status()
        # A probe that finds nothing may be the one that moves a message in from the network.
        for _ in range(20):
            while self._comm.Iprobe(status=status):
                content = bytearray(status.Get_count())
                self._comm.Recv(content, status.source, status.tag)
                self._silence[status.source] = 0.0
                if status.tag == LEAVING:
                    del self._silence[status.source]
                elif status.tag == FAILING:
                    self._report(content.decode())
                    self._sends.append(self._comm.Isend(b"", status.source, LEAVING))

    def _tell_root(self, cause: str) -> None:
        """Waits until rank 0 has recorded it, since the launcher is about to kill that rank."""
        if self.world.is_root:
            return
        deadline = time.monotonic() + self._interval + LAST_WORDS_SECONDS
        with contextlib.suppress(MPI.Exception):
            self._send(FAILING, cause)
            while self._silence and time.monotonic() < deadline:
                self._listen()
                time.sleep(0.01)

    def _report(self, cause: str) -> None:
        for report in self._reports[::-1]:
            report(cause)

    def _give_up(self, finding: str, advice: str, is_own_fault: bool = False) -> None:
        message = (
            f"{finding} for {self.timeout:g} s (--stall_timeout), while waiting in "
            f"{self.activity}. {advice}. Then repeat the command: a run continues from its last "
            "checkpoint."
        )

        def say() -> None:
            logger.error(message)
            self._report(message)

        # The log and the report go to a disk that may be behind the same dead link.
        last_words = threading.Thread(target=say, daemon=True)
        last_words.start()
        last_words.join(LAST_WORDS_SECONDS)
        if not is_fault_tolerant():  # where the others may go on
            if is_own_fault:
                self._tell_root(message)
            tell_launch_script(EXIT_FAILED)
        os._exit(EXIT_FAILED)  # the main thread is inside MPI or a driver, where nothing reaches it
