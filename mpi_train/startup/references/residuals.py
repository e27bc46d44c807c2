"""How far the starting model is from the labels, frame by frame."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.data.shards import split_into_micro_batches
from mpi_train.errors import InputError
from mpi_train.inference.evaluator import Evaluator, Predicted
from mpi_train.parallel.group import Group
from mpi_train.progress_bar import ProgressBar
from mpi_train.records import Floats, Integers

ATOMS_PER_RANK = 5_000  # of a round, which bounds the memory; a stop waits for its end


class Residuals(NamedTuple):
    """Label less prediction. They are 0 where there is no label."""

    energy: Floats  # [frames], eV/atom
    forces: Floats  # [frames], eV/Å, the RMS of the components

    @classmethod
    def joined(cls, parts: list["Residuals"]) -> "Residuals":
        nothing = cls(np.zeros(0), np.zeros(0))
        return cls(*map(np.concatenate, zip(nothing, *parts, strict=True)))


def residuals_of(subset: Subset, predicted: Predicted | None) -> Residuals:
    """Without predictions, the labels themselves."""
    data, rows = subset
    energy, forces = data.energy[rows], data.forces[data.atoms_of(rows)]
    if predicted is not None:
        require_finite(subset, predicted)
        energy, forces = energy - predicted.energy, forces - predicted.forces
    forces = forces * ~data.masked[data.atoms_of(rows), None]
    squares = np.bincount(data.owners(rows), np.square(forces).mean(axis=1), len(rows))
    has_energy, has_forces, _ = data.has_label[rows].T
    atoms = data.atom_count[rows]
    return Residuals(has_energy * energy / atoms, has_forces * np.sqrt(squares / atoms))


def measure_residuals(
    group: Group,
    evaluator: Evaluator | None,
    subset: Subset,
    kept_rows: Integers,
    between_rounds: Callable[[], None],
) -> tuple[Residuals, Predicted]:
    """The residuals, and the predictions for `kept_rows`, on the root alone. Collective."""
    data, rows = subset
    rounds = split_into_micro_batches(rows, data.atom_count[rows], ATOMS_PER_RANK * group.size)
    parts, kept = [], dict[int, Predicted]()
    is_shown = group.is_root and evaluator is not None
    with ProgressBar("Checking the labels", "frames", is_shown=is_shown, total=len(rows)) as bar:
        for part_rows in rounds:
            if bar.done:
                between_rounds()
            part = Subset(data, part_rows)
            predicted = evaluator.predict_together(group, part) if evaluator else None
            parts.append(group.on_root(partial(residuals_of, part, predicted)))
            if predicted is not None and group.is_root:
                kept |= _by_row(part, predicted, kept_rows)
            bar.advance(len(part_rows))
    in_order = [kept[row] for row in kept_rows.tolist()] if kept else []
    residuals = Residuals.joined([part for part in parts if part is not None])
    return residuals, Predicted.joined(in_order)


def _by_row(subset: Subset, predicted: Predicted, wanted: Integers) -> dict[int, Predicted]:
    data, rows = subset
    forces = np.split(predicted.forces, np.cumsum(data.atom_count[rows])[:-1])
    return {
        int(rows[n]): Predicted(predicted.energy[[n]], forces[n].copy(), predicted.stress[[n]])
        for n in np.flatnonzero(np.isin(rows, wanted))
    }


def require_finite(subset: Subset, predicted: Predicted) -> None:
    is_broken = ~np.isfinite(predicted.energy)
    if is_broken.any():
        raise InputError(
            f"{subset.dataset.origin(subset.rows[is_broken][0])}: the starting model predicts no "
            "finite energy for this structure. Check its geometry, and the model."
        )
