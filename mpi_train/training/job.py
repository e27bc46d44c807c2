"""A training job from start to end: it builds the loop's parts, and rebuilds them if ranks die."""

import contextlib
import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from loguru import logger

from mpi_train.checks.batch_advice import advise_on_the_batch
from mpi_train.checks.device_optimizer import require_working_rule
from mpi_train.checks.device_step import SelfTest
from mpi_train.checks.precision_trial import precision_after_trial
from mpi_train.config.train import TrainConfig
from mpi_train.data.readers import find_sources
from mpi_train.devices.precision import FULL_PRECISION
from mpi_train.devices.select import choose_precision
from mpi_train.errors import StoppedEarly
from mpi_train.evaluation.distributed import broadcast_model
from mpi_train.evaluation.evaluator import Evaluator, batcher_for
from mpi_train.evaluation.placement import evaluator_on, place_ranks
from mpi_train.files import BEST_MODEL, load_torch_file, torch_bytes
from mpi_train.model.backends.choice import make_predictor
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.stock_files import model_from_checkpoint, read_model
from mpi_train.optim.optimizer import RULES
from mpi_train.optim.schedule import DECAYING_TO_THE_END
from mpi_train.parallel.buffers import uses_device_buffers
from mpi_train.parallel.group import RanksLost
from mpi_train.parallel.watchdog import Watchdog
from mpi_train.parallel.world import World
from mpi_train.run.checkpoints import Checkpoint
from mpi_train.run.folder import RunFolder
from mpi_train.run.log import RunLog
from mpi_train.run.tracker import require_tracker
from mpi_train.startup.open_run import Opening
from mpi_train.startup.resume import (
    Found,
    find_run,
    outgrown_rate,
    settings_in_force,
    settings_to_continue,
)
from mpi_train.step.build import build_step
from mpi_train.step.gradient import LocalGradient
from mpi_train.step.state import TrainingState
from mpi_train.step.timer import StepTimer
from mpi_train.stop_signals import StopRequest
from mpi_train.training.baseline import Baseline
from mpi_train.training.loop import Loop, Steps, scoring_loss
from mpi_train.training.model_files import describe_best_model
from mpi_train.training.output import RunWriter
from mpi_train.training.report_refresh import Best, ReportRefresh, best_of
from mpi_train.training.verdict import verdict


def run_job(
    choose_job: Callable[[TrainConfig], tuple[type["Job"], TrainConfig]],
    world: World,
    config: TrainConfig,
    log: RunLog,
    stop: StopRequest,
) -> None:
    """Collective. Raises the same RunError on every rank."""
    stop.max_time = config.max_time
    folder = RunFolder(Path(config.save_path).expanduser())
    with contextlib.ExitStack() as stack:
        watchdog = stack.enter_context(Watchdog(world, config.stall_timeout).watching())
        stack.callback(folder.release)
        world.on_root(lambda: _check_early(config, folder))
        watchdog.activity = "the reading of the checkpoint"
        found = find_run(world, config, folder)
        # The stored settings decide the kind of job, its arithmetic and how its data is read.
        job_class, config = choose_job(settings_to_continue(config, found, folder))
        job = job_class(world, config.with_starting_model(), found, folder, log, watchdog, stop)
        del found  # the checkpoint is large
        with job.report.showing_the_end(), job.writer.recording_the_end():
            job.run()


def _check_early(config: TrainConfig, folder: RunFolder) -> None:
    """What can be refused before a download or a long read."""
    require_tracker(config)
    held_out = (config.valid_data_path, config.test_data_path)
    for patterns in (config.train_data_path, config.replay_data_path, *held_out):
        if patterns:
            find_sources(patterns)
    folder.claim()


