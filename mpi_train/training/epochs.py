"""One epoch of one model: its batches, its steps and its validation."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.inference.evaluator import Evaluator
from mpi_train.loss import Loss
from mpi_train.parallel.world import World
from mpi_train.progress_bar import ProgressBar
from mpi_train.records import LETTERS, Integers
from mpi_train.session import Session
from mpi_train.startup.drift import DriftProbe
from mpi_train.startup.splits import Splits
from mpi_train.step.build import Steps
from mpi_train.step.state import TrainingState
from mpi_train.step.synchronous import Requests, divergence
from mpi_train.step.timer import StepTimer
from mpi_train.training.instability import require_no_collapse, warn_of_a_rise

VALIDATION_PARTS = 8  # whose losses tell a rise from noise


@dataclass(frozen=True)
class Epochs:
    """Takes a model through its epochs, one by one. All methods are collective."""

    session: Session
    world: World  # the ranks that train this model
    state: TrainingState
    splits: Splits
    steps: Steps
    evaluator: Evaluator
    timer: StepTimer
    replay_check: Subset | None  # held-out frames of --replay_data_path, with labels
    drift: DriftProbe | None  # of a fine-tuning
    member: int | None = None  # of a population, which logs its members' epochs itself

    def finish_epoch(self, wants_pause: Callable[[], bool]) -> bool:
        """False if a rank wanted a pause first. The next call then goes on from there."""
        state, progress, timer = self.state, self.state.progress, self.timer
        settings = state.settings

        def requests() -> Requests:
            return Requests(stop=self.session.stop.reason is not None, save=wants_pause())

        begins_a_pull = not progress.step and progress.excess_drift(settings, progress.epoch)
        if begins_a_pull and len(progress.pulled_epochs(settings)) == 1:
            self._say(
                f"The drift has passed {1e3 * settings.drift_target:.0f} meV/Å. To keep other "
                "materials, the weights are pulled towards the start, unless the gain proves large."
            )
        steps = self.steps.take(self._batches()[progress.step :], requests)
        with self._progress_bar() as bar:
            while progress.step < settings.steps_per_epoch:
                self.session.watchdog.activity = f"step {progress.step + 1} of {self._epoch_name}"
                left = progress.planned_epochs * settings.steps_per_epoch - state.steps_taken
                timer.before_step(self.world, left)
                start = time.perf_counter()
                agreed = next(steps)
                progress.seconds += time.perf_counter() - start
                bar.advance(progress.step - bar.done)
                if agreed.stop:
                    self.session.stop_if_asked(or_late=True, among=self.world)
                if agreed.save and not progress.skipped_in_a_row:
                    return False
        self._close_epoch()
        return True

    @property
    def _splits(self) -> Splits:
        """As they are used in this epoch."""
        (data, rows), valid = self.splits.train, self.splits.valid
        if valid is None or not self.state.progress.held_out_until:
            return self.splits
        return self.splits._replace(train=Subset(data, np.union1d(rows, valid.rows)), valid=None)

    @property
    def _epoch_name(self) -> str:
        of_member = "" if self.member is None else f" of member {self.member}"
        return f"epoch {self.state.progress.epoch + 1}{of_member}"

    def _progress_bar(self) -> ProgressBar:
        state, progress = self.state, self.state.progress
        title = f"Epoch {progress.epoch + 1}/{progress.planned_epochs}"
        title += "" if self.member is None else f", member {self.member}"
        is_shown, total = self.world.rank_in_job == 0, state.settings.steps_per_epoch
        return ProgressBar(title, "steps", is_shown=is_shown, total=total, done=progress.step)

    def _batches(self) -> list[Integers]:
        """The same on any number of ranks. RandomState's stream never changes between versions."""
        state = self.state
        random = np.random.RandomState([state.settings.seed, state.progress.epoch])
        order = random.permutation(self._splits.train.rows)
        if state.progress.held_out_until:  # the steps stay as many
            return np.array_split(order, state.settings.steps_per_epoch)
        return np.split(
            order, range(state.settings.batch_size, len(order), state.settings.batch_size)
        )

    def _close_epoch(self) -> None:
        state, progress, splits = self.state, self.state.progress, self._splits
        lr = state.learning_rate(state.steps_taken - 1)
        metrics = scoring_loss(state.settings).metrics(
            np.array(progress.sums), np.array(progress.counts)
        )
        row = {"epoch": progress.epoch + 1, "train_seconds": progress.seconds, "lr": lr}
        row |= {f"train_{name}": value for name, value in metrics.items()}
        self._say(f"Epoch: {progress.epoch + 1} / {progress.planned_epochs}")
        self._say(_stock_line("train", metrics, progress.seconds, lr))
        if self.world.is_root and state.settings.population_mode != "pbt":
            warn_of_a_rise(row, progress, self._epoch_name)
        self.session.watchdog.activity = f"the validation after {self._epoch_name}"
        loss_parts: list[float] = []
        if splits.valid is not None:
            parts = VALIDATION_PARTS if state.settings.prefers_late_epochs else 1
            scores, loss_parts = self._scores("valid", splits.valid, lr, parts)
            row |= scores
            if not math.isfinite(row["valid_loss"]):
                raise divergence(
                    f"the validation loss after epoch {progress.epoch + 1} is not finite"
                )
        if self.replay_check is not None:
            row |= self._scores("replay", self.replay_check, lr)[0]
        with state.flat.replaced_by(state.optimizer.averaged_weights):
            self.world.on_root(
                lambda: require_no_collapse(row, splits, self.evaluator, self._epoch_name)
            )
            if self.drift is not None and state.settings.records_drift:
                drift = self.drift.measure(self.world, self.evaluator, self.steps.speeds)
                row["drift"] = drift.forces
        state.close_epoch(row, loss_parts)

    def _scores(
        self, name: str, subset: Subset, lr: float, parts: int = 1
    ) -> tuple[dict[str, float], list[float]]:
        """Of the averaged weights, under the history's keys, and the loss in so many parts."""
        state, start = self.state, time.perf_counter()
        between = self.session.stop.raise_if_signalled
        loss, speeds = scoring_loss(state.settings), self.steps.speeds
        with state.flat.replaced_by(state.optimizer.averaged_weights):
            metrics, losses = self.evaluator.score_in_parts(
                self.world, subset, loss, min(parts, len(subset.rows)), between, speeds
            )
        label = "val" if name == "valid" else name
        self._say(_stock_line(label, metrics, time.perf_counter() - start, lr))
        return {f"{name}_{key}": value for key, value in metrics.items()}, losses

    def _say(self, line: str) -> None:
        if self.member is None:
            logger.info(line)


def scoring_loss(settings: Settings) -> Loss:
    """The one that the run ends with, whichever weights a member of a population has."""
    energy, forces, stress = settings.loss_ratios
    ratios = energy * settings.scored_energy_weight, forces, stress
    return Loss(ratios, settings.huber_delta, energy_delta=settings.energy_huber_delta)


def _stock_line(name: str, metrics: dict[str, float], seconds: float, lr: float) -> str:
    """MatterSim's layout, which users' scripts parse. The loss is small, so it has more digits."""
    errors = ", ".join(f"MAE({key}): {metrics.get(f'mae_{key}', 0.0):.4f}" for key in LETTERS)
    return f"{name}: Loss: {metrics['loss']:.8f}, {errors}, Time: {seconds:.2f}s, lr: {lr:.8f}"
