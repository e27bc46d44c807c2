"""The package's logger, how its messages look, and where they are printed."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

from tqdm import tqdm

PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
COLOURS = {logging.WARNING: "33;1", logging.ERROR: "31;1"}  # ANSI; other lines are bold


class OwnLogger(logging.Logger):
    """Outside logging's tree, so that a caller's handlers do not repeat each line for every rank.

    While it has no handler, Python prints its warnings to stderr.
    """

    def isEnabledFor(self, level: int) -> bool:
        return True  # a caller's logging.disable() must not empty train.log


logger = OwnLogger("mpi_train")


class Listener(logging.Handler):
    def __init__(self, on_record: Callable[[logging.LogRecord], None], level: int) -> None:
        super().__init__(level)
        self._on_record = on_record

    def emit(self, record: logging.LogRecord) -> None:
        self._on_record(record)


@contextlib.contextmanager
def listening(on_record: Callable[[logging.LogRecord], None], level: int) -> Iterator[None]:
    logger.addHandler(handler := Listener(on_record, level))
    try:
        yield
    finally:
        logger.removeHandler(handler)


def text_of(record: logging.LogRecord) -> str:
    return PREFIXES.get(record.levelno, "") + record.getMessage()


def printing_the_log(
    is_speaker: Callable[[], bool] = lambda: True,
) -> contextlib.AbstractContextManager[None]:
    def show(record: logging.LogRecord) -> None:
        # An error that another rank logs is one that it could not tell the others.
        if is_speaker() or record.levelno == logging.ERROR:
            _print(record)

    return listening(show, logging.INFO)


def _print(record: logging.LogRecord) -> None:
    stream = sys.stderr if record.levelno in PREFIXES else sys.stdout
    if stream is None:  # the process was started with it closed
        return
    clock, text = time.strftime("%H:%M:%S"), text_of(record)
    if all(own and own.isatty() for own in (sys.stdout, sys.stderr)):
        clock, text = (
            f"\x1b[32m{clock}\x1b[0m",
            f"\x1b[{COLOURS.get(record.levelno, 1)}m{text}\x1b[0m",
        )
    encoding = stream.encoding or "ascii"  # a batch job's locale may have no Å
    with contextlib.suppress(OSError):  # a closed pipe or a full disk must not end the run here
        line = f"{clock} {text}\n".encode(encoding, "replace").decode(encoding)
        tqdm.write(line, file=stream, end="", nolock=True)
        stream.flush()
