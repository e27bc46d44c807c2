"""The structures that a simulation starts from, and their geometry."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
from ase import Atoms

from mpi_train.config.accept import Doubts
from mpi_train.config.predict import PredictOptions
from mpi_train.data.neighbours import find_edges
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.data.summary import report_notes
from mpi_train.errors import InputError
from mpi_train.records import Floats, Frame, Integers, Origin

VACUUM = 5.0  # Å; the released models see nothing across a wider gap


def read_starts(
    patterns: Sequence[str], options: PredictOptions, most: int, why_so_few: str
) -> list[Frame]:
    """The frames of --structure_path. `why_so_few` ends the message for more than `most`."""
    notes, doubts = ReadNotes(), Doubts(options.accept)
    sources = find_sources(patterns, notes)
    if unread := notes.doubts.pop("unread_files", None):  # their labels are of no use here
        notes.warnings.append(" ".join(unread))
    reader = read_frames(
        sources, options, notes, keep_extras=True, require_keys=False, needs=Needs(())
    )
    frames = list(islice(reader, most + 1))
    for name, (cause, mend) in notes.doubts.items():
        doubts.refuse(name, cause, mend)
    report_notes(notes, doubts)
    if not frames:
        raise InputError("--structure_path has no structure that can be used.")
    if len(frames) > most:
        raise InputError(f"--structure_path has more than {most:,} structures, and {why_so_few}")
    for frame in frames:
        find_edges(frame, VACUUM)  # refuses overlapping atoms and impossible cells
    return frames


def frame_of(atoms: Atoms, name: str = "") -> Frame:
    """The geometry alone. Messages call it `name`."""
    return Frame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, Origin(name, 0))


def without_false_periods(atoms: Atoms) -> Atoms:
    """A copy with a full cell, which is periodic only along the axes that have no vacuum.

    A POSCAR is always periodic, so a molecule or a slab is known by its vacuum.
    """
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
        atoms.center(vacuum=2 * VACUUM, axis=np.flatnonzero(~atoms.pbc).tolist())
    return atoms


def pair_vectors(atoms: Atoms, cutoff: float) -> tuple[Integers, Floats]:
    """Atoms [pairs, 2] and the vectors [pairs, 3] from the first, in Å. Pairs come both ways."""
    positions, degree, neighbour, shift = find_edges(frame_of(atoms), cutoff)
    centre = np.repeat(np.arange(len(atoms)), degree)
    vectors = positions[neighbour] + shift @ atoms.cell.array - positions[centre]
    return np.column_stack([centre, neighbour]), vectors


def pair_distances(atoms: Atoms, cutoff: float) -> tuple[Integers, Floats]:
    """Likewise, with distances [pairs]."""
    pairs, vectors = pair_vectors(atoms, cutoff)
    return pairs, np.linalg.norm(vectors, axis=1)
