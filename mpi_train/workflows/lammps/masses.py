"""Whether the masses of LAMMPS's atom types bear out the elements that `pair_coeff` names."""

from collections.abc import Sequence

import numpy as np
from ase.data import atomic_masses, chemical_symbols

from mpi_train.config.accept import Doubts
from mpi_train.records import Integers

TOLERANCE = 0.002  # relative; less than lies between Co and Ni
LIGHTEST, HEAVIEST = 0.9, 300.0  # u. Beyond, as with the 1e-20 of static runs, no atom is meant.
ISOTOPE_RANGE = (2.1, 0.04)  # u, and a share of the element's mass: from tritium to tin 112


def check_masses(numbers: Integers, masses: Sequence[float], doubts: Doubts) -> None:
    """Both are by atom type. `masses` are in u, and empty if each atom has its own."""
    causes = [
        f"Atom type {kind} is named {chemical_symbols[number]} ({atomic_masses[number]:.5g} u), "
        f"but its mass of {mass:g} u is {whose}."
        for kind, (number, mass) in enumerate(zip(numbers, masses, strict=False), 1)
        if (whose := _contradiction(number, mass))
    ]
    if causes:
        mend = "Give the elements in the order of the types, or correct the masses with `mass`."
        doubts.refuse("masses", " ".join(causes), mend)


def _contradiction(number: int, mass: float) -> str | None:
    """An isotope's mass is none, unless it is also another element's."""
    is_near = np.isclose(mass, atomic_masses, rtol=TOLERANCE) | (mass == atomic_masses.round())
    is_near[0] = False  # ASE's dummy element
    if is_near[number] or not LIGHTEST <= mass <= HEAVIEST:
        return None
    if is_near.any():
        return f"that of {' or '.join(chemical_symbols[z] for z in np.flatnonzero(is_near))}"
    is_isotope = np.isclose(mass, atomic_masses[number], ISOTOPE_RANGE[1], ISOTOPE_RANGE[0])
    return None if is_isotope else "far from that"
