"""The log. Rank 0 writes it, passes on the other ranks' warnings, and keeps all for the summary."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from mpi_train.console import PREFIXES, Line, Scope, logger
from mpi_train.files import explaining_write_errors
from mpi_train.parallel.world import World, is_fault_tolerant
from mpi_train.run_folder.warning_list import WarningList


class RunLog:
    """Lines are held back until the run folder is known to be this job's to write."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._held: list[str] = []
        self.warnings = WarningList()  # whole on rank 0
        self._unsent: dict[str, Scope] = {}  # another rank's warnings
        self._stream: IO[bytes] | None = None

    @contextlib.contextmanager
    def inner_job(self) -> Iterator[None]:
        """Gives a job within it a log file and a list of warnings of its own. Collective."""
        self.relay_warnings()
        outer = self.warnings, self._stream
        self.warnings, self._stream = WarningList(), None
        try:
            yield
        finally:
            self.close()
            self.warnings, self._stream = outer
            self._write_held()

    def close(self) -> None:
        """Later lines are held back for the next file."""
        if self._stream is not None:
            self._stream.close()
            self._stream = None

    def open(self, path: Path) -> None:
        self.close()
        with explaining_write_errors(path):
            self._stream = path.open("ab", buffering=0)
        self._write_held()

    def append(self, text: str) -> None:
        """To the file alone, for what the caller is about to be told in another way."""
        self._write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")

    def relay_warnings(self) -> None:
        """Has rank 0 log what only other ranks have warned of. Collective."""
        own, self._unsent = self._unsent, {}
        ranks_by_warning: dict[tuple[str, Scope], list[int]] = {}
        for rank, warnings in enumerate(self.world.gather(own)):
            for warning in warnings.items():
                ranks_by_warning.setdefault(warning, []).append(rank)
        for (text, scope), ranks in ranks_by_warning.items():
            if not any(said.endswith(text) for said in self.warnings.scopes):
                others = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
                logger.warning(f"On {self.world.name_of(ranks[0])}{others}: {text}", scope)
        if is_fault_tolerant():  # where any rank may become rank 0
            self.warnings.scopes = self.world.broadcast(self.warnings.scopes)

    def note(self, line: Line) -> None:
        if line.level == "WARNING":
            keep = self.warnings.add if self.world.is_root else self._unsent.setdefault
            keep(line.text, line.scope or self.warnings.scope)
        if self.world.is_root:
            self.append(PREFIXES.get(line.level, "") + line.text)

    def _write_held(self) -> None:
        text, self._held = "".join(self._held), []
        self._write(text)

    def _write(self, text: str) -> None:
        if self._stream is None:
            return self._held.append(text)
        with contextlib.suppress(OSError):  # the next checkpoint reports a full disk
            self._stream.write(text.encode(errors="backslashreplace"))
