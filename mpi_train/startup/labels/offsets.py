"""Constant offsets between the energies of files, as different DFT codes or settings give them.

Each file is compared with the larger ones, by the structures that are alike in both.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import chdtrc, chdtri

from mpi_train.config.accept import Doubts
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.summary import symbols
from mpi_train.errors import InputError
from mpi_train.records import Flags, Floats, Integers
from mpi_train.startup.labels.likeness import VARIATION, Described, Gap, features_of, gap_between
from mpi_train.startup.references.compositions import (
    ROUNDING,
    Compositions,
    least_squares,
    open_directions,
)
from mpi_train.startup.references.residuals import Residuals, residuals_of

LEAST_OFFSET = 0.08  # eV/atom
LEAST_ERROR = 0.01  # eV/atom, of one frame
CLEAR = 5.0  # an offset over its uncertainty
LARGEST_UNCERTAINTY = 0.15  # eV/atom, of a shift
# eV/atom, by which errors differ between phases: for a released model, and for any other start.
GENERAL_SPREAD, OTHER_SPREAD = 0.1, 0.5
MOST_FRAMES, MOST_FRAMES_KEPT = 128, 4096  # that are compared: of one file, and of all larger ones
MOST_FILES = 200  # of the largest, and again of the others; each takes some 20 ms
MOST_COMPOSITIONS = 8  # of one file, that are also compared on their own
OFFSET_MEND = "Use one code with one set of settings, or pass --offset_per_file."


class Errors(NamedTuple):
    """Frames whose energies are used, with their labels less the start's predictions."""

    frames: Subset
    residuals: Residuals

    def select(self, chosen: Integers) -> "Errors":
        data, rows = self.frames
        return Errors(Subset(data, rows[chosen]), Residuals(*(r[chosen] for r in self.residuals)))

    def split_by(self, keys: Integers) -> dict[int, "Errors"]:
        """The largest part comes first. `keys` are by row of the data set."""
        own = keys[self.frames.rows]
        order = np.argsort(own, kind="stable")
        parts = np.split(order, np.flatnonzero(np.diff(own[order])) + 1) if len(own) else []
        return {int(own[p[0]]): self.select(p) for p in sorted(parts, key=len, reverse=True)}

    @property
    def path(self) -> str:
        return self.frames.dataset.origin(self.frames.rows[0]).path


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


def check_offsets(sets: list[Errors], size: int, doubts: Doubts) -> None:
    """`size` is max_z + 1."""
    if len(sets) == 2 and (data := sets[0].frames.dataset) is sets[1].frames.dataset:
        rows = np.concatenate([each.frames.rows for each in sets])  # of --valid_fraction
        sets = [Errors(Subset(data, rows), Residuals.joined([each.residuals for each in sets]))]
    files = [f for each in sets for f in each.split_by(each.frames.dataset.place[:, 0]).values()]
    files.sort(key=lambda file: -len(file.frames.rows))
    # Among files of one frame each, an odd one is a failed job, which is left out as an outlier.
    if len(several := [file for file in files if len(file.frames.rows) > 1]) < len(files) - 1:
        files = several
    if len(files) < 2:
        return
    larger = _Larger(size)
    for file in _largest_and_oddest(files):
        described = _described(file, size)
        for gap in larger.gaps(described, fewest_frames=2):
            if abs(gap.offset) > max(LEAST_OFFSET, CLEAR * gap.uncertainty):
                cause = (
                    f"The energies of {file.path} lie {gap.offset:+.3g} eV/atom from those of like "
                    f"{symbols(np.flatnonzero(gap.fractions > 0.01))} structures in "
                    f"{larger.paths[gap.partner]}, as with another DFT code."
                )
                return doubts.refuse("energy_offsets", cause, OFFSET_MEND)
        larger.add(file, described)


def _largest_and_oddest(files: list[Errors]) -> list[Errors]:
    medians = np.array([np.median(file.residuals.energy) for file in files])
    oddness = np.abs(medians - np.median(medians[:MOST_FILES]))[MOST_FILES:]
    return files[:MOST_FILES] + [files[MOST_FILES + n] for n in np.argsort(-oddness)[:MOST_FILES]]


def fit_offsets(
    sets: list[Errors], size: int, is_general: bool, doubts: Doubts
) -> list[dict[int, Floats]]:
    """For each set, by group: [size] in eV. The training set comes first.

    The largest group stays as it is, and so does one that shows no offset. The others move only
    where their compositions overlap with it, since the reference energies take up the rest.
    """
    train, data = sets[0], sets[0].frames.dataset
    groups = train.split_by(groups_of(data))
    if sum(len(g.frames.rows) == 1 for g in groups.values()) > max(1, len(train.frames.rows) / 2):
        raise InputError(
            "--offset_per_file would fit the energies away, as most files have one frame. Join the "
            "files of each DFT setting into one."
        )
    larger, offsets = (
        _Larger(size, GENERAL_SPREAD if is_general else OTHER_SPREAD),
        dict[int, Floats](),
    )
    for group, own in groups.items():
        described, offset = _described(own, size), np.zeros(size)
        if offsets:
            is_stated = min(data.level[[group, next(iter(offsets))]]) >= 0
            offset = _offset(larger.equations(own, described), own.path, is_stated, doubts)
        offsets[group] = offset
        larger.add(own, described, offset)
    table, found = np.array(list(offsets.values())), [offsets]
    for each in sets[1:] if offsets else ():
        # A validation file takes the training offset that suits it. Its own would flatter it.
        found.append(dict(offsets) if each.frames.dataset is data else {})
        for group, own in each.split_by(groups_of(each.frames.dataset)).items():
            if group not in found[-1]:
                rows, values, *_ = larger.equations(own, _described(own, size))
                found[-1][group] = table[np.square(table @ rows.T - values).sum(axis=1).argmin()]
    return found


