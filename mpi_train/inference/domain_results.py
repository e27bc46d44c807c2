"""Forces and virials from the energy's gradient by edge, on the host in float64."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpi_train.data.domains import Domain
from mpi_train.records import Floats, Integers

VOIGT = ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))


class AtomResults(NamedTuple):
    """Of a structure, or what one domain adds to it. Virials are stress times volume."""

    ids: Integers  # [atoms], of the whole structure
    energies: Floats  # [atoms], eV, with the reference energies
    forces: Floats  # [atoms, 3], eV/Å
    virial: Floats  # [3, 3], eV, with the sign of ASE's stress
    atom_virials: Floats | None  # [atoms, 6], eV, in Voigt's order; only on request

    @classmethod
    def summed(cls, parts: Sequence["AtomResults"], atoms: int) -> "AtomResults":
        energies, forces = np.zeros(atoms), np.zeros((atoms, 3))
        atom_virials = None if parts[0].atom_virials is None else np.zeros((atoms, 6))
        for part in parts:
            energies[part.ids] += part.energies
            forces[part.ids] += part.forces
            if atom_virials is not None and part.atom_virials is not None:
                atom_virials[part.ids] += part.atom_virials
        virial = np.sum([part.virial for part in parts], axis=0)
        return cls(np.arange(atoms), energies, forces, virial, atom_virials)


class DomainResult(NamedTuple):
    domain: Domain
    energies: Floats  # [own atoms], eV, with the reference energies
    gradient: Floats  # [edges, 3], eV/Å, of the whole structure's energy by the edge vectors

    def by_atom(self, with_atom_virials: bool = False) -> AtomResults:
        """An edge's virial is halved between its two atoms, as LAMMPS halves it."""
        domain, gradient = self.domain, self.gradient
        rows, vector = len(domain.ids), domain.vector

        def at_ends(values: Floats, sign: int) -> Floats:
            at_centre = np.bincount(domain.centre, values, rows).astype(np.float64, copy=False)
            return at_centre + sign * np.bincount(domain.neighbour, values, rows)

        forces = np.stack([at_ends(column, -1) for column in gradient.T.copy()], axis=1)
        atom_virials = None
        if with_atom_virials:
            both = (vector[:, a] * gradient[:, b] + vector[:, b] * gradient[:, a] for a, b in VOIGT)
            atom_virials = np.stack([at_ends(column, 1) for column in both], axis=1) / 4
        energies = np.concatenate([self.energies, np.zeros(rows - domain.own)])
        return AtomResults(domain.ids, energies, forces, vector.T @ gradient, atom_virials)


def per_volume(virial: Floats, cell: Floats) -> Floats:
    """The stress in eV/Å³, or zeros for a structure without a cell."""
    volume = abs(np.linalg.det(cell))
    return virial / volume if volume > 1e-9 else np.zeros_like(virial)
