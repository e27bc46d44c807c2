"""Relaxing the ions of a structure, and its cell."""

from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS

from mpi_train.records import Floats
from mpi_train.simulation import guards


@guards.guarding_the_geometry()
def relaxed(
    atoms: Atoms, calculator: Calculator, fmax: float, steps: int, *, with_cell: bool = False
) -> Atoms:
    """A copy at zero force, and `with_cell` at zero stress, with `calculator` attached.

    Raises SimulationFailed if a guard objects, or a force is above `fmax` (eV/Å) after `steps`.
    """
    atoms, volume = atoms.copy(), atoms.cell.volume
    atoms.calc = calculator
    strains = free_strains(atoms) * with_cell
    target: Any = FrechetCellFilter(atoms, mask=strains) if strains.any() else atoms
    guards.require_finite(atoms)
    for has_converged in BFGS(target, logfile=None).irun(fmax, steps):
        guards.require_finite(atoms)
        guards.require_apart(atoms)
        if with_cell:
            guards.require_volume_near(atoms, volume)
        if has_converged:
            return atoms
    largest = np.linalg.norm(target.get_forces(), axis=1).max()
    raise guards.SimulationFailed(
        f"The relaxation did not converge in {steps} steps: a force of {largest:.2g} eV/Å was "
        "left. See --relax_steps and --fmax."
    )


def free_strains(atoms: Atoms) -> Floats:
    """[3, 3]: 1 for each strain that leaves the vacuum alone. All 0 for a tilted slab or wire."""
    periodic = atoms.cell.array[atoms.pbc]
    is_used = np.abs(periodic).max(axis=0, initial=0) > 1e-6
    return np.outer(is_used, is_used) * float(is_used.sum() == len(periodic))
