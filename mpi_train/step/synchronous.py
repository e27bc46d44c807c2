"""One update, taken together by the ranks that exchange gradients, and the status they share."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.devices.failures import DeviceLost
from mpi_train.errors import Diverged
from mpi_train.parallel.exchange import Exchange
from mpi_train.parallel.group import Group, as_run_error
from mpi_train.parallel.replicas import Replicas
from mpi_train.records import Floats, Integers
from mpi_train.step.capture import StepCapture
from mpi_train.step.gradient import NO_WORK, LocalGradient
from mpi_train.step.owners import Owner
from mpi_train.step.planning import Plan, Planner
from mpi_train.step.splitting import SplitPass
from mpi_train.step.state import TrainingState
from mpi_train.step.timer import StepTimer

Status = TypeVar("Status", bound=tuple[Any, ...])
ByRank = Any  # one rank's number or array; after `share_status`, an array [ranks, ...]
MOST_SKIPS_IN_A_ROW = 5
MOST_FRAMES_NAMED = 10


class Requests(NamedTuple):
    """What a rank asks for after a step. If any rank does, all do it."""

    stop: bool = False
    save: bool = False

    @classmethod
    def of_any(cls, by_rank: ByRank) -> "Requests":
        return cls(*by_rank.any(axis=0).tolist())


def share_status(group: Group, own: Status) -> Status:
    """All ranks' `own`, a NamedTuple whose fields gain a first axis of ranks. Collective."""
    fields = [np.asarray(value, np.float64) for value in own]
    rows = group.stack(np.concatenate([field.ravel() for field in fields]))
    columns = np.split(rows, np.cumsum([field.size for field in fields[:-1]]), axis=1)
    return type(own)(
        *(part.reshape(-1, *field.shape) for part, field in zip(columns, fields, strict=True))
    )


class RankStatus(NamedTuple):
    """What the ranks tell each other before they use the gradient."""

    failed: ByRank
    norm: ByRank
    checksum: ByRank  # of the weights
    seconds: ByRank  # of computing
    requests: ByRank
    sums: ByRank  # [SUM_KINDS, LABELS]

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.sums).all() and np.isfinite(self.norm).all())


