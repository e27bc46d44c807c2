"""Signs of a run that has diverged, which clipping can keep finite and so hide."""

import numpy as np

from mpi_train.console import logger
from mpi_train.data.dataset import Subset
from mpi_train.errors import Diverged
from mpi_train.inference.evaluator import Evaluator
from mpi_train.records import Floats, Integers
from mpi_train.startup.splits import Splits
from mpi_train.step.progress import Progress

ALARMING_RISE = 4.0  # of the training loss, from one epoch to the next
# The predicted forces' size over the labels'. Below the second, a model may still recover.
NO_FORCES, HARDLY_ANY_FORCES = 1e-4, 1e-2
SMALLEST_FORCE = 0.01  # eV/Å. A frame with less may have none by symmetry, but for noise.
TRIED_FRAMES = 6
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


def require_no_collapse(
    row: dict[str, float], splits: Splits, evaluator: Evaluator, epoch_name: str
) -> None:
    """Too large a step can shut the readout's gate, and then no gradient reopens it.

    On one rank, while the evaluator's model has the weights that would be saved.
    """
    name, subset = ("train", splits.train) if splits.valid is None else ("valid", splits.valid)
    data, rows = subset.dataset, subset.having("forces")
    if not len(rows) or f"{name}_mae_f" not in row:
        return
    sizes = _force_sizes(subset, rows)
    error, unlearned = row[f"{name}_mae_f"], np.average(sizes, weights=data.atom_count[rows])
    # The training error is a mean over the epoch, in which the collapse may have come late.
    is_suspect = error > unlearned / 2 if name == "train" else abs(error - unlearned) < error / 20
    telling = np.flatnonzero(sizes > SMALLEST_FORCE)
    if not is_suspect or not len(telling):
        return
    tried = telling[:: -(-len(telling) // TRIED_FRAMES)]
    predicted = np.abs(evaluator.predict(Subset(data, rows[tried])).forces).mean()
    part = predicted / np.median(sizes[tried])
    if part < NO_FORCES:
        raise Diverged(
            f"Training has collapsed: the model predicts no forces after {epoch_name}. Start "
            "again with --overwrite and a lower --lr, such as a quarter."
        )
    if part < HARDLY_ANY_FORCES:
        logger.warning(
            f"The model predicts hardly any forces after {epoch_name}. If that lasts, start again "
            "with half the --lr."
        )


def _force_sizes(subset: Subset, rows: Integers) -> Floats:
    """[rows]: the mean of the labels' absolute components, in eV/Å."""
    data = subset.dataset
    sums = [
        np.bincount(data.owners(part), np.abs(data.forces[data.atoms_of(part)]).mean(axis=1))
        for part in np.split(rows, range(STRUCTURES_AT_ONCE, len(rows), STRUCTURES_AT_ONCE))
    ]
    return np.concatenate(sums) / data.atom_count[rows]
