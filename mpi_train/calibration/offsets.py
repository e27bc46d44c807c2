"""Constant offsets between the energies of files, as different DFT codes or settings give them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpi_train.calibration.compositions import Compositions, formula_of
from mpi_train.config.accept import Doubts
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.errors import InputError
from mpi_train.records import Floats, Integers

LEAST_OFFSET = 0.08  # eV/atom
CLEAR = 4.0  # an offset over the scatter within the files
FEWEST_FRAMES, MOST_FRAMES = 3, 16  # of one composition in one file, to compare its structures
MOST_COMPARED = 4  # the largest files, with which each other one is compared
DISTANCES = np.arange(0.75, 4.6, 0.25)  # Å
OFFSET_MEND = "Use one code with one set of settings, or pass --offset_per_file."


class Errors(NamedTuple):
    """Frames whose energies are used, with their labels less the start's predictions."""

    frames: Subset
    per_atom: Floats  # [frames], eV/atom


def groups_of(data: Dataset) -> Integers:
    """[structures]: the first row of its level of theory or, where none is stated, of its file."""
    keys = np.where(data.level >= 0, -1 - data.level, data.place[:, 0])
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def shifted_energies(data: Dataset, offsets: list[tuple[int, int, float]]) -> Floats:
    """[structures]. An offset is a group, an atomic number, and the eV per atom to subtract."""
    groups, inverse = np.unique(groups_of(data), return_inverse=True)
    table = np.zeros((len(groups), int(data.numbers.max()) + 1))
    for group, number, value in offsets:
        if number < table.shape[1]:
            table[np.searchsorted(groups, group), number] = value
    of_atoms = table[np.repeat(inverse, data.atom_count), data.numbers]
    return data.energy - np.add.reduceat(of_atoms, data.atom_start[:-1]) * data.has_label[:, 0]


def fit_offsets(errors: Errors, size: int) -> tuple[dict[int, Floats], Floats]:
    """[size] by group, in eV, and the reference change [size] that all groups then share.

    The largest group stays as it is. The others move only where their compositions overlap with
    it, since the reference energies take up the rest.
    """
    groups = list(_groups(errors, size))
    if sum(frames == 1 for _, frames, _, _ in groups) > max(1, len(errors.per_atom) / 2):
        raise InputError(
            "--offset_per_file would fit the energies away, as most files have one frame. Join the "
            "files of each DFT setting into one."
        )
    normal, right, offsets = 1e-9 * np.eye(size), np.zeros(size), dict[int, Floats]()
    for group, _, fractions, medians in sorted(groups, key=lambda each: -each[1]):
        own, own_right = fractions.T @ fractions, fractions.T @ medians
        offsets[group] = np.zeros(size)
        if len(offsets) > 1:
            joint = np.block([[normal + own, own], [own, own + 1e-5 * np.eye(size)]])
            offsets[group] = np.linalg.solve(joint, [*(right + own_right), *own_right])[size:]
        normal, right = normal + own, right + own_right - own @ offsets[group]
    return offsets, np.linalg.solve(normal, right).astype(np.float64)


def nearest_offsets(
    errors: Errors, offsets: dict[int, Floats], shared: Floats
) -> dict[int, Floats]:
    """For validation files: the training offset that suits each. Their own would flatter them."""
    table = np.array(list(offsets.values()))
    return {
        group: table[np.abs((table + shared) @ fractions.T - medians).mean(axis=1).argmin()]
        for group, _, fractions, medians in _groups(errors, len(shared))
    }


def _groups(errors: Errors, size: int) -> Iterator[tuple[int, int, Floats, Floats]]:
    """Each with its count of frames, its compositions' fractions and their median errors."""
    groups = groups_of(errors.frames.dataset)[errors.frames.rows]
    compositions = Compositions.of(errors.frames, size)
    for group in np.unique(groups).tolist():
        is_own = groups == group
        own = compositions.select(is_own)
        yield group, int(is_own.sum()), own.fractions, own.medians(errors.per_atom[is_own])


def check_offsets(sets: list[Errors], size: int, doubts: Doubts) -> None:
    """Only like structures are compared, since a model's error differs from phase to phase."""
    batches: dict[str, list[Errors]] = {}  # by formula, one for each file
    for (data, rows), per_atom in sets:
        counts, of_frame = Compositions.of(Subset(data, rows), size)
        keys = data.place[rows, 0] * len(counts) + of_frame
        order = np.argsort(keys, kind="stable")
        for own in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            if len(own) >= FEWEST_FRAMES:
                batch = Errors(Subset(data, rows[own]), per_atom[own])
                batches.setdefault(formula_of(counts[of_frame[own[0]]]), []).append(batch)
    for formula, alike in batches.items():
        alike.sort(key=lambda batch: -len(batch.per_atom))
        for index, batch in enumerate(alike):
            for larger in alike[: min(index, MOST_COMPARED)]:
                if offset := _offset(batch, larger):
                    one, other = (
                        b.frames.dataset.origin(b.frames.rows[0]) for b in (batch, larger)
                    )
                    cause = (
                        f"The energies of {one.path} lie {offset:+.3g} eV/atom from those of like "
                        f"{formula} structures in {other.path}, as with another DFT code."
                    )
                    return doubts.refuse("energy_offsets", cause, OFFSET_MEND)


def _offset(batch: Errors, other: Errors) -> float:
    """eV/atom, and 0 unless it is clear."""
    low, middle, high = np.transpose(
        [np.percentile(b.per_atom, [10, 50, 90]) for b in (batch, other)]
    )
    offset, scatter = middle[0] - middle[1], (high - low).max() / 2.56
    # A few frames can lie close together by chance.
    margin = CLEAR * (1 + 2 / min(len(batch.per_atom), len(other.per_atom)))
    if abs(offset) < max(LEAST_OFFSET, margin * scatter):
        return 0.0
    one, two = _descriptors(batch.frames), _descriptors(other.frames)
    spread = max(np.sqrt(each.var(axis=0).sum()) for each in (one, two))
    is_like = np.linalg.norm(one.mean(axis=0) - two.mean(axis=0)) <= 1.5 * spread + 1e-3
    return float(offset) if is_like else 0.0


def _descriptors(frames: Subset) -> Floats:
    """[frames, 2 DISTANCES]: smoothed counts of all neighbours, and of the like ones."""
    data, found = frames.dataset, []
    for row in frames.rows[:: -(-len(frames.rows) // MOST_FRAMES)]:
        one = data.select(np.array([row]))
        centre = np.repeat(np.arange(len(one.numbers)), one.degree)
        vector = one.positions[one.neighbour] - one.positions[centre] + one.shift @ one.cell[0]
        distance = np.linalg.norm(vector, axis=1, keepdims=True)
        counts = np.exp(-np.square((distance - DISTANCES) / 0.25)) / distance**2 / len(one.numbers)
        is_same = one.numbers[centre] == one.numbers[one.neighbour]
        found.append([*counts.sum(axis=0), *counts[is_same].sum(axis=0)])
    return np.array(found)
