"""The training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol

import numpy as np
from loguru import logger

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.errors import StoppedEarly
from mpi_train.evaluation.evaluator import Evaluator
from mpi_train.loss import Loss
from mpi_train.parallel.link_model import slow_link_advice
from mpi_train.parallel.watchdog import Watchdog
from mpi_train.parallel.world import World
from mpi_train.progress_bar import ProgressBar
from mpi_train.records import LETTERS, Integers
from mpi_train.startup.splits import Splits
from mpi_train.step.speeds import Speeds
from mpi_train.step.state import TrainingState
from mpi_train.step.synchronous import Requests, divergence
from mpi_train.step.timer import StepTimer
from mpi_train.stop_signals import StopRequest
from mpi_train.training.instability import require_no_collapse, warn_of_a_rise
from mpi_train.training.output import RunWriter
from mpi_train.training.report_refresh import ReportRefresh, best_of

STEPS_BEFORE_LINK_ADVICE = 10


class Planner(Protocol):
    @property
    def speeds(self) -> Speeds: ...

    def plans(self, batches: Sequence[Integers]) -> Iterator[Any]: ...


class Steps(Protocol):
    """A way to turn batches into updates."""

    @property
    def stepper(self) -> Planner: ...

    @property
    def length(self) -> int:
        """Steps between the moments at which all ranks agree."""

    def take(self, plans: Iterable[Any], requests: Callable[[], Requests]) -> Requests: ...


@dataclass(frozen=True)
class Loop:
    """All methods are collective."""

    world: World
    state: TrainingState
    splits: Splits
    steps: Steps
    evaluator: Evaluator
    timer: StepTimer
    stop: StopRequest
    watchdog: Watchdog
    replay_check: Subset | None  # held-out frames of --replay_data_path, with labels
    member: int | None = None  # of a population, which logs its members' epochs itself

    def run(self, writer: RunWriter, report: ReportRefresh) -> None:
        try:
            while not self.state.is_finished:
                while not self.finish_epoch(wants_pause=lambda: writer.is_due):
                    writer.save()
                writer.record_epoch()
                report.after_epoch(best_of(self.state), self.timer)
        except StoppedEarly:
            writer.save()
            report.before_stopping(best_of(self.state), self.timer)
            raise
        writer.save()
        self.timer.finish_trace(self.world)

    def finish_epoch(self, wants_pause: Callable[[], bool]) -> bool:
        """False if a rank wanted a pause first. The next call then goes on from there."""
        state, progress, timer = self.state, self.state.progress, self.timer
        plans = self.steps.stepper.plans(self._batches()[progress.step :])

        def requests() -> Requests:
            return Requests(stop=self.stop.reason is not None, save=wants_pause())

        with self._progress_bar() as bar:
            while progress.step < state.steps_per_epoch:
                self.watchdog.activity = f"step {progress.step + 1} of {self._epoch_name}"
                timer.before_step(self.world, state.steps_left)
                start = time.perf_counter()
                agreed = self.steps.take(islice(plans, self.steps.length), requests)
                progress.seconds += time.perf_counter() - start
                bar.advance(progress.step - bar.done)
                if agreed.stop:
                    self._stop_together()
                if timer.steps == STEPS_BEFORE_LINK_ADVICE and state.config.optimizer != "snes":
                    self._advise_on_the_link()
                if agreed.save and not progress.skipped_in_a_row:
                    return False
        self._close_epoch()
        return True

    @property
    def _epoch_name(self) -> str:
        of_member = "" if self.member is None else f" of member {self.member}"
        return f"epoch {self.state.progress.epoch + 1}{of_member}"

    def _progress_bar(self) -> ProgressBar:
        state, progress = self.state, self.state.progress
        title = f"Epoch {progress.epoch + 1}/{state.config.epochs}"
        title += "" if self.member is None else f", member {self.member}"
        is_shown, total = self.world.rank_in_job == 0, state.steps_per_epoch
        return ProgressBar(title, "steps", is_shown=is_shown, total=total, done=progress.step)

    def _advise_on_the_link(self) -> None:
        config, seconds = self.state.config, self.timer.seconds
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
        state, progress, splits = self.state, self.state.progress, self.splits
        lr = state.schedule.rate(state.steps_taken - 1)
        metrics = scoring_loss(state.config).metrics(
            np.array(progress.sums), np.array(progress.counts)
        )
        row = {"epoch": progress.epoch + 1, "train_seconds": progress.seconds, "lr": lr}
        row |= {f"train_{name}": value for name, value in metrics.items()}
        self._say(f"Epoch: {progress.epoch + 1} / {state.config.epochs}")
        self._say(_stock_line("train", metrics, progress.seconds, lr))
        if self.world.is_root and state.config.population_mode != "pbt":
            warn_of_a_rise(row, progress, self._epoch_name)
        self.watchdog.activity = f"the validation after {self._epoch_name}"
        if splits.valid is not None:
            row |= self._scores("valid", splits.valid, lr)
            if not math.isfinite(row["valid_loss"]):
                raise divergence(
                    f"the validation loss after epoch {progress.epoch + 1} is not finite"
                )
        if self.replay_check is not None:
            row |= self._scores("replay", self.replay_check, lr)
        with state.flat.replaced_by(state.optimizer.averaged_weights):
            self.world.on_root(
                lambda: require_no_collapse(row, splits, self.evaluator, self._epoch_name)
            )
        state.close_epoch(row)

    def _scores(self, name: str, subset: Subset, lr: float) -> dict[str, float]:
        """Of the averaged weights, under the history's keys."""
        state, start = self.state, time.perf_counter()
        loss, speeds = scoring_loss(state.config), self.steps.stepper.speeds.relative
        with state.flat.replaced_by(state.optimizer.averaged_weights):
            metrics = self.evaluator.score(
                self.world, subset, loss, speeds, self.stop.raise_if_signalled
            )
        label = "val" if name == "valid" else name
        self._say(_stock_line(label, metrics, time.perf_counter() - start, lr))
        return {f"{name}_{key}": value for key, value in metrics.items()}

    def _say(self, line: str) -> None:
        if self.member is None:
            logger.info(line)


def scoring_loss(config: TrainConfig) -> Loss:
    """With the user's weights, whichever ones a member of a population is trained with."""
    return Loss(config.loss_ratios, config.huber_delta)


def _stock_line(name: str, metrics: dict[str, float], seconds: float, lr: float) -> str:
    """MatterSim's layout, which users' scripts parse."""
    errors = ", ".join(f"MAE({key}): {metrics.get(f'mae_{key}', 0.0):.4f}" for key in LETTERS)
    return f"{name}: Loss: {metrics['loss']:.4f}, {errors}, Time: {seconds:.2f}s, lr: {lr:.8f}"