class _Equations(NamedTuple):
    """For a file's offset [max_z + 1], each divided by its uncertainty."""

    rows: Floats  # [equations, max_z + 1]
    values: Floats  # [equations]
    fractions: Floats  # [compositions, max_z + 1], of the file
    is_single: Flags  # [equations]: it rests on the rough error of one frame


class _Larger:
    """The files that have been judged, with their offsets taken off."""

    def __init__(self, size: int, spread: float = OTHER_SPREAD) -> None:
        self.size, self.spread = size, spread
        self.frames: Described | None = None
        self.paths: list[str] = []  # of `frames`
        self._medians = np.zeros((0, size + 1))  # fractions and errors, reduced to a triangle

    def add(self, file: Errors, described: Described, offset: Floats | None = None) -> None:
        if offset is not None:
            fractions, medians, _ = self._by_composition(file)
            rows = np.column_stack([fractions, medians - fractions @ offset])
            self._medians = np.asarray(np.linalg.qr(np.vstack([self._medians, rows]), mode="r"))
            described = described._replace(errors=described.errors - described.fractions @ offset)
        if len(self.paths) < MOST_FRAMES_KEPT:
            self.frames = described if self.frames is None else self.frames.joined(described)
            self.paths += [file.path] * len(described.errors)

    def gaps(self, own: Described, fewest_frames: int) -> Iterator[Gap]:
        """Of the whole file, and of single compositions, as one element alone may be shifted."""
        if self.frames is None:
            return
        yield gap_between(own, self.frames)
        _, kinds, counts = np.unique(own.fractions, axis=0, return_inverse=True, return_counts=True)
        for kind in np.argsort(-counts)[:MOST_COMPOSITIONS]:
            if fewest_frames <= counts[kind] < len(own.errors):
                part = own.select(kinds.ravel() == kind)
                yield gap_between(part, self.frames)

    def equations(self, file: Errors, described: Described) -> _Equations:
        """Like structures give exact ones, and each composition's median error a rough one."""
        fractions, medians, frames = self._by_composition(file)
        earlier, errors = self._medians[:, :-1], self._medians[:, -1]
        rough = np.column_stack([fractions, medians - fractions @ least_squares(earlier, errors)])
        left_open = fractions @ open_directions(earlier, np.ones(self.size, bool))
        rough -= left_open @ least_squares(left_open, rough)
        gaps = (gap for gap in self.gaps(described, 1) if gap.uncertainty < VARIATION)
        exact = [np.append(gap.fractions, gap.offset) / gap.uncertainty for gap in gaps]
        both = np.vstack([rough / self.spread, *exact])
        is_single = np.pad(frames == 1, (0, len(exact)))
        return _Equations(both[:, :-1], both[:, -1], fractions, is_single)

    def _by_composition(self, file: Errors) -> tuple[Floats, Floats, Integers]:
        compositions = Compositions.of(file.frames, self.size)
        medians = compositions.medians(file.residuals.energy)
        return compositions.fractions, medians, np.bincount(compositions.of_frame)


def _offset(equations: _Equations, path: str, is_stated: bool, doubts: Doubts) -> Floats:
    """[max_z + 1]. `is_stated` if the files themselves say that their settings differ."""
    inverse, rank = scipy.linalg.pinv(equations.rows, atol=ROUNDING, return_rank=True)
    offset = inverse @ equations.values
    least = chdtri(max(rank, 1), chdtrc(1, CLEAR**2))  # as rare a chance, in that many directions
    # A release misses some compounds by ten times its usual error.
    shown = equations.rows @ offset / np.where(equations.is_single, 3, 1)
    is_shifted = is_stated or shown @ shown > least
    doubt = np.sqrt(np.square(equations.fractions @ inverse).sum(axis=1).mean())
    if doubt > LARGEST_UNCERTAINTY and is_shifted:
        doubts.refuse(
            "uncertain_offsets",
            f"The larger files lack structures like those of {path}, so its offset is known only "
            f"to about {doubt:.1g} eV/atom, and a shift could erase true energy differences.",
            "Compute a few structures with both settings, or start from a released model.",
        )
    elif doubt > LARGEST_UNCERTAINTY:
        doubts.warn(
            "--offset_per_file leaves some files as they are: no larger file has structures like "
            "theirs, so an offset cannot be told from a true energy difference."
        )
    return offset if is_shifted else np.zeros_like(offset)


def _described(file: Errors, size: int) -> Described:
    # Not every n-th frame, since a file may repeat its kinds with that period.
    file = file.select(np.random.RandomState(0).permutation(len(file.frames.rows))[:MOST_FRAMES])
    (data, rows), (errors, force_errors) = file.frames, file.residuals
    compositions = Compositions.of(file.frames, size)
    of_frame = compositions.of_frame
    is_alone = np.bincount(of_frame)[of_frame] == 1
    usual = np.where(is_alone, np.median(errors), compositions.medians(errors)[of_frame])
    # With this noise, a failed job cannot pass for a clear offset, even in a file of two frames.
    noise = np.hypot(LEAST_ERROR, 1.5 * (errors - usual) / CLEAR)
    features = np.array([features_of(data, row) for row in rows])
    fractions = compositions.fractions[of_frame]
    forces = residuals_of(file.frames, None).forces
    return Described(features, fractions, errors, forces, force_errors, noise)
