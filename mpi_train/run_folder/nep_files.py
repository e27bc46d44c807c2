"""The text of the files that GPUMD's `nep` writes, with its columns, units and signs."""

from typing import Any

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.inference.evaluator import Predicted
from mpi_train.records import GPA_PER_EV_A3, SIX_COMPONENTS, Flags, Floats

LOSS_FILE = "loss.out"
QUANTITIES = ("energy", "force", "virial", "stress")
NEP_SET_NAMES = {"train": "train", "valid": "test"}
NO_LABEL = -1e6


def prediction_files(set_name: str) -> list[str]:
    """The names of a set's files, in the order of QUANTITIES."""
    return [f"{quantity}_{NEP_SET_NAMES[set_name]}.out" for quantity in QUANTITIES]


def loss_line(row: dict[str, Any]) -> str:
    """From a row of the history. The loss has no L1 or L2 term, and an absent error is 0."""
    errors = [row.get(f"{name}_rmse_{letter}", 0) for name in NEP_SET_NAMES for letter in "efv"]
    numbers = (row.get("train_loss", 0), 0, 0, *errors)
    return (
        f"{row['epoch']:<7d}" + "".join(f" {number:<12.6g}" for number in numbers).rstrip() + "\n"
    )


def prediction_lines(subset: Subset, predicted: Predicted) -> list[bytes]:
    """For each of QUANTITIES, rows of predictions followed by labels."""
    data, rows = subset
    atoms = data.atom_count[rows][:, None]
    has_energy, _, has_stress = data.has_label[rows].T
    energies = [energy[:, None] / atoms for energy in (predicted.energy, data.energy[rows])]
    forces = [predicted.forces, data.forces[data.atoms_of(rows)]]
    # NEP counts compression as positive, in the stress files too. Adding 0 turns -0 into 0.
    pressures = [
        0.0 - stress.reshape(-1, 9)[:, SIX_COMPONENTS]
        for stress in (predicted.stress, data.stress[rows])
    ]
    volume_per_atom = np.abs(np.linalg.det(data.cell[rows]))[:, None] / atoms
    return [
        _lines(energies, has_energy, "%.10g"),  # all-electron energies need the digits
        _lines(forces, data.has_force_label(rows)),
        _lines([pressure * volume_per_atom for pressure in pressures], has_stress),
        _lines([pressure * GPA_PER_EV_A3 for pressure in pressures], has_stress),
    ]


def _lines(pair: list[Floats], has_label: Flags, number: str = "%g") -> bytes:
    predicted, labels = pair
    table = np.hstack([predicted, np.where(has_label[:, None], labels, NO_LABEL)])
    line = " ".join([number] * table.shape[1]) + "\n"
    return (line * len(table) % tuple(table.ravel().tolist())).encode()
