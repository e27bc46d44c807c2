"""The user's structures, and the geometry that all models share."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms

from mpi_train.config.accept import Doubts
from mpi_train.config.predict import PredictOptions
from mpi_train.data.neighbours import find_edges
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.data.summary import report_notes
from mpi_train.errors import InputError
from mpi_train.records import Flags, Frame

MOST_STRUCTURES = 32  # each takes minutes, so more is most likely a data set named by mistake
VACUUM = 5.0  # Å; the released models see nothing across a wider gap
KINDS = ("molecule", "wire", "slab", "crystal")  # by the number of periodic axes


class Structure(NamedTuple):
    name: str
    atoms: Atoms  # with a full cell, and periodic only along the axes that have no vacuum

    @property
    def kind(self) -> str:
        return KINDS[self.atoms.pbc.sum()]

    @property
    def elements(self) -> list[str]:
        return list(dict.fromkeys(self.atoms.symbols))

    def repeats(self, width: float) -> list[int]:
        """Of the cell as it was given, so that every model gets the same supercell."""
        counts = np.ceil(width * self.atoms.cell.reciprocal().lengths() - 1e-6)
        return np.where(self.atoms.pbc, counts.clip(min=1), 1).astype(int).tolist()


def read_structures(patterns: Sequence[str], options: PredictOptions) -> list[Structure]:
    notes, doubts = ReadNotes(), Doubts(options.accept)
    sources = find_sources(patterns, notes)
    if unread := notes.doubts.pop("unread_files", None):
        notes.warnings.append(" ".join(unread))
    reader = read_frames(sources, options, notes, require_keys=False, needs=Needs(()))
    frames = list(islice(reader, MOST_STRUCTURES + 1))
    for name, (cause, mend) in notes.doubts.items():
        doubts.refuse(name, cause, mend)
    report_notes(notes, doubts)
    if not frames:
        raise InputError("--structure_path has no structure that can be used.")
    if len(frames) > MOST_STRUCTURES:
        raise InputError(
            f"--structure_path has more than {MOST_STRUCTURES} structures, and each takes minutes. "
            "Give the unit cells that you want to know about. For a data set, use `predict`."
        )
    paths = [frame.origin.path for frame in frames]
    return [_structure_of(frame, paths.count(frame.origin.path) == 1) for frame in frames]


def structure_from(name: str, atoms: Atoms) -> Structure:
    """A POSCAR is always periodic, so a molecule or a slab is known by its vacuum."""
    atoms = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell.complete(), pbc=atoms.pbc)
    fractions = atoms.get_scaled_positions()
    for axis, height in enumerate(1 / atoms.cell.reciprocal().lengths()):
        layers = np.sort(fractions[:, axis])
        gaps = np.diff(layers, append=layers[0] + 1)
        if atoms.pbc[axis] and gaps.max() * height > VACUUM:
            # The atoms may straddle the cell's face, and must be in one piece without images.
            middle_of_gap = layers[gaps.argmax()] + gaps.max() / 2
            fractions[:, axis] = (fractions[:, axis] - middle_of_gap) % 1
            atoms.pbc[axis] = False
    if not atoms.pbc.all():
        atoms.set_scaled_positions(fractions)
        atoms.center(vacuum=2 * VACUUM, axis=_indices(~atoms.pbc))
    return Structure(name, atoms)


def _structure_of(frame: Frame, is_alone_in_file: bool) -> Structure:
    find_edges(frame, VACUUM)  # refuses overlapping atoms and impossible cells, by file and frame
    path = str(Path(frame.origin.path))
    name = path if is_alone_in_file else f"{path}, frame {frame.origin.frame}"
    cell = np.where(frame.pbc[:, None], frame.cell, 0)
    return structure_from(name, Atoms(frame.numbers, frame.positions, cell=cell, pbc=frame.pbc))


def _indices(flags: Flags) -> list[int]:
    return np.flatnonzero(flags).tolist()
