"""The log. Rank 0 writes it, and passes on the other ranks' warnings, each once."""

import contextlib
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mpi_train.console import listening, logger, text_of
from mpi_train.parallel.world import World


class RunLog:
    """Lines are held back until the run folder is known to be this job's to write."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._held: list[str] = []
        self._warnings: list[str] = []
        self._already_said: set[str] = set()
        self._stream: IO[bytes] | None = None

    @contextlib.contextmanager
    def recording(self) -> Iterator["RunLog"]:
        with listening(self._note, logging.DEBUG), contextlib.closing(self):
            yield self

    def close(self) -> None:
        """Later lines are held back for the next file."""
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def open(self, path: Path) -> None:
        self._stream = path.open("ab", buffering=0)
        self._write("".join(self._held))
        self._held.clear()

    def append(self, text: str) -> None:
        """To the file alone, for what the caller is about to be told in another way."""
        self._write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def relay_warnings(self) -> None:
        """Collective."""
        own, self._warnings = self._warnings, []
        ranks_by_warning: dict[str, list[int]] = {}
        for rank, warnings in enumerate(self.world.gather(own)):
            for warning in warnings:
                ranks_by_warning.setdefault(warning, []).append(rank)
        for warning, ranks in ranks_by_warning.items():
            if warning not in self._already_said:
                self._already_said.add(warning)
                others = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
                logger.warning(f"On {self.world.name_of(ranks[0])}{others}: {warning}")

    def _note(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING and self.world.is_root:
            self._already_said.add(record.getMessage())
        elif record.levelno == logging.WARNING:
            self._warnings.append(record.getMessage())
        if self.world.is_root:
            self.append(text_of(record))

    def _write(self, text: str) -> None:
        if self._stream is None:
            return self._held.append(text)
        with contextlib.suppress(OSError):  # the next checkpoint reports a full disk
            self._stream.write(text.encode(errors="backslashreplace"))
