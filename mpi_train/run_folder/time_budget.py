"""Keeping a recurring chore to a small part of a run's time."""

import contextlib
import time
from collections.abc import Iterator


class TimeBudget:
    def __init__(self, largest_part: float) -> None:
        self._largest_part = largest_part
        self.seconds = 0.0  # that the chore is expected to take
        self._done_at = time.monotonic()

    @property
    def waited(self) -> float:
        """Seconds since the chore was last done."""
        return time.monotonic() - self._done_at

    @property
    def is_affordable(self) -> bool:
        return self.seconds <= self._largest_part * self.waited

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._done_at = time.monotonic()
            self.seconds = self._done_at - start
