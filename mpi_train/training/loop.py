"""The training loop, for a single run and for a population alike."""

from mpi_train.errors import StoppedEarly
from mpi_train.training.output import RunWriter
from mpi_train.training.report_refresh import ReportRefresh
from mpi_train.training.trainee import Trainee


def train_to_the_end(trainee: Trainee, writer: RunWriter, report: ReportRefresh) -> None:
    """Trains, records and saves until the run ends or is stopped. Collective."""
    try:
        while not trainee.position.is_finished:
            pause = trainee.advance(wants_save=lambda: writer.is_due)
            if pause.has_closed_epoch:
                writer.record_epoch()
                report.after_epoch(trainee.best())
            if pause.stop_reason and not trainee.position.is_finished:
                raise StoppedEarly.by(pause.stop_reason)
            if pause.wants_save and not trainee.position.is_skipping:
                writer.save()
    except StoppedEarly:
        writer.save()
        report.before_stopping(writer.finish_best_model())
        raise
    writer.save()
