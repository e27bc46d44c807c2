"""The starting model as a yardstick: what a fine-tuning has gained and lost against it."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.inference.evaluator import Evaluator, Predicted
from mpi_train.parallel.world import World
from mpi_train.startup.general_structures import CHECKED, generated
from mpi_train.startup.sample import split_replay
from mpi_train.startup.splits import Splits
from mpi_train.step.progress import Progress
from mpi_train.step.state import TrainingState
from mpi_train.stop_signals import StopRequest
from mpi_train.tables import Row, error_table, errors_by_set
from mpi_train.training.epochs import scoring_loss
from mpi_train.training.trainee import IS_FITTED, Best

CHECKED_STRUCTURES = 32
SAFE_DRIFT = 0.030  # eV/Å. Below it, errors on other materials have grown by less than 10%.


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
        before = self.predict_start(frames)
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

    def _start_in_place(self) -> contextlib.AbstractContextManager[None]:
        return self.state.predicting_with(self.state.start_weights, self._start_references)

    def _predict(self, frames: Subset) -> Predicted:
        return self.world.broadcast(self.evaluator.predict_together(self.world, frames))

    def _errors(self, sets: dict[str, Subset | None]) -> Row:
        loss, between, row = scoring_loss(self.state.settings), self.stop.raise_if_signalled, Row()
        for name, frames in sets.items():
            if frames is not None:
                with self._start_in_place():
                    errors = self.evaluator.score(self.world, frames, loss, between)
                row |= {f"{name}_{key}": value for key, value in errors.items()}
        return row

    def _labelled(self, frames: Subset) -> Subset:
        """With the start's energies, since theirs may be another code's. They keep their forces."""
        data = frames.dataset.select(frames.rows)
        found = self.predict_start(Subset.whole(data))
        has_forces, has_stress = data.has_force_label(np.arange(len(data))), data.has_label[:, 2]
        labelled = dataclasses.replace(
            data,
            energy=found.energy,
            forces=np.where(has_forces[:, None], data.forces, found.forces),
            has_label=np.column_stack([np.ones((len(data), 2), bool), has_stress]),
        )
        return Subset.whole(labelled)


def verdict(saved: Row | None, progress: Progress, settings: Settings) -> list[str]:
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
        "starting model's weights. Check the report's worst frames for bad labels. Then try a new "
        f"run with --lr {settings.lr / 4:.2g}, or with more data. The start may already be as good "
        "as this data can make it."
    ]


def drift_warning(drift: dict[str, Any]) -> str | None:
    if drift["forces"] <= SAFE_DRIFT:
        return None
    return (
        f"The model has drifted from its start by {1e3 * drift['forces']:.0f} meV/Å on other "
        f"materials, and up to {1e3 * SAFE_DRIFT:.0f} is safe. Use it only for structures like "
        "your data. If others matter, start a new run with fewer --epochs, a lower --lr, or such "
        "structures in --replay_data_path."
    )


def drift_between(frames: Subset, before: Predicted, after: Predicted) -> dict[str, Any]:
    """Medians over the structures, since a few of the generated ones have extreme forces."""
    data, rows = frames
    atoms = data.atom_count[rows]

    def typical(forces: np.ndarray) -> float:
        per_frame = np.bincount(data.owners(rows), np.abs(forces).mean(axis=1)) / atoms
        return float(np.median(np.nan_to_num(per_frame, nan=np.inf)))

    forces, size = typical(after.forces - before.forces), typical(before.forces)
    energy = float(np.median(np.abs(after.energy - before.energy) / atoms))
    part = forces / size if size else 0.0
    message = (
        f"Drift from the starting model, on {len(rows)} generated structures of other materials: "
        f"typically {1e3 * forces:.1f} meV/Å, which is {part:.1%} of their forces, and "
        f"{1e3 * energy:.1f} meV/atom apart from the reference energies."
    )
    return {"forces": forces, "part_of_forces": part, "energy": energy, "message": message}
