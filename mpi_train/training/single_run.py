"""One model, trained by all ranks."""

from collections.abc import Callable, Iterable

from mpi_train.console import logger
from mpi_train.errors import RunError
from mpi_train.optim.schedule import epochs_before_decay
from mpi_train.run_folder.checkpoints import Snapshot
from mpi_train.training.length import reconsider_length
from mpi_train.training.setup import Setup
from mpi_train.training.trainee import Best, Pause, Position, Records, epoch_name


class SingleRun:
    """The Trainee of a run without a population."""

    def __init__(self, setup: Setup, saved: Snapshot | None) -> None:
        """Goes on from `saved`, if there is one. Collective."""
        self.setup, self.state, self.ranks = setup, setup.state, setup.session.world
        if saved is not None:
            self.ranks.each(lambda: self._restore(saved))
        self._epochs = setup.epochs_on(self.ranks)

    def _restore(self, saved: Snapshot) -> None:
        self.state.restore(saved)
        self.state.restore_host(saved["hosts"], self.ranks)
        self.state.progress.plan_for(self.state.settings)

    @property
    def position(self) -> Position:
        progress = self.state.progress
        return Position(
            progress.epoch,
            f"{progress.epoch} epochs and {progress.step} steps",
            has_begun=bool(self.state.steps_taken),
            is_finished=progress.is_finished(self.state.settings),
            is_skipping=bool(progress.skipped_in_a_row),
        )

    def best(self) -> Best:
        state = self.state
        name = epoch_name(state.progress.best_epoch)
        return Best(name, state.progress, lambda: state.flat.replaced_by(state.best_weights))

    def records(self) -> Records:
        return Records()

    def advance(self, wants_save: Callable[[], bool]) -> Pause:
        has_closed_epoch = self._epochs.finish_epoch(wants_save)
        if has_closed_epoch:
            self._plan_on()
        return Pause(has_closed_epoch, wants_save=not has_closed_epoch)

    def _plan_on(self) -> None:
        progress, settings = self.state.progress, self.state.settings
        progress.planned_epochs = planned = reconsider_length(progress, settings)
        is_due = progress.epoch == epochs_before_decay(planned) < planned
        # Where the last epochs did harm, only the validation frames can tell which model to keep.
        is_safe = progress.best_epoch == progress.epoch and not progress.held_out_until
        if settings.takes_held_out and self.setup.splits.valid and is_due and is_safe:
            progress.held_out_until = progress.epoch
            logger.info("From here on, the validation frames are trained on too.")

    def snapshot(self) -> Snapshot | None:
        hosts, rule = self.state.gather(self.ranks)
        return self.ranks.on_root(lambda: self.state.snapshot(hosts, rule))

    def snapshot_alone(self) -> Snapshot:
        return self.state.snapshot(hosts=[])

    def member_models(self, snapshot: Snapshot) -> Iterable[tuple[int, Snapshot, bool]]:
        return ()

    def recover(self) -> None:
        """Survivors may be a step apart, so all take the state of the one that is furthest."""
        world, state = self.ranks, self.state
        if world.any(state.owners is not None):  # in an MPI that did not say it tolerates faults
            raise RunError("Ranks were lost. The same command continues from the last checkpoint.")
        positions = world.all_gather((state.steps_taken, state.progress.epoch))
        source = positions.index(max(positions))
        own = self.snapshot_alone() if world.rank == source else None
        state.restore(world.broadcast_tensors(own, source))
        self._epochs = self.setup.epochs_on(world)
