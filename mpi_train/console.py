"""How log messages look, and where they are printed."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from loguru import logger
from tqdm import tqdm

PREFIXES = {"WARNING": "Warning: ", "ERROR": "Error: "}


def line_format(time_format: str) -> Callable[[Any], str]:
    def for_record(record: Any) -> str:
        prefix = PREFIXES.get(record["level"].name, "")
        return f"<green>{{time:{time_format}}}</green> <level>{prefix}{{message}}</level>\n"

    return for_record


def log_to_console(is_speaker: Callable[[], bool] = lambda: True) -> None:
    """For the command line, which owns the process and so loguru's default sink."""
    logger.remove()
    logger.add(
        _print,
        level="INFO",
        format=line_format("HH:mm:ss"),
        colorize=all(stream and stream.isatty() for stream in (sys.stdout, sys.stderr)),
        # An error that another rank logs is one that it could not tell the others.
        filter=lambda record: is_speaker() or record["level"].name == "ERROR",
    )


@contextlib.contextmanager
def borrowing_the_log(is_speaker: Callable[[], bool]) -> Iterator[None]:
    """Sets the caller's sinks aside, since they would repeat each line for every rank."""
    # Loguru has no public way to put a removed sink back.
    private: Any = logger
    callers = private._core
    private._core = type(callers)()
    try:
        log_to_console(is_speaker)
        yield
    finally:
        private._core = callers


def _print(message: Any) -> None:
    stream = sys.stderr if message.record["level"].name in PREFIXES else sys.stdout
    if stream is None:  # the process was started with it closed
        return
    encoding = stream.encoding or "ascii"  # a batch job's locale may have no Å
    with contextlib.suppress(OSError):  # a closed pipe or a full disk must not end the run here
        text = message.encode(encoding, "replace").decode(encoding)
        tqdm.write(text, file=stream, end="", nolock=True)
        stream.flush()
