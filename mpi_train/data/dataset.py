"""Many structures with their neighbour lists, as a few long arrays that can be memory-mapped."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from mpi_train.data.neighbours import find_edges
from mpi_train.records import LABELS, Edges, Flags, Floats, Frame, Integers, Origin

# Column: dtype and the shape of a row.
COLUMNS: dict[str, tuple[str, tuple[int, ...]]] = {
    "atom_count": ("<i8", ()),
    "edge_count": ("<i8", ()),
    "cell": ("<f8", (3, 3)),
    "pbc": ("?", (3,)),
    "energy": ("<f8", ()),
    "stress": ("<f8", (3, 3)),
    "has_label": ("?", (3,)),
    "weights": ("<f8", (3,)),
    "isolated_atom": ("?", ()),
    "masked_count": ("<i8", ()),
    "level": ("<i8", ()),
    "place": ("<i8", (3,)),
    "config_type": ("<i8", ()),
    "remarks": ("<i8", ()),
    "fingerprint": ("<u8", ()),
    "label_checksum": ("<u8", ()),
    "numbers": ("u1", ()),
    "positions": ("<f8", (3,)),
    "forces": ("<f8", (3,)),
    "masked": ("?", ()),
    "degree": ("<i4", ()),
    "neighbour": ("<i4", ()),
    "shift": ("<i2", (3,)),
}
ATOM_COLUMNS = ("numbers", "positions", "forces", "masked", "degree")
EDGE_COLUMNS = ("neighbour", "shift")


@dataclass(frozen=True)
class Dataset:
    """Absent labels are stored as zeros. Units are those of `Frame`."""

    atom_count: Integers  # [structures]
    edge_count: Integers  # [structures]
    cell: Floats  # [structures, 3, 3]
    pbc: Flags  # [structures, 3]
    energy: Floats  # [structures]
    stress: Floats  # [structures, 3, 3]
    has_label: Flags  # [structures, LABELS]
    weights: Floats  # [structures, LABELS]
    isolated_atom: Flags  # [structures]
    masked_count: Integers  # [structures]
    level: Integers  # [structures], as in Frame
    place: Integers  # [structures, 3]: index into `texts` of the file's path, frame, line
    config_type: Integers  # [structures], index into `texts`
    remarks: Integers  # [structures], index into `texts`, with a line for each
    fingerprint: Integers  # [structures], equal for equal geometries
    label_checksum: Integers  # [structures], of the labels as they were read
    numbers: Integers  # [atoms]
    positions: Floats  # [atoms, 3], wrapped
    forces: Floats  # [atoms, 3]
    masked: Flags  # [atoms]: their forces are no labels
    degree: Integers  # [atoms]
    neighbour: Integers  # [edges], counted within the structure
    shift: Integers  # [edges, 3]
    texts: Sequence[str]

    def __len__(self) -> int:
        return len(self.atom_count)

    @cached_property
    def atom_start(self) -> Integers:
        """[structures + 1]"""
        return np.concatenate([[0], np.cumsum(self.atom_count)])

    @cached_property
    def edge_start(self) -> Integers:
        """[structures + 1]"""
        return np.concatenate([[0], np.cumsum(self.edge_count)])

    def atoms_of(self, structures: Integers) -> Integers:
        """The rows of the per-atom columns that belong to `structures`, in their order."""
        return _ranges(self.atom_start[structures], self.atom_count[structures])

    def edges_of(self, structures: Integers) -> Integers:
        return _ranges(self.edge_start[structures], self.edge_count[structures])

    def owners(self, structures: Integers) -> Integers:
        """For each of `atoms_of(structures)`, its structure's position in `structures`."""
        return np.repeat(np.arange(len(structures)), self.atom_count[structures])

    def has_force_label(self, structures: Integers) -> Flags:
        """For each of `atoms_of(structures)`."""
        of_frame = self.has_label[structures, LABELS.index("forces")][self.owners(structures)]
        return of_frame & ~self.masked[self.atoms_of(structures)]

    def sum_by_element(self, structures: Integers, per_element: Floats) -> Floats:
        """[structures]: the sum of `per_element[Z]` over each structure's atoms."""
        per_atom = per_element[self.numbers[self.atoms_of(structures)]]
        return np.bincount(self.owners(structures), per_atom, minlength=len(structures)).astype(
            np.float64
        )

    def composition(self, structures: Integers, elements: Integers) -> Floats:
        """[structures, elements]: atom counts. `elements` ascends and has all that occur."""
        column = np.searchsorted(elements, self.numbers[self.atoms_of(structures)])
        counts = np.zeros((len(structures), len(elements)))
        np.add.at(counts, (self.owners(structures), column), 1)
        return counts

    def select(self, structures: Integers) -> "Dataset":
        """A copy that has only these."""
        rows = dict.fromkeys(COLUMNS, structures)
        rows |= dict.fromkeys(ATOM_COLUMNS, self.atoms_of(structures))
        rows |= dict.fromkeys(EDGE_COLUMNS, self.edges_of(structures))
        return Dataset(**{name: getattr(self, name)[rows[name]] for name in rows}, texts=self.texts)

    def remarked(self) -> dict[str, Flags]:
        """For each of the readers' remarks, the structures that it is about."""
        kinds = {own: self.texts[own].splitlines() for own in np.unique(self.remarks).tolist()}
        return {
            remark: np.isin(self.remarks, [own for own in kinds if remark in kinds[own]])
            for remark in dict.fromkeys(chain.from_iterable(kinds.values()))
        }

    def origin(self, structure: int) -> Origin:
        path, frame, line = self.place[structure].tolist()
        return Origin(self.texts[path], frame, line)


