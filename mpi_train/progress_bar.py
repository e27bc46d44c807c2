"""Progress of long work: a bar on a terminal, and an occasional line in a log."""

import os
import time
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from mpi_train.console import logger
from mpi_train.launcher import launched_as

LINE_EVERY_SECONDS = 30.0
DELAY_SECONDS = 0.5  # lets lines that are still on their way through mpirun arrive first


class ProgressBar:
    def __init__(
        self, title: str, unit: str, *, is_shown: bool, total: int | None = None, done: int = 0
    ) -> None:
        self.title, self.unit, self.total, self.done = title, unit, total, done
        self._last_line = time.monotonic()
        self._bar = None
        self._terminal = _open_terminal() if is_shown else None
        self._writes_lines = is_shown and self._terminal is None
        if self._terminal is not None:
            self._bar = tqdm(
                desc=title,
                unit=f" {unit}",
                total=total,
                initial=done,
                file=self._terminal,
                leave=False,
                ncols=80,
                delay=DELAY_SECONDS,
            )

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self._bar is not None:
            self._bar.update(count)
        if self._writes_lines and time.monotonic() - self._last_line > LINE_EVERY_SECONDS:
            self._last_line = time.monotonic()
            of_total = f" of {self.total:,}" if self.total else ""
            logger.info(f"{self.title}: {self.done:,}{of_total} {self.unit}")

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._terminal is not None:
            self._terminal.close()


def _open_terminal() -> TextIO | None:
    """mpirun holds its ranks' output back until a line ends, so a bar goes to mpirun's terminal."""
    is_launched = launched_as()[2] in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
    try:
        name = os.ttyname(2) if not is_launched else Path(f"/proc/{os.getppid()}/fd/2").readlink()
        if not str(name).startswith(("/dev/pts/", "/dev/tty")):
            return None
        return os.fdopen(os.open(name, os.O_WRONLY | os.O_NOCTTY), "w", errors="replace")
    except OSError:
        return None
