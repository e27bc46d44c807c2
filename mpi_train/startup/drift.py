"""How far a fine-tuning has moved the predictions for other materials. It needs no labels."""

from typing import NamedTuple

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.inference.evaluator import Evaluator, Predicted
from mpi_train.parallel.group import Group
from mpi_train.records import Floats
from mpi_train.startup.general_structures import CHECKED, generated

CHECKED_STRUCTURES = 32
# eV/Å, which a fine-tuning aims at. Errors on other materials have then grown by about 10%.
SAFE_DRIFT = 0.030


class Drift(NamedTuple):
    """Medians over the structures, since a few of the generated ones have extreme forces."""

    forces: float  # eV/Å
    part_of_forces: float
    energy: float  # eV/atom

    @property
    def message(self) -> str:
        return (
            f"Drift from the starting model, on {CHECKED_STRUCTURES} generated structures of other "
            f"materials: typically {1e3 * self.forces:.1f} meV/Å, which is "
            f"{self.part_of_forces:.1%} of their forces, and {1e3 * self.energy:.1f} meV/atom "
            "apart from the reference energies."
        )


class DriftProbe(NamedTuple):
    frames: Subset
    before: Predicted

    @classmethod
    def of_start(cls, group: Group, start: Evaluator) -> "DriftProbe":
        """Collective."""
        frames = generated(group, start.model, CHECKED_STRUCTURES, CHECKED)
        return cls(frames, group.broadcast(start.predict_together(group, frames)))

    def measure(self, group: Group, evaluator: Evaluator, speeds: Floats | None = None) -> Drift:
        """Of the evaluator's present weights. Collective."""
        after = evaluator.predict_together(group, self.frames, speeds)
        return group.from_root(lambda: self._drift_to(after))

    def _drift_to(self, after: Predicted) -> Drift:
        (data, rows), before = self.frames, self.before
        atoms = data.atom_count[rows]

        def typical(forces: Floats) -> float:
            per_frame = np.bincount(data.owners(rows), np.abs(forces).mean(axis=1)) / atoms
            return float(np.median(np.nan_to_num(per_frame, nan=np.inf)))

        forces, size = typical(after.forces - before.forces), typical(before.forces)
        energy = float(np.median(np.abs(after.energy - before.energy) / atoms))
        return Drift(forces, forces / size if size else 0.0, energy)
