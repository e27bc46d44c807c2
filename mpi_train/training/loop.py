"""The training loop."""

import math
import time
from dataclasses import dataclass
from itertools import islice

import numpy as np
from loguru import logger

from mpi_train.data.dataset import Subset
from mpi_train.errors import StoppedEarly
from mpi_train.evaluation.evaluator import Evaluator
from mpi_train.parallel.link_model import slow_link_advice
from mpi_train.parallel.watchdog import Watchdog
from mpi_train.parallel.world import World
from mpi_train.progress_bar import ProgressBar
from mpi_train.records import Integers
from mpi_train.stop_signals import StopRequest
from mpi_train.training.keeper import Keeper
from mpi_train.training.local_steps import LocalSteps
from mpi_train.training.reporter import Reporter, best_of
from mpi_train.training.shared_steps import SharedSteps
from mpi_train.training.splits import Splits
from mpi_train.training.state import TrainingState
from mpi_train.training.step import Wishes, divergence

STEPS_BEFORE_LINK_ADVICE = 10


@dataclass(frozen=True)
class Loop:
    """All methods are collective."""

    world: World
    state: TrainingState
    splits: Splits
    steps: SharedSteps | LocalSteps
    evaluator: Evaluator
    keeper: Keeper
    reporter: Reporter
    stop: StopRequest
    watchdog: Watchdog

    def run(self) -> None:
        phases = self.steps.stepper.phases
        try:
            while not self.state.is_finished:
                self._take_steps()
                self._close_epoch()
                self.keeper.record_epoch()
                self.reporter.after_epoch(best_of(self.state), phases)
        except StoppedEarly:
            self.keeper.save()
            self.reporter.before_stopping(best_of(self.state), phases)
            raise
        self.keeper.save()
        phases.finish_trace(self.world)

    def _take_steps(self) -> None:
        state, progress, stepper = self.state, self.state.progress, self.steps.stepper
        plans = stepper.plans(self._batches()[progress.step :])
        with self._progress_bar() as bar:
            while progress.step < state.steps_per_epoch:
                self.watchdog.activity = f"step {progress.step + 1} of epoch {progress.epoch + 1}"
                stepper.phases.before_step(self.world, state.steps_left)
                start = time.perf_counter()
                agreed = self.steps.take(islice(plans, self.steps.length), self._wishes)
                progress.seconds += time.perf_counter() - start
                bar.advance(progress.step - bar.done)
                if agreed.stop:
                    self._stop_together()
                if agreed.save and not progress.skipped_in_a_row:
                    self.keeper.save()
                if stepper.phases.steps == STEPS_BEFORE_LINK_ADVICE:
                    self._advise_on_the_link()

    def _progress_bar(self) -> ProgressBar:
        state, progress = self.state, self.state.progress
        title, total = f"Epoch {progress.epoch + 1}/{state.config.epochs}", state.steps_per_epoch
        return ProgressBar(
            title, "steps", is_shown=self.world.is_root, total=total, done=progress.step
        )

    def _advise_on_the_link(self) -> None:
        config, seconds = self.state.config, self.steps.stepper.phases.seconds
        spent = self.world.stack(np.array([seconds["compute"], seconds["exchange"]]))
        compute, exchange = spent[:, 0].max(), spent[:, 1].min()
        advice = slow_link_advice(
            compute, exchange, config.exchange_dtype == "bf16", config.sync_every
        )
        if advice and self.world.host_count > 1 and self.world.is_root:
            logger.warning(
                f"The link between the hosts takes {exchange / (compute + exchange):.0%} of a "
                f"step. In a new run, try {advice}."
            )

    def _wishes(self) -> Wishes:
        return Wishes(stop=self.stop.reason is not None, save=self.keeper.is_due)

    def _stop_together(self) -> None:
        reason = next(filter(None, self.world.all_gather(self.stop.reason)))
        raise StoppedEarly(f"Stopped by {reason}.")

    def _batches(self) -> list[Integers]:
        """The same on any number of ranks. RandomState's stream never changes between versions."""
        state = self.state
        random = np.random.RandomState([state.config.seed, state.progress.epoch])
        order = random.permutation(self.splits.train.rows)
        return np.split(order, range(state.batch_size, len(order), state.batch_size))

    def _close_epoch(self) -> None:
        state, progress = self.state, self.state.progress
        lr = state.schedule.rate(state.steps_taken - 1)
        metrics = self.steps.stepper.local.loss.metrics(
            np.array(progress.sums), np.array(progress.counts)
        )
        row = {"epoch": progress.epoch + 1, "train_seconds": progress.seconds, "lr": lr}
        row |= {f"train_{name}": value for name, value in metrics.items()}
        logger.info(f"Epoch: {progress.epoch + 1} / {state.config.epochs}")
        logger.info(_stock_line("train", metrics, progress.seconds, lr))
        if self.splits.valid is not None:
            self.watchdog.activity = f"the validation after epoch {progress.epoch + 1}"
            start = time.perf_counter()
            with state.flat.replaced_by(state.optimizer.averaged_weights):
                metrics = self.score(self.splits.valid)
            if not math.isfinite(metrics["loss"]):
                raise divergence(
                    f"the validation loss after epoch {progress.epoch + 1} is not finite"
                )
            row |= {f"valid_{name}": value for name, value in metrics.items()}
            logger.info(_stock_line("val", metrics, time.perf_counter() - start, lr))
        if self.splits.replay is not None:
            row |= self._drift(self.splits.replay.held_out, lr)
        state.close_epoch(row)

    def _drift(self, held_out: Subset, lr: float) -> dict[str, float]:
        state, start = self.state, time.perf_counter()
        with state.flat.replaced_by(state.optimizer.averaged_weights):
            metrics = self.score(held_out)
        logger.info(_stock_line("replay", metrics, time.perf_counter() - start, lr))
        return {f"replay_{name}": value for name, value in metrics.items()}

    def score(self, subset: Subset) -> dict[str, float]:
        loss, speeds = self.steps.stepper.local.loss, self.steps.stepper.speeds.relative
        return self.evaluator.score(self.world, subset, loss, speeds, self.stop.raise_if_signalled)


def _stock_line(name: str, metrics: dict[str, float], seconds: float, lr: float) -> str:
    """MatterSim's layout, which users' scripts parse."""
    errors = ", ".join(f"MAE({key}): {metrics.get(f'mae_{key}', 0.0):.4f}" for key in "efs")
    return f"{name}: Loss: {metrics['loss']:.4f}, {errors}, Time: {seconds:.2f}s, lr: {lr:.8f}"
