"""What the training loop and the run folder's writer need of a single run or a population."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from mpi_train.parallel.world import World
from mpi_train.run_folder.checkpoints import Snapshot
from mpi_train.step.progress import Progress
from mpi_train.tables import Row

IS_FITTED = "fitted_to_isolated_atoms"  # in the row of such a model
# Collective. Within it, the evaluator's model has certain weights on every rank.
InPlace = Callable[[], contextlib.AbstractContextManager[None]]


class Best(NamedTuple):
    """The model to report on. Only rank 0's name and row count."""

    name: str  # changes with the model, and follows the words "the model of"
    progress: Progress  # of the run or the member that has the model
    in_place: InPlace
    changes: Row | None = None  # to its epoch's row, by the fit to the isolated atoms

    @property
    def row(self) -> dict[str, Any]:
        return self.progress.best_row | (self.changes or {})


def epoch_name(epoch: int) -> str:
    return f"epoch {epoch}" if epoch else "epoch 0, the start"


class Pause(NamedTuple):
    """Why training has paused. All ranks have the same."""

    has_closed_epoch: bool
    wants_save: bool = False
    stop_reason: str | None = None


class Position(NamedTuple):
    epoch: int  # that all members have finished
    in_words: str
    has_begun: bool
    is_finished: bool
    is_skipping: bool  # steps without a finite gradient; such a state is not saved by choice


class Records(NamedTuple):
    """What a population adds to the run folder."""

    histories: Sequence[list[Row]] = ()  # by member
    tables: Sequence[tuple[str, list[Row]]] = ()  # with their files' names
    summary: Sequence[tuple[str, Any]] = ()


class Trainee(Protocol):
    @property
    def ranks(self) -> World:
        """Those that take their steps together with this one."""

    @property
    def position(self) -> Position: ...

    def best(self) -> Best: ...

    def records(self) -> Records: ...

    def advance(self, wants_save: Callable[[], bool]) -> Pause:
        """Trains to the end of an epoch, or until a rank wants to save or to stop. Collective."""

    def snapshot(self) -> Snapshot | None:
        """A checkpoint's state, on rank 0. Collective."""

    def snapshot_alone(self) -> Snapshot | None:
        """The best model's, if this rank can tell it without the others."""

    def member_models(self, snapshot: Snapshot) -> Iterable[tuple[int, Snapshot, bool]]:
        """Each member that has models, and whether its best_model.pth is its best epoch's."""

    def recover(self) -> None:
        """Goes on after ranks were lost. Collective, among those that are left."""
