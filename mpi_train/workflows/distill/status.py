"""The summary and the log of the work before and after the student's training."""

import contextlib
from collections.abc import Iterator

from mpi_train import __version__
from mpi_train.files import SUMMARY, explaining_write_errors
from mpi_train.report.page import mark_the_end, redraw_report
from mpi_train.run_folder.folder import LOG, OVERWRITE_PENDING, RunFolder
from mpi_train.run_folder.warning_list import WarningList
from mpi_train.session import Session
from mpi_train.tables import Row
from mpi_train.workflows.distill.record import DISTILLATION


@contextlib.contextmanager
def outside_the_training(session: Session, folder: RunFolder) -> Iterator[None]:
    """Records an early end of the work within, and then lets go of the folder. Collective."""

    def write_end(status: str, message: str) -> None:
        if folder.holding((DISTILLATION,)):  # or else it is another command's run
            mark_the_end(folder, session.log.warnings, status, message)

    try:
        with session.recording_the_end(write_end):
            yield
    finally:
        folder.release()
        session.log.close()


def begin_phase(session: Session, folder: RunFolder, phase: str) -> None:
    """Opens the log, and makes the summary say "running" and name the phase. Collective."""

    def begin() -> None:
        session.log.open(folder.path / LOG)
        write_phase(session, folder, phase, "running")
        redraw_report(folder)

    session.watchdog.activity = f"the {phase}"
    session.log.relay_warnings()
    session.world.on_root(begin)


def write_phase(session: Session, folder: RunFolder, phase: str, status: str, **more: str) -> None:
    summary = {"versions": {"mpi_train": __version__}} | folder.read_summary()
    summary.pop("message", None)
    session.log.warnings.take_over(summary, "run")
    now = {"status": status, "phase": phase, "ranks": session.world.size}
    folder.write_summary(summary | now | more | session.log.warnings.for_summary())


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


def write_outcome(
    folder: RunFolder, comparison: Row, accepted: list[str], warnings: WarningList
) -> None:
    """Completes the training's summary and report."""
    summary = folder.read_summary() | {"status": "finished", "distillation": comparison}
    del summary["phase"]
    summary["accepted"] = list(dict.fromkeys([*summary["accepted"], *accepted]))
    summary |= warnings.for_summary()
    summary.pop("test", None)
    if test := comparison["models"]["student"]["errors"].get("test"):
        summary["test"] = test
    folder.write_summary(summary)
    redraw_report(folder)
