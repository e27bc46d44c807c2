"""The summary and the log of the work before and after the student's training."""

import contextlib
from collections.abc import Iterator

from mpi_train import __version__
from mpi_train.console import logger
from mpi_train.errors import RunError, StoppedEarly
from mpi_train.files import SUMMARY, explaining_write_errors
from mpi_train.report.page import write_report
from mpi_train.run.folder import FINDINGS, LOG, OVERWRITE_PENDING, RunFolder
from mpi_train.session import Session
from mpi_train.tables import Row


@contextlib.contextmanager
def recording_status(session: Session, folder: RunFolder, phase: str) -> Iterator[None]:
    """Collective. The summary says "running" during `phase`, or else why that has ended."""
    world, log = session.world, session.log

    def write(status: str, **details: str) -> None:
        summary = {"versions": {"mpi_train": __version__}} | folder.read_summary()
        summary.pop("message", None)
        now = {"status": status, "phase": phase, "ranks": world.size}
        folder.write_summary(summary | now | details)

    def begin() -> None:
        with explaining_write_errors(folder.path / LOG):
            log.open(folder.path / LOG)
        write("running")

    def report_stall(message: str) -> None:
        logger.error(message)
        if world.is_root:
            write("failed", message=message)

    session.watchdog.activity = f"the {phase}"
    world.on_root(begin)
    try:
        with session.watchdog.reporting_to(report_stall):
            log.relay_warnings()
            yield
    except BaseException as error:
        if world.is_root:
            status = "stopped" if isinstance(error, StoppedEarly) else "failed"
            message = str(error) or type(error).__name__
            log.append(f"{status.capitalize()}: {message}")
            with contextlib.suppress(RunError):
                write(status, message=message)
        raise
    finally:
        log.close()


def hand_over_to_training(folder: RunFolder, must_not_use_mirror: bool) -> bool:
    """Returns whether the training needs --overwrite, to pass over an earlier run's mirror."""
    with explaining_write_errors(folder.path):
        if must_not_use_mirror and not folder.holding(("checkpoint*.pt",)):
            (folder.path / OVERWRITE_PENDING).touch()  # so that it holds on a restart too
            (folder.path / SUMMARY).touch()  # the marker goes when this is moved aside
            return True
        # A new training would take the labelling's summary for an earlier run's.
        if "epochs" not in folder.read_summary():
            (folder.path / SUMMARY).unlink(missing_ok=True)
    return False


def write_outcome(folder: RunFolder, comparison: Row, accepted: list[str], said: list[str]) -> None:
    """Completes the training's summary and report. `said` are further warnings."""
    summary = folder.read_summary() | {"status": "finished", "distillation": comparison}
    del summary["phase"]
    for key, more in (("accepted", accepted), ("warnings", said)):
        summary[key] = list(dict.fromkeys([*summary[key], *more]))
    summary.pop("test", None)
    if test := comparison["models"]["student"]["errors"].get("test"):
        summary["test"] = test
    folder.write_summary(summary)
    write_report(folder, {"sets": {}} | folder.read_json(FINDINGS))
