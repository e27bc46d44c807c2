"""A training job from its first log line to its summary. It goes on if ranks are lost."""

import contextlib
from typing import Any

from mpi_train.config.train import TrainConfig
from mpi_train.console import logger
from mpi_train.errors import Diverged, StoppedEarly
from mpi_train.files import write_whole
from mpi_train.optim.schedule import DECAYING_TO_THE_END
from mpi_train.parallel.group import RanksLost
from mpi_train.run_folder.folder import METHODS, RunFolder
from mpi_train.run_folder.mirror import Mirroring
from mpi_train.startup.recipe.choice import recipe_table
from mpi_train.startup.resume import unusual_flags
from mpi_train.training.baseline import warning_of_no_gain
from mpi_train.training.epochs import scoring_loss
from mpi_train.training.loop import train_to_the_end
from mpi_train.training.methods import methods_text
from mpi_train.training.model_files import describe_best_model, record_after
from mpi_train.training.output import RunWriter
from mpi_train.training.population.spread import calibrate_spread
from mpi_train.training.report_refresh import ReportRefresh
from mpi_train.training.setup import Setup
from mpi_train.training.trainee import Best, Trainee
from mpi_train.training.verdict import Evidence, in_lines, verdict_on, verdict_on_divergence


class Job:
    """Trains, and then checks and describes the best model. All methods are collective."""

    def __init__(
        self, setup: Setup, trainee: Trainee, folder: RunFolder, mirror: Mirroring | None
    ) -> None:
        self.setup, self.trainee, self.folder = setup, trainee, folder
        self.session, self.world = setup.session, setup.session.world
        self.writer = RunWriter(setup, trainee, folder, mirror)
        self.report = ReportRefresh(setup, folder)
        self._of_the_failure: dict[str, Any] = {}  # for the summary

    def run(self, is_new: bool) -> None:
        was_finished = self.trainee.position.is_finished
        with contextlib.closing(self.writer), self.writer.keeping_the_best_model():
            self.writer.open()
            self.report.open()
            self._announce_settings()
            if is_new:
                self.writer.save()  # so that a restart need not adapt the model again
            self._run_with_the_ranks_left()
        if was_finished:
            self._say_that_nothing_was_trained()

    def write_end(self, status: str, message: str) -> None:
        """Records how the job ended, for `Session.recording_the_end`. Not collective."""
        self.folder.follow_a_move()
        self.writer.write_summary(status, message=message, **self._of_the_failure)
        self.report.show_the_end()

    def _run_with_the_ranks_left(self) -> None:
        has_lost_ranks = False
        warnings = self.session.log.warnings
        while True:
            try:
                if has_lost_ranks:
                    self._regroup()
                self._announce_progress()
                with warnings.about("run"):
                    train_to_the_end(self.trainee, self.writer, self.report)
                    self.setup.timer.finish_trace(self.trainee.ranks)
                with warnings.checking_the_model():
                    return self._finish()
            except RanksLost:
                has_lost_ranks = True
            except Diverged:
                self._of_the_failure["verdict"] = verdict_on_divergence(self.setup.settings)
                raise
            except StoppedEarly as stopped:
                without = ", without --overwrite," if self.setup.config.overwrite else ""
                raise StoppedEarly(
                    f"{stopped} A checkpoint was saved after {self.trainee.position.in_words}. The "
                    f"same command{without} continues the run."
                ) from None

    def _regroup(self) -> None:
        world, watchdog = self.world, self.session.watchdog
        world.interrupt()
        watchdog.stop(with_farewell=False)
        lost = world.regroup()
        watchdog.start()
        self.setup.timer.restart()
        self.trainee.recover()
        self.writer.open()
        self.report.open()
        if world.is_root:
            with self.session.log.warnings.about("run"):
                logger.warning(f"Lost {', '.join(lost)}. Going on with {world.size} ranks.")
        self.writer.save()

    def _announce_settings(self) -> None:
        setup, settings = self.setup, self.setup.settings
        arithmetic = str(setup.options.precision.operand_dtype or setup.config.dtype)
        logger.info(
            f"{setup.state.model.description} and "
            f"{setup.state.optimizer.trained_count:,} trained parameters; "
            f"{arithmetic.removeprefix('torch.')} products; "
            f"{settings.steps_per_epoch:,} steps an epoch at batch {settings.batch_size}; "
            f"{settings.optimizer} at lr {settings.lr:g} ({settings.scheduler})"
        )
        logger.info(recipe_table(setup.recipe))
        is_planned = settings.scheduler in DECAYING_TO_THE_END and not settings.chooses_length
        if settings.early_stop_patience and is_planned:
            logger.warning(
                f"The rate decays over all {settings.epochs} epochs, so an early stop loses the "
                "gain of that. Set --epochs to what you can afford, or use --scheduler plateau."
            )

    def _announce_progress(self) -> None:
        position = self.trainee.position
        if position.has_begun and not position.is_finished:
            logger.info(f"Continuing after {position.in_words}")

    def _say_that_nothing_was_trained(self) -> None:
        """Last, since the user may have left out a flag and expect another model."""
        config = self.setup.config
        flags = unusual_flags(config, self.setup.recipe, TrainConfig())
        mirror = " Deleting the folder is not enough, since the mirror brings the run back."
        logger.info(
            f"Nothing was trained: the run in {config.save_path} has already finished, after "
            f"epoch {self.trainee.position.epoch}. Its model was made with these stored settings, "
            f"also where this command leaves one out:\n  {flags}\n"
            "Raise --epochs to go on. To start anew with this command's settings alone, pass "
            f"--overwrite or another --save_path.{mirror * bool(config.mirror_path)}"
        )

    def _finish(self) -> None:
        setup, world, watchdog = self.setup, self.world, self.session.watchdog
        best, details = self.writer.finish_best_model(), dict[str, Any]()
        if best.progress.has_stalled(setup.settings):
            patience = setup.settings.early_stop_patience
            logger.info(f"Early stopping: no better model in the last {patience} epochs")
        if setup.splits.test is not None:
            watchdog.activity = "the scoring of the test data"
            loss, between = scoring_loss(setup.settings), self.session.stop.raise_if_signalled
            with best.in_place():
                details["test"] = setup.evaluator.score(world, setup.splits.test, loss, between)
        has_start = not setup.config.from_scratch
        if has_start:
            watchdog.activity = "the comparison with the starting model"
            details |= setup.baseline.comparison(best)
        if setup.settings.population_mode == "committee":
            calibrate_spread(setup, self.folder.path)
        watchdog.activity = "the predictions for the report"
        self.report.examine(best, setup.baseline.start_in_place if has_start else None)
        self.report.finish(best, details)
        details |= world.from_root(lambda: describe_best_model(self.folder.path, setup.splits))
        if world.is_root:
            for warning in warning_of_no_gain(best.row, best.progress):
                logger.warning(warning)
        details |= world.from_root(lambda: self._conclude(best, details))
        self.session.log.relay_warnings()
        world.on_root(self.folder.require_in_place)
        world.on_root(self.writer.close)  # a tracker may warn as it closes
        world.on_root(lambda: self.writer.write_summary("finished", **details))
        self.report.show_the_end()
        if self.session.log.warnings.scopes:
            logger.info("Before you use the model, read the warnings in the report.")
        logger.info(in_lines(details["verdict"]))

    def _conclude(self, best: Best, details: dict[str, Any]) -> dict[str, Any]:
        """Writes methods.md, and returns the summary's verdict. On rank 0."""
        setup, progress = self.setup, best.progress
        record = record_after(setup.state.model.record, setup.splits, progress, progress.best_epoch)
        after, before, holes = self.report.findings_on(best)
        drift = details.get("drift", {}).get("forces")
        evidence = Evidence(
            setup.settings, progress, record, after, before, holes, drift, setup.splits.is_drawn
        )
        text = methods_text(setup, evidence, self.folder)
        write_whole(self.folder.path / METHODS, text.encode(errors="replace"))
        return {"verdict": verdict_on(evidence)}
