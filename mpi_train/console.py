"""The package's logger, which prints through loguru, and the sink that a command gives loguru."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    import loguru

Level = Literal["TRACE", "INFO", "WARNING", "ERROR"]
# What a warning is about, in the order in which a summary lists them:
#   "model": the saved model, until it is checked again or another takes its place;
#   "job": this job. A later one says it again if it is still true;
#   "run": something that happened to the run, and so stays true.
Scope = Literal["model", "job", "run"]
PREFIXES = {"WARNING": "Warning: ", "ERROR": "Error: "}


class Line(NamedTuple):
    level: Level
    text: str
    scope: Scope | None = None  # of a warning. Otherwise the work at hand decides


Listener = Callable[[Line], None]


class Logger:
    """Hands each line to its listeners: loguru, and a run's log with its list of warnings.

    The run's log cannot be a sink. A process has one loguru, whose sinks any code may remove and
    whose records any code may disable, and which would show a caller each line from every rank.
    """

    def __init__(self) -> None:
        self._listeners: list[Listener] = []
        self._is_quiet = False

    def debug(self, text: str) -> None:
        """A detail for train.log. loguru gets it as TRACE, since its default sink prints DEBUG."""
        self._tell(Line("TRACE", text))

    def info(self, text: str) -> None:
        self._tell(Line("INFO", text))

    def warning(self, text: str, scope: Scope | None = None) -> None:
        self._tell(Line("WARNING", text, scope))

    def error(self, text: str) -> None:
        self._tell(Line("ERROR", text))

    @contextlib.contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Listeners are called in the order in which they began, from any thread."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    @contextlib.contextmanager
    def quietly(self) -> Iterator[None]:
        """For work that is thrown away. Its lines are only details for train.log."""
        was_quiet, self._is_quiet = self._is_quiet, True
        try:
            yield
        finally:
            self._is_quiet = was_quiet

    def _tell(self, line: Line) -> None:
        if self._is_quiet and line.level != "ERROR":
            line = Line("TRACE", line.text)
        # Outside any job, as in a calculator, only warnings and errors are shown.
        for listener in [*self._listeners] or [_to_loguru(lambda line: line.level in PREFIXES)]:
            listener(line)


logger = Logger()


def _loguru() -> "loguru.Logger":
    """Imported late, since it loads OpenSSL, of which LAMMPS may need its own newer release."""
    import loguru

    return loguru.logger


def _to_loguru(is_shown: Callable[[Line], bool]) -> Listener:
    shared = _loguru()

    def pass_on(line: Line) -> None:
        if is_shown(line):
            # A caller's sink or patcher that raises must not take one rank out of step.
            with contextlib.suppress(Exception):
                # Three frames up is the code that logs. Without arguments, braces stay text.
                shared.opt(depth=3).log(line.level, line.text)
                if line.level == "ERROR":  # MPI_Abort may follow, and MatterSim's sink has a queue
                    shared.complete()

    return pass_on


@contextlib.contextmanager
def sharing_the_log(is_speaker: Callable[[], bool]) -> Iterator[None]:
    """Sends one rank's lines to whichever sinks loguru has, and changes none of them."""
    # An error that another rank logs is one that it could not tell the others.
    try:
        with logger.listening(_to_loguru(lambda line: is_speaker() or line.level == "ERROR")):
            yield
    finally:
        _loguru().complete()  # so that no queued line follows the caller's next output


@contextlib.contextmanager
def printing_the_log(is_speaker: Callable[[], bool] = lambda: True) -> Iterator[None]:
    """Like `sharing_the_log`, for a command, whose console replaces all of loguru's sinks."""
    console = Console()
    console.install()
    try:
        with logger.listening(lambda _: console.install()), sharing_the_log(is_speaker):
            yield
    finally:
        _loguru().remove()


class Console:
    """A sink that prints warnings and errors to stderr, and the rest to stdout."""

    def __init__(self) -> None:
        self._is_installed = False

    def install(self) -> None:
        """Makes this the only sink, unless it is in place."""
        if not self._is_installed:
            self._is_installed = True
            _loguru().remove()
            _loguru().add(
                self,
                level="INFO",
                format=_format_of,
                colorize=sys.stdout.isatty() and sys.stderr.isatty(),
                filter=None,  # these three would follow the user's LOGURU_ variables
                serialize=False,
                enqueue=False,
            )

    def stop(self) -> None:
        """loguru calls this as it removes the sink, which importing MatterSim makes it do."""
        self._is_installed = False

    def write(self, message: "loguru.Message") -> None:
        stream = sys.stderr if message.record["level"].name in PREFIXES else sys.stdout
        encoding = stream.encoding or "ascii"  # a batch job's locale may have no Å
        with contextlib.suppress(OSError):  # a closed pipe or a full disk must not end the run here
            stream.write(message.encode(encoding, "replace").decode(encoding))
            stream.flush()


def _format_of(record: "loguru.Record") -> str:
    prefix = PREFIXES.get(record["level"].name, "")
    return "<green>{time:HH:mm:ss}</green> <level>" + prefix + "{message}</level>\n"
