"""Whether this process advances, as another of its threads can tell.

Any operation on a card may be the one that waits for ever, so none is timed on its own. A rank
stands still when its working thread stays at one place and no wait is excused.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import NamedTuple

# These wait for a compiler or a server under their own time-outs, or for the log's reader.
WAITING_PACKAGES = frozenset({"subprocess", "urllib", "http", "wandb", "loguru", "tqdm"})

_excused_waits: list[None] = []  # an entry for each that is under way, in any thread
_advances = 0


class Position(NamedTuple):
    advances: int
    stack: tuple[tuple[str, int], ...]  # module and line, innermost first

    def __str__(self) -> str:
        return "{}, line {}".format(*self.stack[0])


def note_advance() -> None:
    """For a loop that may be found at the same place each time."""
    global _advances
    _advances += 1


@contextlib.contextmanager
def excused_wait() -> Iterator[None]:
    """For a wait for other ranks, or a long task that does not use the device."""
    _excused_waits.append(None)
    try:
        yield
    finally:
        _excused_waits.pop()
        note_advance()


def position_of(thread: threading.Thread) -> Position | None:
    """None while a wait is excused."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or _excused_waits:
        return None
    stack = tuple(
        (caller.f_globals.get("__name__", ""), line) for caller, line in traceback.walk_stack(frame)
    )
    is_excused = any(module.partition(".")[0] in WAITING_PACKAGES for module, _ in stack)
    return None if is_excused else Position(_advances, stack)