class Job:
    """One model, trained by its gradients. Populations extend it. All methods are collective."""

    keeper_class = RunWriter

    def __init__(
        self,
        world: World,
        config: TrainConfig,
        found: Found,
        folder: RunFolder,
        log: RunLog,
        watchdog: Watchdog,
        stop: StopRequest,
    ) -> None:
        self.world, self.config, self.watchdog, self.stop = world, config, watchdog, stop
        self.device = place_ranks(world, config)
        watchdog.has_card = self.device.is_accelerator
        self.precision = world.each(
            lambda: choose_precision(self.device, config.wants_amp, config.amp_dtype)
        )
        self.has_device_buffers = uses_device_buffers(
            world, self.device, config.mpi_buffers, config.exchange_dtype
        )
        log.relay_warnings()

        watchdog.activity = "the reading of the data and the model"
        opening = Opening(world, self.device, config, folder, self._stop_if_asked)
        origin, self.splits = opening.open(found)
        self.config = settings_in_force(config, origin)
        self.is_new = not origin.state
        world.each(lambda: self._put_on_device(origin))
        self.baseline = Baseline(world, self.state, self.evaluator, self.splits, stop)
        if self.is_new and not config.from_scratch:
            self.state.progress.start = self.baseline.start_row()
        self._rate_warning = outgrown_rate(origin, config.epochs, self.state.steps_per_epoch)
        self.writer = self.keeper_class(
            world, self.state, origin._replace(state={}), folder, log, self.splits, found.mirror
        )
        self.report = ReportRefresh(world, self.splits, self.evaluator, folder, stop)
        watchdog.report = self.writer.report_stall

    def _put_on_device(self, origin: Checkpoint) -> None:
        config, device = self.config, self.device
        model = model_from_checkpoint(origin.start, "the checkpoint")
        self.evaluator = evaluator_on(device, model, config, self.watchdog)
        train = self.splits.train
        self.precision = precision_after_trial(self.precision, self.evaluator, train, config)
        if device.is_accelerator:
            SelfTest(model.shape, device).require(self.precision, config.enable_op_fusion)
            if config.optimizer in RULES:
                require_working_rule(config.optimizer, device)
        self.whitening = origin.whitening
        self.state = self._new_state(model)
        if origin.state:
            self.state.restore(origin.state)
            host = self.world.host_of_rank[self.world.rank]
            self.state.restore_host(origin.state["hosts"], host, self.world.host_count)
            self.state.plan_for(config.epochs)
        predictor = self.evaluator.predictor
        if self.precision != FULL_PRECISION:
            predictor = make_predictor(model, device, self.precision, config.enable_op_fusion)
        state = self.state
        self.local = LocalGradient(state.flat, predictor, state.loss, self.evaluator.passes)
        traces = Path(config.profiler_output_dir).expanduser() if config.enable_profiling else None
        self.timer = StepTimer(device, traces)

    def _new_state(self, model: M3GNet) -> TrainingState:
        return TrainingState(model, self.config, len(self.splits.train.rows), self.whitening)

    def run(self) -> None:
        self.writer.open()
        self.report.open()
        self._announce()
        if self.is_new:
            self.writer.save()  # so that a restart need not adapt the model again
        has_lost_ranks = False
        while True:
            try:
                if has_lost_ranks:
                    self._regroup()
                self._train()
                return self._finish()
            except RanksLost:
                has_lost_ranks = True
            except StoppedEarly as stopped:
                command = "same command" + ", without --overwrite," * self.config.overwrite
                raise StoppedEarly(
                    f"{stopped} A checkpoint was saved after {self._position()}. The {command} "
                    "continues the run."
                ) from None

    def _train(self) -> None:
        self._announce_progress(self.state.is_finished, bool(self.state.steps_taken))
        self._loop(self.world).run(self.writer, self.report)

    def _loop(self, ranks: World) -> Loop:
        parts = (self.evaluator, self.timer, self.stop, self.watchdog, self.baseline.replay_check)
        return Loop(ranks, self.state, self.splits, self._steps(ranks), *parts)

    def _steps(self, ranks: World) -> Steps:
        state = self.state
        advise_on_the_batch(ranks, self.device, self.splits.train, state.batch_size)
        batcher = batcher_for(state.model, self.splits.train.dataset, self.device)
        return build_step(
            ranks, state, batcher, self.local, self.precision, self.timer, self.has_device_buffers
        )

    def _trained_count(self) -> int:
        return len(self.state.flat.weights)

    def _position(self) -> str:
        return f"{self.state.progress.epoch} epochs and {self.state.progress.step} steps"

    def _best(self) -> Best:
        return best_of(self.state)

    def _announce(self) -> None:
        state, config = self.state, self.config
        shape, amp_dtype = state.model.shape, self.precision.operand_dtype
        arithmetic = str(amp_dtype or config.dtype).removeprefix("torch.")
        logger.info(
            f"M3GNet with {shape.units} units, {shape.num_blocks} blocks and "
            f"{self._trained_count():,} trained parameters; {arithmetic} products; "
            f"{state.steps_per_epoch:,} steps an epoch at batch {state.batch_size}; "
            f"{config.optimizer} at lr {config.lr:g} ({config.scheduler})"
        )
        if self._rate_warning:
            logger.warning(self._rate_warning)
        if config.early_stop_patience and config.scheduler in DECAYING_TO_THE_END:
            logger.warning(
                f"The rate decays over all {config.epochs} epochs, so an early stop loses the gain "
                "of that. Set --epochs to what you can afford, or use --scheduler plateau."
            )

    def _announce_progress(self, is_finished: bool, has_begun: bool) -> None:
        if is_finished:
            logger.info(
                f"The run in {self.config.save_path} has already finished, after "
                f"{self.state.progress.epoch} epochs. Raise --epochs to go on, or pass --overwrite "
                "to start afresh."
            )
        elif has_begun:
            logger.info(f"Continuing after {self._position()}")

    def _stop_if_asked(self) -> None:
        reasons = [reason for reason in self.world.all_gather(self.stop.signal_name) if reason]
        if reasons:
            raise StoppedEarly(f"Stopped by {reasons[0]} while reading the data.")

    def _regroup(self) -> None:
        world = self.world
        world.interrupt()
        self.watchdog.stop(with_farewell=False)
        lost = world.regroup()
        self.watchdog.start()
        # Its count of steps decides when tracing and the link's advice call collectives.
        self.timer = StepTimer(self.device)
        self._recover()
        self.writer.open()
        self.report.open()
        if world.is_root:
            logger.warning(f"Lost {', '.join(lost)}. Going on with {world.size} ranks.")
        self.writer.save()

    def _recover(self) -> None:
        """Survivors may be a step apart, so all take the state of the one that is furthest."""
        world, state = self.world, self.state
        positions = world.all_gather((state.steps_taken, state.progress.epoch))
        source = positions.index(max(positions))
        content = torch_bytes(state.snapshot()) if world.rank == source else b""
        received = io.BytesIO(world.broadcast_bytes(content, source))
        state.restore(load_torch_file(received, "the survivors' state"))

    def _saved_best_model(self) -> Evaluator:
        """From its file, since saving may adjust it to isolated atoms."""
        model = broadcast_model(
            self.world, lambda: read_model(self.writer.folder.path / BEST_MODEL)
        )
        return self.world.each(lambda: evaluator_on(self.device, model, self.config))

    def _finish(self) -> None:
        if self.state.has_stalled:
            patience = self.config.early_stop_patience
            logger.info(f"Early stopping: no better model in the last {patience} epochs")
        best, details = self._best(), {}
        if self.splits.test is not None:
            self.watchdog.activity = "the scoring of the test data"
            loss, speeds = scoring_loss(self.config), np.ones(self.world.size)
            with best.in_place():
                details["test"] = self.evaluator.score(
                    self.world, self.splits.test, loss, speeds, self.stop.raise_if_signalled
                )
        if not self.config.from_scratch:
            self.watchdog.activity = "the comparison with the starting model"
            details |= self.baseline.comparison(best, self._saved_best_model())
        self.writer.log.relay_warnings()
        self.watchdog.activity = "the predictions for the report"
        self.report.examine(best, None if self.config.from_scratch else self.baseline.predict_start)
        self.report.finish(best, self.timer, details)
        folder = self.writer.folder.path
        details |= self.world.from_root(lambda: describe_best_model(folder, self.splits))
        if self.world.is_root:
            for warning in verdict(best.progress, self.config):
                logger.warning(warning)
        self.world.on_root(self.writer.folder.require_in_place)
        self.world.on_root(lambda: self.writer.write_summary("finished", **details))
