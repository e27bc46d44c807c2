"""The log. Rank 0 writes it, passes on the other ranks' warnings, and keeps all for the summary."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, get_args

from mpi_train.console import PREFIXES, Line, Scope, logger
from mpi_train.files import explaining_write_errors
from mpi_train.parallel.world import World, is_fault_tolerant


class WarningList:
    """The warnings that a summary lists, and for how long each of them stays true."""

    def __init__(self) -> None:
        self.scopes: dict[str, Scope] = {}  # by text, oldest first
        self.scope: Scope = "job"  # of those that are logged now

    @contextlib.contextmanager
    def about(self, scope: Scope) -> Iterator[None]:
        """Gives the warnings that are logged within it that scope."""
        usual, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = usual

    @contextlib.contextmanager
    def checking_the_model(self) -> Iterator[None]:
        """What is logged within replaces what earlier checks found, unless it ends early."""
        earlier = self.for_summary()
        self.forget("model")
        try:
            with self.about("model"):
                yield
        except BaseException:
            self.take_over(earlier, "model")
            raise

    def add(self, text: str, scope: Scope) -> None:
        self.scopes.setdefault(text, scope)

    def take_over(self, summary: dict[str, Any], *scopes: Scope) -> None:
        """An earlier job's warnings of those scopes."""
        pairs = zip(summary.get("warnings", ()), summary.get("warning_scopes", ()), strict=False)
        earlier = {text: own for text, own in pairs if own in scopes}
        self.scopes = earlier | self.scopes | earlier  # in their old order, with their old scope

    def forget(self, scope: Scope) -> None:
        self.scopes = {text: own for text, own in self.scopes.items() if own != scope}

    def for_summary(self, derived: Iterable[str] = ()) -> dict[str, list[str]]:
        """`derived` are further ones, which the caller works out anew for each summary."""
        scopes: dict[str, Scope] = dict.fromkeys(derived, "job")
        scopes |= self.scopes
        texts = sorted(scopes, key=lambda text: get_args(Scope).index(scopes[text]))
        return {"warnings": texts, "warning_scopes": [scopes[text] for text in texts]}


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

    def relay_warnings(self, among: World | None = None) -> None:
        """Has rank 0 log what only other ranks have warned of. Collective."""
        world = among or self.world
        own, self._unsent = self._unsent, {}
        ranks_by_warning: dict[tuple[str, Scope], list[int]] = {}
        for rank, warnings in enumerate(world.gather(own)):
            for warning in warnings.items():
                ranks_by_warning.setdefault(warning, []).append(rank)
        for (text, scope), ranks in ranks_by_warning.items():
            if not any(said.endswith(text) for said in self.warnings.scopes):
                others = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
                logger.warning(f"On {world.name_of(ranks[0])}{others}: {text}", scope)
        if is_fault_tolerant():  # where any rank may become rank 0
            self.warnings.scopes = world.broadcast(self.warnings.scopes)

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
