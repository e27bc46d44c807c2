"""What a fine-tuning has gained and lost against its start, in the user's words."""

from typing import Any

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.data.dataset import Subset
from mpi_train.evaluation.evaluator import Predicted
from mpi_train.step.progress import Progress


def verdict(progress: Progress, settings: Settings) -> list[str]:
    """A warning if the start is still the best model, and otherwise nothing."""
    if progress.best_epoch or not progress.best_row:
        return []
    data = "validation" if "valid_loss" in progress.start else "training"
    return [
        f"No epoch has beaten the starting model on the {data} data, so best_model.pth has the "
        "starting model's weights. Check the report's worst frames for bad labels. Then try a new "
        f"run with --lr {settings.lr / 4:.2g}, or with more data. The start may already be as good "
        "as this data can make it."
    ]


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