class Subset(NamedTuple):
    dataset: Dataset
    rows: Integers

    @classmethod
    def whole(cls, dataset: Dataset) -> "Subset":
        return cls(dataset, np.arange(len(dataset)))

    def having(self, label: str) -> Integers:
        """The rows with one of LABELS."""
        return self.rows[self.dataset.has_label[self.rows, LABELS.index(label)]]

    def elements(self) -> Integers:
        """The atomic numbers that occur, ascending."""
        is_member = np.zeros(len(self.dataset), bool)
        is_member[self.rows] = True
        return np.unique(self.dataset.numbers[np.repeat(is_member, self.dataset.atom_count)])


def dataset_from_frames(frames: Sequence[Frame], cutoff: float) -> Dataset:
    return dataset_with_edges(frames, [find_edges(frame, cutoff) for frame in frames])


def dataset_with_edges(frames: Sequence[Frame], edges: Sequence[Edges]) -> Dataset:
    texts: dict[str, int] = {}

    def text_index(text: str) -> int:
        return texts.setdefault(text, len(texts))

    no_stress = np.zeros((3, 3))
    masks = [np.zeros(len(f.numbers), bool) if f.masked is None else f.masked for f in frames]
    rows: dict[str, Any] = {
        "atom_count": [len(frame.numbers) for frame in frames],
        "edge_count": [len(found.neighbour) for found in edges],
        "cell": [frame.cell for frame in frames],
        "pbc": [frame.pbc for frame in frames],
        "energy": [frame.energy or 0.0 for frame in frames],
        "stress": [no_stress if frame.stress is None else frame.stress for frame in frames],
        "has_label": [
            (frame.energy is not None, frame.forces is not None, frame.stress is not None)
            for frame in frames
        ],
        "weights": [frame.weights for frame in frames],
        "isolated_atom": [frame.isolated_atom for frame in frames],
        "masked_count": list(map(np.count_nonzero, masks)),
        "level": [frame.level for frame in frames],
        "place": [(text_index(frame.origin.path), *frame.origin[1:]) for frame in frames],
        "fingerprint": [_fingerprint(frame) for frame in frames],
        "label_checksum": [_label_checksum(frame) for frame in frames],
        "config_type": [text_index(frame.config_type) for frame in frames],
        "remarks": [text_index("\n".join(frame.remarks)) for frame in frames],
    }
    pieces: dict[str, list[Any]] = {
        "numbers": [frame.numbers for frame in frames],
        "masked": masks,
        "forces": [
            np.zeros_like(frame.positions) if frame.forces is None else frame.forces
            for frame in frames
        ],
    }
    pieces |= {name: [getattr(found, name) for found in edges] for name in Edges._fields}
    rows |= {name: np.concatenate(parts) if parts else [] for name, parts in pieces.items()}
    columns = {
        name: np.asarray(rows[name], dtype).reshape(-1, *row_shape)
        for name, (dtype, row_shape) in COLUMNS.items()
    }
    return Dataset(**columns, texts=list(texts))


def _fingerprint(frame: Frame) -> int:
    """Of the atoms in their order, to the 1e-4 Å that any file format keeps."""
    return _checksum(np.concatenate([frame.numbers, frame.positions.ravel(), frame.cell.ravel()]))


def _label_checksum(frame: Frame) -> int:
    labels = (frame.energy, frame.forces, frame.stress)
    return _checksum(np.concatenate([[], *(np.ravel(own) for own in labels if own is not None)]))


def _checksum(values: Floats) -> int:
    # The offset keeps decimal input off the boundaries, where the last bit would decide.
    rounded = np.floor(values.clip(-1e14, 1e14) * 1e4 + 0.49731).astype(np.int64)
    return int.from_bytes(hashlib.blake2b(rounded.tobytes(), digest_size=8).digest(), "little")


def _ranges(starts: Integers, counts: Integers) -> Integers:
    """The concatenation of `arange(start, start + count)`."""
    return np.arange(counts.sum()) + np.repeat(starts - (np.cumsum(counts) - counts), counts)
