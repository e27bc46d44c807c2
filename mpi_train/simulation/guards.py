"""Noticing that a model has led the atoms astray. Each `require_` raises SimulationFailed."""

import contextlib
from collections.abc import Iterator

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from mpi_train.errors import InputError
from mpi_train.simulation.structures import pair_distances

COLLAPSED = 0.45  # of the sum of the covalent radii; the shortest bond, in Cr2, has 0.6
LARGEST_VOLUME_FACTOR = 3.0
LARGEST_HEATING = 5  # times the temperature that was asked for


class SimulationFailed(Exception):
    """It concerns one structure, and the job can go on. The message says what happened."""


@contextlib.contextmanager
def guarding_the_geometry() -> Iterator[None]:
    """Within it, what the neighbour search refuses is the model's doing, and not bad input."""
    try:
        yield
    except InputError:
        raise SimulationFailed("Atoms overlapped or flew apart, or the cell collapsed.") from None


def close_pair(atoms: Atoms, part: float) -> tuple[str, float] | None:
    """The closest two atoms within `part` of their covalent radii's sum: in words, and in Å."""
    radii = covalent_radii[atoms.numbers]
    pairs, distances = pair_distances(atoms, 2 * part * radii.max())
    relative = distances / radii[pairs].sum(axis=1)
    if relative.min(initial=part) >= part:
        return None
    return " and ".join(atoms.symbols[pairs[relative.argmin()]]), distances[relative.argmin()]


def require_apart(atoms: Atoms) -> None:
    if found := close_pair(atoms, COLLAPSED):
        names, distance = found
        raise SimulationFailed(f"{names} collapsed to {distance:.2f} Å apart.")


def require_finite(atoms: Atoms) -> None:
    if not (np.isfinite(atoms.get_forces()).all() and np.isfinite(atoms.get_potential_energy())):
        raise SimulationFailed("The model's energy or forces are not finite.")


def require_forces_below(atoms: Atoms, largest: float) -> None:
    """`largest` is in eV/Å."""
    if (force := np.linalg.norm(atoms.get_forces(), axis=1).max()) > largest:
        raise SimulationFailed(f"A force had risen to {force:.0f} eV/Å.")


def require_temperature_near(atoms: Atoms, target: float, allowed_rise: float = 0.0) -> None:
    """In K. An explosion exceeds both LARGEST_HEATING and `allowed_rise`."""
    temperature = atoms.get_temperature()
    if temperature > max(LARGEST_HEATING * target, target + allowed_rise):
        raise SimulationFailed(f"The temperature had risen to {temperature:.0f} K.")


def require_volume_near(atoms: Atoms, volume: float) -> None:
    """`volume` is the one that the cell began with, in Å³."""
    factor = atoms.cell.volume / volume
    if max(factor, 1 / factor) > LARGEST_VOLUME_FACTOR:
        raise SimulationFailed(f"The cell had reached {factor:.2g} times its volume.")
