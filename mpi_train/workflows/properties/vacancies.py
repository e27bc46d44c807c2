"""The energy that it takes to move one atom from a crystal into its pure element."""

import contextlib
from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.calculator import Calculator
from ase.data import atomic_numbers, covalent_radii

from mpi_train.config.properties import CalculationOptions
from mpi_train.simulation.relaxation import relaxed
from mpi_train.simulation.structures import VACUUM, pair_distances
from mpi_train.tables import Row
from mpi_train.workflows.properties.results import NoValue
from mpi_train.workflows.properties.structures import Structure, structure_from, symmetry_of

MOST_SITES = 4  # per element; in a disordered cell, every atom is a site of its own
FMAX_FACTOR = 10  # the energy's error is of second order in the forces that are left
BOND_RANGE = 1.2  # times the shortest distance
DIATOMIC = ("H", "N", "O", "F", "Cl", "Br", "I")


def remove_atom(
    structure: Atoms,
    calculator: Calculator,
    element: str,
    repeats: list[int],
    options: CalculationOptions,
) -> Row:
    """E(with a vacancy) - E(perfect) in eV at the easiest site, with the ions relaxed."""
    perfect = structure.repeat(repeats)  # its first atoms are those of `structure`
    if len(perfect) == 1:
        raise NoValue("The supercell has only one atom. Raise --supercell_width.")
    energy = calculator.get_potential_energy(perfect)
    is_element = structure.symbols == element
    # The supercell's symmetry may be lower than the cell's, which matters little at this width.
    sites = np.unique(symmetry_of(structure).equivalent_atoms[is_element]).tolist()
    by_site = {}
    for site in sites[:MOST_SITES]:
        defect = perfect.copy()
        del defect[site]
        defect = relaxed(defect, calculator, FMAX_FACTOR * options.fmax, options.relax_steps)
        by_site[site] = defect.get_potential_energy() - energy
    site = min(by_site, key=by_site.__getitem__)
    return {
        "removal_energy": by_site[site],
        "atom": site,
        "sites": len(sites),
        "sites_tried": len(by_site),
    }


def reservoirs(index: int, element: str, structures: Sequence[Structure]) -> list[int]:
    """The structures that may take the atom which a vacancy in `structures[index]` leaves over.

    Never a piece that is cut from a crystal: its mean energy includes that of its surfaces.
    """
    pure = [other for other, own in enumerate(structures) if own.elements == [element]]
    crystals = [other for other in pure if structures[other].kind == "crystal"]
    whole = [other for other in pure if other in crystals or _is_network(structures[other])]
    if index in whole:
        return [index]
    return crystals if index in pure else whole


def _is_network(structure: Structure) -> bool:
    """Whether no atom has more than three bonds, as in graphene, a nanotube or O2."""
    atoms = structure.atoms
    pairs, distances = pair_distances(atoms, VACUUM)
    is_bond = distances < BOND_RANGE * distances.min(initial=np.inf)
    return bool(np.bincount(pairs[is_bond, 0], minlength=1).max() <= 3)


def pure_element(element: str) -> Structure | None:
    """Its usual molecule or crystal, to be relaxed. ASE has none for the more complex ones."""
    if element in DIATOMIC:
        length = 2 * covalent_radii[atomic_numbers[element]]
        return structure_from(f"{element}2", Atoms([element] * 2, [[0, 0, 0], [0, 0, length]]))
    with contextlib.suppress(NoValue, ValueError, RuntimeError, KeyError, TypeError):
        crystal = bulk(element)
        return Structure(f"{element} in {symmetry_of(crystal).international}", crystal)
    return None
