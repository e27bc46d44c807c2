"""Warnings of a run that has blown up, which clipping can keep finite and so hide."""

import numpy as np
from loguru import logger

from mpi_train.data.dataset import Subset
from mpi_train.training.progress import Progress
from mpi_train.training.splits import Splits

ALARMING_RISE = 4.0  # of the training loss, from one epoch to the next
SAME_AS_NO_FORCES = 1e-4  # relative difference between the force MAE and the labels' mean size
STRUCTURES_AT_ONCE = 4096


def warn_of_a_rise(row: dict[str, float], progress: Progress, epoch_name: str) -> None:
    """`row` is not yet in the history."""
    if not progress.history:
        return
    loss, before = row["train_loss"], progress.history[-1]["train_loss"]
    is_warming_anew = progress.raised_at_step and row["lr"] > progress.history[-1]["lr"]
    if 0 < ALARMING_RISE * before < loss and not is_warming_anew:
        logger.warning(
            f"The training loss rose {loss / before:,.0f} times in {epoch_name}. The best model "
            "so far is kept. If the loss stays high, start again with half the --lr."
        )


def warn_of_a_collapse(row: dict[str, float], splits: Splits, epoch_name: str) -> None:
    """Too large a step can shut the readout's gate, and then no gradient reopens it."""
    name, subset = ("train", splits.train) if splits.valid is None else ("valid", splits.valid)
    error = row.get(f"{name}_mae_f")
    if error and abs(_mean_force(subset) / error - 1) < SAME_AS_NO_FORCES:
        logger.warning(
            f"The model predicts no forces after {epoch_name}, and is unlikely to recover. "
            "Start again with half the --lr."
        )


def _mean_force(subset: Subset) -> float:
    """Of the labels' absolute components, in eV/Å."""
    dataset, rows = subset.dataset, subset.having("forces")
    parts = np.split(rows, range(STRUCTURES_AT_ONCE, len(rows), STRUCTURES_AT_ONCE))
    total = sum(np.abs(dataset.forces[dataset.atoms_of(part)]).sum() for part in parts)
    return float(total / max(3 * dataset.atom_count[rows].sum(), 1))
