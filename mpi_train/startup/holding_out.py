"""Which frames of the training files are kept out of training."""

import numpy as np

from mpi_train.config.train import TrainConfig
from mpi_train.data.dataset import Subset
from mpi_train.errors import InputError
from mpi_train.records import Integers
from mpi_train.startup.frame_list import TRAINING, UNUSED, VALIDATION


def also_held_out(train: Subset, held_out: list[Subset]) -> Integers:
    """The rows of `train` that validation or test files have too.

    None for a set that has them all, since the same file is then given twice on purpose.
    """
    fingerprints, is_held = train.dataset.fingerprint[train.rows], np.zeros(len(train.rows), bool)
    for data, rows in held_out:
        with_these = is_held | np.isin(fingerprints, data.fingerprint[rows])
        is_held = is_held if with_these.all() else with_these
    return train.rows[is_held]


def draw_uses(
    labelled: dict[str, Subset], held_out: Integers, config: TrainConfig, keeps_elements: bool
) -> dict[str, Integers]:
    """By option, a FrameList's `use`. `held_out` are the rows that `also_held_out` gives."""
    uses = {name: np.full(len(data), UNUSED) for name, (data, _) in labelled.items()}
    if valid := labelled.get("valid_data_path"):
        uses["valid_data_path"][valid.rows] = VALIDATION
    data, rows = labelled["train_data_path"]
    train = Subset(data, np.setdiff1d(rows, held_out))
    if config.valid_fraction:
        train, drawn = split_at_random(train, config.valid_fraction, config.seed, keeps_elements)
        uses["train_data_path"][drawn.rows] = VALIDATION
    uses["train_data_path"][train.rows] = TRAINING
    return uses


def split_at_random(
    subset: Subset, fraction: float, seed: int, keeps_elements: bool
) -> tuple[Subset, Subset]:
    """Training and validation frames. With `keeps_elements`, the former have every element."""
    count = max(1, round(fraction * len(subset.rows)))
    if count >= len(subset.rows):
        raise InputError(
            f"--valid_fraction {fraction} leaves none of the {len(subset.rows)} frames to train on."
        )
    # RandomState, unlike Generator, gives the same order in every version of NumPy.
    order = np.random.RandomState(seed).permutation(subset.rows)
    held = np.sort(_dispensable(subset, order, count) if keeps_elements else order[:count])
    return Subset(subset.dataset, np.setdiff1d(order, held)), Subset(subset.dataset, held)


def _dispensable(subset: Subset, order: Integers, count: int) -> Integers:
    """The first rows of `order` whose elements other frames have too."""
    data, held = subset.dataset, list[int]()
    atoms_left = np.bincount(data.numbers[data.atoms_of(order)])  # by atomic number
    for row in order.tolist():
        numbers = data.numbers[data.atom_start[row] : data.atom_start[row + 1]]
        rest = atoms_left - np.bincount(numbers, minlength=len(atoms_left))
        if rest[numbers].all():
            held.append(row)
            atoms_left = rest
        if len(held) == count:
            break
    if not held:
        raise InputError(
            "--valid_fraction can hold out no frame, as each has an element that no other has. "
            "Add frames, or give --valid_data_path instead."
        )
    return np.array(held)
