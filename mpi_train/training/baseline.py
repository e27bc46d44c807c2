"""The starting model as a yardstick: what a fine-tuning has gained and lost against it."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.inference.evaluator import Evaluator
from mpi_train.session import Session
from mpi_train.startup.drift import DriftProbe
from mpi_train.startup.sample import split_replay
from mpi_train.startup.splits import Splits
from mpi_train.step.progress import Progress
from mpi_train.step.state import TrainingState
from mpi_train.tables import Row, error_table, errors_by_set
from mpi_train.training.epochs import scoring_loss
from mpi_train.training.trainee import IS_FITTED, Best


class Baseline:
    """The start's errors and predictions, to compare a run with. All methods are collective."""

    def __init__(
        self,
        session: Session,
        state: TrainingState,
        evaluator: Evaluator,
        splits: Splits,
        from_scratch: bool,
    ) -> None:
        """The evaluator's model has the start's weights."""
        self.world, self.state, self.evaluator = session.world, state, evaluator
        self.splits, self.stop = splits, session.stop
        self.drift = None if from_scratch else DriftProbe.of_start(self.world, evaluator)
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
        assert self.drift is not None
        with best.in_place():
            drift = self.drift.measure(self.world, self.evaluator)
        message = drift.message
        if self.state.model.record.types:  # it knows no others
            message = message.replace("of other materials", "of its elements")
        logger.info(message)
        return {"start": start or None, "drift": drift._asdict() | {"message": message}}

    def start_in_place(self) -> contextlib.AbstractContextManager[None]:
        return self.state.predicting_with(self.state.start_weights, self._start_references)

    def _errors(self, sets: dict[str, Subset | None]) -> Row:
        loss, between, row = scoring_loss(self.state.settings), self.stop.raise_if_signalled, Row()
        for name, frames in sets.items():
            if frames is not None:
                with self.start_in_place():
                    errors = self.evaluator.score(self.world, frames, loss, between)
                row |= {f"{name}_{key}": value for key, value in errors.items()}
        return row

    def _labelled(self, frames: Subset) -> Subset:
        """With the start's energies, since theirs may be another code's. They keep their forces."""
        data = frames.dataset.select(frames.rows)
        with self.start_in_place():
            found = self.evaluator.predict_together(self.world, Subset.whole(data))
        found = self.world.broadcast(found)
        has_forces, has_stress = data.has_force_label(np.arange(len(data))), data.has_label[:, 2]
        labelled = dataclasses.replace(
            data,
            energy=found.energy,
            forces=np.where(has_forces[:, None], data.forces, found.forces),
            has_label=np.column_stack([np.ones((len(data), 2), bool), has_stress]),
        )
        return Subset.whole(labelled)


def warning_of_no_gain(saved: Row | None, progress: Progress) -> list[str]:
    """A warning if the model with the row `saved` is no better than the start."""
    if not saved or not progress.start:
        return []
    is_worse = saved.get("valid_loss", 0) > progress.start.get("valid_loss", math.inf)
    if saved.get(IS_FITTED) and (is_worse or not saved["epoch"]):  # as release 0.2 saved it
        return [
            "best_model.pth was fitted to the isolated atoms after it was chosen, and may be worse "
            "than the starting model. To get the model that was chosen, delete the file and repeat "
            "the command."
        ]
    if saved["epoch"]:
        return []
    data = "validation" if "valid_loss" in progress.start else "training"
    return [
        f"No epoch has beaten the starting model on the {data} data, so best_model.pth has the "
        "starting model's weights."
    ]
