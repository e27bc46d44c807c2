"""The starting model as a yardstick: its errors on the run's data, and how far a run drifts."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.inference.evaluator import Evaluator, Predicted
from mpi_train.parallel.world import World
from mpi_train.startup.general_structures import CHECKED, generated
from mpi_train.startup.sample import split_replay
from mpi_train.startup.splits import Splits
from mpi_train.step.state import TrainingState
from mpi_train.stop_signals import StopRequest
from mpi_train.tables import Row, error_table, errors_by_set
from mpi_train.training.epochs import scoring_loss
from mpi_train.training.trainee import Best
from mpi_train.training.verdict import drift_between, drift_warning

CHECKED_STRUCTURES = 32


class Baseline:
    """The start's errors and predictions, to compare a run with. All methods are collective."""

    def __init__(
        self,
        world: World,
        state: TrainingState,
        evaluator: Evaluator,
        splits: Splits,
        stop: StopRequest,
    ) -> None:
        self.world, self.state, self.evaluator = world, state, evaluator
        self.splits, self.stop = splits, stop
        self._start_references = state.model.reference_energies.copy()
        self.replay_check = None
        if splits.replay is not None:
            self.replay_check = self._labelled(split_replay(splits.replay)[1])

    def start_row(self) -> Row:
        """Epoch 0, on the frames that choose the best model."""
        splits = self.splits
        sets = {"valid": splits.valid} if splits.valid else {"train": splits.train}
        row = {"epoch": 0} | self._errors(sets | {"replay": self.replay_check})
        logger.info(f"The starting model's errors:\n{error_table(errors_by_set(row))}")
        return row

    def comparison(self, best: Best) -> dict[str, Any]:
        """The summary's "start", with the test data's errors too, and the "drift" of `best`."""
        start = best.progress.start | self._errors({"test": self.splits.test})
        model = self.evaluator.model
        frames = generated(self.world, model, CHECKED_STRUCTURES, CHECKED)
        with self._start_in_place():
            before = self._predict(frames)
        with best.in_place():
            after = self._predict(frames)
        drift = drift_between(frames, before, after)
        logger.info(drift["message"])
        if warning := drift_warning(drift):
            logger.warning(warning)
        return {"start": start or None, "drift": drift}

    def predict_start(self, frames: Subset) -> Predicted:
        with self._start_in_place():
            return self._predict(frames)

    @contextlib.contextmanager
    def _start_in_place(self) -> Iterator[None]:
        """A committee's members have reference energies of their own, too."""
        references = self.state.model.reference_energies  # in place: batches are built from it
        own, references[:] = references.copy(), self._start_references
        try:
            with self.state.flat.replaced_by(self.state.start_weights):
                yield
        finally:
            references[:] = own

    def _predict(self, frames: Subset) -> Predicted:
        return self.world.broadcast(self.evaluator.predict_together(self.world, frames))

    def _errors(self, sets: dict[str, Subset | None]) -> Row:
        loss, speeds, row = scoring_loss(self.state.settings), np.ones(self.world.size), Row()
        for name, frames in sets.items():
            if frames is not None:
                with self._start_in_place():
                    errors = self.evaluator.score(
                        self.world, frames, loss, speeds, self.stop.raise_if_signalled
                    )
                row |= {f"{name}_{key}": value for key, value in errors.items()}
        return row

    def _labelled(self, frames: Subset) -> Subset:
        """With the start's energies, since theirs may be another code's. They keep their forces."""
        data = frames.dataset.select(frames.rows)
        with self._start_in_place():
            found = self._predict(Subset.whole(data))
        has_forces, has_stress = data.has_force_label(np.arange(len(data))), data.has_label[:, 2]
        labelled = dataclasses.replace(
            data,
            energy=found.energy,
            forces=np.where(has_forces[:, None], data.forces, found.forces),
            has_label=np.column_stack([np.ones((len(data), 2), bool), has_stress]),
        )
        return Subset.whole(labelled)