@dataclass(frozen=True)
class Stepper:
    state: TrainingState
    planner: Planner
    local: LocalGradient
    exchange: Exchange
    replicas: Replicas
    owner: Owner | None  # None where every rank updates all parameters
    timer: StepTimer
    scales_loss: bool
    capture: StepCapture
    spare_cores: int  # beside the one that feeds a card; at least 1

    def take(
        self, batches: Sequence[Integers], requests: Callable[[], Requests]
    ) -> Iterator[Requests]:
        """Every step by all ranks together, which is what makes their number irrelevant."""
        for plan in self.planner.plans(batches):
            before = self._seconds_for_gradients
            status = self.step(plan, requests)
            seconds = self._seconds_for_gradients - before
            self.capture.note_step(plan.shard.batcher, seconds, plan.division.costs.sum())
            state, settings = self.state, self.state.settings
            if settings.outer_steps and not state.steps_taken % settings.outer_steps_interval:
                with self.timer("optimizer"):
                    state.outer.outer_step(settings.outer_steps_lr, settings.outer_steps_momentum)
                    self.device.mark_step()
            yield Requests.of_any(status.requests)

    def step(self, plan: Plan, requests: Callable[[], Requests]) -> RankStatus:
        """Takes one. Without owners, the state changes only after the last exchange. Collective."""
        status = self._compute_without_overflow(plan, requests)
        if plan.division.cut and not status.is_finite:
            # Only whole structures can name a bad frame, or make do with less memory.
            plan = self.planner.with_whole_structures(plan)
            status = self._compute_without_overflow(plan, requests)
            if status.is_finite and self.planner.may_split:
                self.planner.may_split = False
                if self.exchange.group.is_root:
                    logger.warning(
                        "A step on divided frames failed, most likely for lack of memory, and was "
                        "repeated. From now on, each rank takes whole frames."
                    )
        if not status.is_finite:
            self._skip(plan)
        else:
            try:
                self._update(plan, status)
            except DeviceLost as error:
                if self.exchange.group.size == 1:
                    raise
                # On this rank alone. Only an error that is no RunError ends the others too.
                raise RuntimeError(str(error)) from error
        self.planner.speeds.note_step(plan.division.costs, status.seconds)
        self.state.progress.step += 1
        return status

    @property
    def speeds(self) -> Floats:
        return self.planner.speeds.relative

    @property
    def device(self) -> Device:
        return self.local.micro_batches.device

    @property
    def _seconds_for_gradients(self) -> float:
        return sum(self.timer.seconds[phase] for phase in ("compute", "waiting", "exchange"))

    @property
    def _loss_scale(self) -> float:
        return self.state.loss_scale.value if self.scales_loss else 1.0

    def _compute_without_overflow(self, plan: Plan, requests: Callable[[], Requests]) -> RankStatus:
        loss_scale, status = copy.copy(self.state.loss_scale), self._compute(plan, requests)
        while self._has_overflowed(status) and self.state.loss_scale.back_off():
            status = self._compute(plan, requests)
        if not status.is_finite:
            # The scale was not the cause. Left low, it would let later gradients underflow.
            self.state.loss_scale = loss_scale
        return status

    def _compute(self, plan: Plan, requests: Callable[[], Requests]) -> RankStatus:
        exchange, cut = self.exchange, plan.division.cut
        split = SplitPass(exchange.group, cut) if cut else None
        exchange.allreduce.scale = self._loss_scale
        result, checksum, failure, start = NO_WORK, 0, None, time.perf_counter()
        try:
            with self.timer("data"):
                prepared = plan.prepared.result()
            with self.timer("compute"):
                early = exchange.hand_over if exchange.overlaps else None
                if split:
                    result = self.local.compute_split(split, self._loss_scale, prepared, early)
                else:
                    result = self.local.compute(plan.shard, self._loss_scale, prepared, early)
                exchange.hand_over(len(exchange.options.buckets))
                checksum = self.replicas.checksum()
        except Exception as error:
            failure = as_run_error(error)
        waited = split.partners.seconds if split else 0.0
        self.timer.move(waited, "compute", "waiting")
        seconds = time.perf_counter() - start - waited
        own = RankStatus(bool(failure), result.norm, checksum, seconds, requests(), result.sums)
        with self.timer("waiting"):
            if split:
                split.partners.leave()
            status = share_status(exchange.group, own)
        if status.failed.any() or not status.is_finite:
            exchange.abandon()
        if status.failed.any():
            exchange.group.raise_together(failure)
        return status

    def _update(self, plan: Plan, status: RankStatus) -> None:
        state, exchange = self.state, self.exchange
        with self.timer("exchange"):
            exchange.finish()
            self.replicas.align(status.checksum)
        with self.timer("optimizer"):
            exchange.allreduce.commit()
            norm = None
            if self.owner is not None:
                norm = self.owner.load_gradient()
            elif state.optimizer.uses_norm:
                norm = exchange.norm() if exchange.group.size > 1 else status.norm[0]
            self.capture.update(state.optimizer, state.prepare_update(self._loss_scale, norm))
            self.device.mark_step()
        if self.owner is not None:
            with self.timer("exchange"):
                self.owner.share_step()
            with self.timer("optimizer"):
                state.optimizer.take_step()
                self.device.mark_step()
        if self.device.is_accelerator:  # a CPU rank has no core to spare
            with self.timer("optimizer"):
                workers = self.device.worker("axes", self.spare_cores)
                state.optimizer.rule.search_ahead(workers)
        if self.scales_loss:
            state.loss_scale.note_good_step()
        state.progress.add_errors(status.sums.sum(axis=0), plan.counts)
        state.progress.skipped_in_a_row = 0

    def _has_overflowed(self, status: RankStatus) -> bool:
        """A finite loss with a gradient that is not: the step is repeated at a lower scale."""
        return bool(self.scales_loss and np.isfinite(status.sums).all() and not status.is_finite)

    def _skip(self, plan: Plan) -> None:
        group, progress = self.exchange.group, self.state.progress
        found = group.all_gather(group.each(lambda: self.local.culprits(plan.shard)))
        frames, cause = [frame for frames in found for frame in frames], "It comes from"
        if not frames:
            frames = [str(self.planner.dataset.origin(row)) for row in plan.division.batch]
            cause = "No frame causes it alone. The batch has"
        listed = "; ".join(frames[:MOST_FRAMES_NAMED]) + "; ..." * (len(frames) > MOST_FRAMES_NAMED)
        progress.skipped_steps += 1
        progress.skipped_in_a_row += 1
        if group.is_root:
            logger.warning(
                f"Epoch {progress.epoch + 1}, step {progress.step + 1} is skipped: its loss or "
                f"gradient is not finite. {cause} {listed}."
            )
        if progress.skipped_in_a_row >= min(
            MOST_SKIPS_IN_A_ROW, self.state.settings.steps_per_epoch
        ):
            raise divergence(f"{progress.skipped_in_a_row} steps in a row had no finite gradient")


def divergence(finding: str) -> Diverged:
    return Diverged(
        f"Training has diverged: {finding}. The last checkpoint is intact. Check any frames named "
        "above, or start again with a lower --lr or --no-use_amp."
    )
