"""Signals that ask a run to stop. Nothing slow is imported, so that this is in place early."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from mpi_train.errors import StoppedEarly

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
# A launcher may pass on a Ctrl-C that the terminal has delivered already.
ECHO_SECONDS = 1.0


class StopRequest:
    """Only notes a request. The ranks agree on it at their next exchange, and then save."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self.max_time: float | None = None
        self.signal_name: str | None = None
        self.relayed: Callable[[], int] = int  # the signal of a rank that does not train, or 0
        self._signalled_at = 0.0

    def listen(self) -> None:
        """For the rest of the process: a signal during its exit must not change its status."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._note)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """For a caller that owns the process, and gets its handlers back."""
        has_signals = threading.current_thread() is threading.main_thread()
        # A handler that was installed outside Python could not be put back.
        numbers = [n for n in STOP_SIGNALS if has_signals and signal.getsignal(n) is not None]
        with contextlib.ExitStack() as handlers:
            for number in numbers:
                handlers.callback(signal.signal, number, signal.signal(number, self._note))
            yield

    @property
    def reason(self) -> str | None:
        if not self.signal_name and (number := self.relayed()):
            self._note(number, None)
        is_late = self.max_time is not None and time.monotonic() - self.started >= self.max_time
        return self.signal_name or ("--max_time" if is_late else None)

    def raise_if_signalled(self) -> None:
        """For long work between steps. --max_time lets it finish, or a run might never advance."""
        if self.signal_name:
            raise StoppedEarly.by(self.signal_name)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.signal_name is None:
            self.signal_name, self._signalled_at = signal.Signals(number).name, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > ECHO_SECONDS:
            raise KeyboardInterrupt
