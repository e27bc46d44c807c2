"""Ending a job whose ranks wait for one that will never answer.

A thread on each rank exchanges heartbeats with rank 0's, whatever the rank is doing, so slow work
is never mistaken for silence. A rank whose device hangs still has a heartbeat; it is noticed by its
own thread instead, which times each pass on the device.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from loguru import logger
from mpi4py import MPI

from mpi_train.errors import EXIT_FAILED, RunError
from mpi_train.parallel.world import World

ALIVE, LEAVING = 1, 2  # tags of empty messages
BEATS_PER_TIMEOUT = 10
LONGEST_BEAT_SECONDS = 5.0
LAST_WORDS_SECONDS = 5.0
NOTHING = [None, 0, MPI.BYTE]


@dataclass
class _Pass:
    runs_on_host: bool  # then a busy process shows that it advances; a driver may spin while stuck
    cpu_seconds: float
    stuck_seconds: float = 0.0


class Watchdog:
    def __init__(self, world: World, timeout: float) -> None:
        self.world = world
        self.timeout = timeout  # seconds
        self.activity = "the start of the job"
        self.report: Callable[[str], None] = logger.error
        self._interval = min(timeout / BEATS_PER_TIMEOUT, LONGEST_BEAT_SECONDS)
        self._current_pass: _Pass | None = None
        self._silence: dict[int, float] = {}  # seconds, by rank
        self._sends: list[MPI.Request] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator["Watchdog"]:
        """Collective."""
        self.start()
        try:
            yield self
        except BaseException as error:
            self.stop(with_farewell=isinstance(error, RunError))  # which all ranks raise together
            raise
        self.stop(with_farewell=True)

    def start(self) -> None:
        """Collective."""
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

    def begin_pass(self, runs_on_host: bool) -> None:
        self._current_pass = _Pass(runs_on_host, time.process_time())

    def end_pass(self) -> None:
        self._current_pass = None

    def _watch(self) -> None:
        # Time is counted in beats, so a job that is suspended and woken as a whole sees no silence.
        while not self._stopping.wait(self._interval):
            self._silence = {rank: gap + self._interval for rank, gap in self._silence.items()}
            with contextlib.suppress(MPI.Exception):  # a dead rank is the main thread's business
                self._send(ALIVE)
            with contextlib.suppress(MPI.Exception):
                self._listen()
            self._check_own_pass()
            # If rank 0 is the silent one, the others speak up one after another.
            patience = self.timeout + min(self.world.rank, 2) * 2 * self._interval
            silent = [rank for rank, gap in self._silence.items() if gap > patience]
            if silent:
                names = ", ".join(map(self.world.name_of, silent))
                self._give_up(f"No word from {names}", "Check that host and the link to it")

    def _check_own_pass(self) -> None:
        current = self._current_pass
        if current is None:
            return
        before, current.cpu_seconds = current.cpu_seconds, time.process_time()
        is_busy = current.runs_on_host and current.cpu_seconds - before > 0.05 * self._interval
        current.stuck_seconds = 0.0 if is_busy else current.stuck_seconds + self._interval
        if current.stuck_seconds > self.timeout:
            name = self.world.name_of(self.world.rank)
            self._give_up(f"No answer from the device of {name}", "Check the device")

    def _send(self, tag: int) -> None:
        self._sends += [self._comm.Isend(NOTHING, rank, tag) for rank in self._peers]

    def _listen(self) -> None:
        self._sends = [request for request in self._sends if not request.Test()]
        status = MPI.Status()
        # A probe that finds nothing may be the one that moves a message in from the network.
        for _ in range(20):
            while self._comm.Iprobe(status=status):
                self._comm.Recv(NOTHING, status.source, status.tag)
                self._silence[status.source] = 0.0
                if status.tag == LEAVING:
                    del self._silence[status.source]

    def _give_up(self, finding: str, advice: str) -> None:
        message = (
            f"{finding} for {self.timeout:g} s (--stall_timeout), while waiting in "
            f"{self.activity}. {advice}. The same command continues from the last checkpoint."
        )
        # The report writes to a disk that may be behind the same dead link.
        last_words = threading.Thread(target=self.report, args=(message,), daemon=True)
        last_words.start()
        last_words.join(LAST_WORDS_SECONDS)
        os._exit(EXIT_FAILED)  # the main thread is inside MPI or a driver, where nothing reaches it
