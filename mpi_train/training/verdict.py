"""What a fine-tuning has gained and lost against its start, in the user's words."""

import math
from typing import Any

import numpy as np

from mpi_train.config.resolved import Settings
from mpi_train.data.dataset import Subset
from mpi_train.inference.evaluator import Predicted
from mpi_train.step.progress import Progress
from mpi_train.tables import Row
from mpi_train.training.trainee import IS_FITTED

SAFE_DRIFT = 0.030  # eV/Å. Below it, errors on other materials have grown by less than 10%.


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
