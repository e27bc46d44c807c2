"""Relaxing a structure, and noticing when a model has led it astray."""

from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.data import covalent_radii
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS

from mpi_train.config.properties import CalculationOptions
from mpi_train.data.neighbours import find_edges
from mpi_train.records import Floats, Frame, Integers, Origin
from mpi_train.tables import Row

COLLAPSED = 0.45  # of the sum of the covalent radii; the shortest bond, in Cr2, has 0.6
LARGEST_VOLUME_FACTOR = 3.0
SYMMETRY_TOLERANCE = 1e-3  # Å; above what a relaxation leaves over


class NoValue(Exception):
    """The calculation has failed, or the structure has no such property. The message says why."""


def relaxed(
    atoms: Atoms, calculator: Calculator, fmax: float, steps: int, *, with_cell: bool = False
) -> Atoms:
    """A copy at zero force, and `with_cell` at zero stress, with `calculator` attached."""
    atoms, volume = atoms.copy(), atoms.cell.volume
    atoms.calc = calculator
    strains = free_strains(atoms) * with_cell
    target: Any = FrechetCellFilter(atoms, mask=strains) if strains.any() else atoms
    require_finite(atoms)
    for has_converged in BFGS(target, logfile=None).irun(fmax, steps):
        require_finite(atoms)
        require_apart(atoms)
        factor = atoms.cell.volume / volume
        if max(factor, 1 / factor) > LARGEST_VOLUME_FACTOR:
            raise NoValue(f"The relaxation took the cell to {factor:.2g} times its volume.")
        if has_converged:
            return atoms
    largest = np.linalg.norm(target.get_forces(), axis=1).max()
    raise NoValue(
        f"The relaxation did not converge in {steps} steps: a force of {largest:.2g} eV/Å was "
        "left. See --relax_steps and --fmax."
    )


def free_strains(atoms: Atoms) -> Floats:
    """[3, 3]: 1 for each strain that leaves the vacuum alone. All 0 for a tilted slab or wire."""
    periodic = atoms.cell.array[atoms.pbc]
    is_used = np.abs(periodic).max(axis=0, initial=0) > 1e-6
    return np.outer(is_used, is_used) * float(is_used.sum() == len(periodic))


def describe_relaxed(atoms: Atoms) -> Row:
    """In Å, degrees and eV. An axis with vacuum has no length."""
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


def pair_distances(atoms: Atoms, cutoff: float) -> tuple[Integers, Floats]:
    """Atoms [pairs, 2] and their distances [pairs] in Å, with each pair in both orders."""
    frame = Frame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, Origin("", 0))
    positions, degree, neighbour, shift = find_edges(frame, cutoff)
    centre = np.repeat(np.arange(len(atoms)), degree)
    vectors = positions[neighbour] + shift @ frame.cell - positions[centre]
    return np.column_stack([centre, neighbour]), np.linalg.norm(vectors, axis=1)


def require_apart(atoms: Atoms) -> None:
    radii = covalent_radii[atoms.numbers]
    pairs, distances = pair_distances(atoms, 2 * COLLAPSED * radii.max())
    relative = distances / radii[pairs].sum(axis=1)
    if relative.min(initial=1) < COLLAPSED:
        names = " and ".join(atoms.symbols[pairs[relative.argmin()]])
        raise NoValue(f"{names} collapsed to {distances[relative.argmin()]:.2f} Å apart.")


def require_finite(atoms: Atoms) -> None:
    if not (np.isfinite(atoms.get_forces()).all() and np.isfinite(atoms.get_potential_energy())):
        raise NoValue("The model's energy or forces are not finite.")


def relax_structure(atoms: Atoms, calculator: Calculator, options: CalculationOptions) -> Atoms:
    return relaxed(atoms, calculator, options.fmax, options.relax_steps, with_cell=True)
