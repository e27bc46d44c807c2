"""The user's structures, the geometry that all models share, and what each relaxes it to."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from mpi_train.config.predict import PredictOptions
from mpi_train.records import Frame
from mpi_train.simulation.relaxation import free_strains
from mpi_train.simulation.structures import read_starts, without_false_periods
from mpi_train.tables import Row
from mpi_train.workflows.properties.results import NoValue

MOST_STRUCTURES = 32  # each takes minutes, so more is most likely a data set named by mistake
SYMMETRY_TOLERANCE = 1e-3  # Å; above what a relaxation leaves over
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
        """The supercell of that width, from the cell as given, so that all models get the same."""
        counts = np.ceil(width * self.atoms.cell.reciprocal().lengths() - 1e-6)
        return np.where(self.atoms.pbc, counts.clip(min=1), 1).astype(int).tolist()


def read_structures(patterns: Sequence[str], options: PredictOptions) -> list[Structure]:
    why = (
        "each takes minutes. Give the unit cells that you want to know about. For a data set, use "
        "`predict`."
    )
    frames = read_starts(patterns, options, MOST_STRUCTURES, why)
    paths = [frame.origin.path for frame in frames]
    return [_structure_of(frame, paths.count(frame.origin.path) == 1) for frame in frames]


def structure_from(name: str, atoms: Atoms) -> Structure:
    return Structure(name, without_false_periods(atoms))


def describe_relaxed(atoms: Atoms) -> Row:
    """Its cell, symmetry and energy, in Å, degrees and eV. An axis with vacuum has no length."""
    values: Row = {"energy_per_atom": atoms.get_potential_energy() / len(atoms)}
    if free_strains(atoms).any():
        lengths, angles = np.split(atoms.cell.cellpar(), 2)
        has_angle = np.roll(atoms.pbc, 1) & np.roll(atoms.pbc, 2)
        values["cell_lengths"] = np.where(atoms.pbc, lengths, np.array(None)).tolist()
        values["cell_angles"] = np.where(has_angle, angles, np.array(None)).tolist()
    if atoms.pbc.all():
        symmetry = symmetry_of(atoms)
        values["volume_per_atom"] = atoms.cell.volume / len(atoms)
        values["space_group"] = f"{symmetry.international} ({symmetry.number})"
        values["conventional_cell_lengths"] = np.linalg.norm(symmetry.std_lattice, axis=1).tolist()
    return values


def symmetry_of(atoms: Atoms) -> Any:
    """spglib's dataset."""
    import spglib

    cell = (atoms.cell.array, atoms.get_scaled_positions(), atoms.numbers)
    try:
        dataset = spglib.get_symmetry_dataset(cell, SYMMETRY_TOLERANCE)  # type: ignore[arg-type]
    except Exception:  # by its version and what else is imported, spglib raises or returns None
        dataset = None
    if dataset is None:
        raise NoValue("spglib could not find the symmetry of the relaxed structure.")
    return dataset


def _structure_of(frame: Frame, is_alone_in_file: bool) -> Structure:
    path = str(Path(frame.origin.path))
    name = path if is_alone_in_file else f"{path}, frame {frame.origin.frame}"
    cell = np.where(frame.pbc[:, None], frame.cell, 0)
    return structure_from(name, Atoms(frame.numbers, frame.positions, cell=cell, pbc=frame.pbc))
