"""Harmonic phonons from finite displacements, by phonopy."""

import warnings
from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.cell import Cell
from ase.dft.kpoints import parse_path_string
from ase.spacegroup.symmetrize import refine_symmetry

from mpi_train.records import Flags, Floats
from mpi_train.simulation.guards import require_finite
from mpi_train.tables import Row
from mpi_train.workflows.properties.results import NoValue
from mpi_train.workflows.properties.structures import SYMMETRY_TOLERANCE

DISPLACEMENT = 0.01  # Å
POINTS_PER_SEGMENT = 21
MESH_LENGTH = 30.0  # Å: the mesh has this many points per 1/Å


def phonons(structure: Atoms, calculator: Calculator, repeats: list[int]) -> Row:
    """Bands in THz, negative if imaginary, and their extremes, which include a mesh with Γ."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # phonopy's remarks on the cells that it chooses
        try:
            phonopy = _with_displacements(structure, repeats)
            segments = _band_path(Cell(phonopy.primitive.cell), structure.pbc)
        except Exception as error:  # spglib's own errors have no narrower base
            raise NoValue(f"The structure's symmetry could not be used: {error}") from None
        phonopy.forces = [
            _forces(cell, structure.pbc, calculator)
            for cell in phonopy.supercells_with_displacements
        ]
        phonopy.produce_force_constants(show_drift=False)
        phonopy.symmetrize_force_constants(show_drift=False)
        phonopy.run_band_structure([points for _, points in segments])
        phonopy.run_mesh(MESH_LENGTH)
    bands, reciprocal = phonopy.band_structure, Cell(phonopy.primitive.cell).reciprocal().array
    frequencies = np.concatenate([*bands.frequencies, phonopy.mesh.frequencies])
    return {
        "lowest_phonon": round(float(frequencies.min()), 4) + 0.0,  # adding 0 turns -0 into 0
        "highest_phonon": round(float(frequencies.max()), 4),
        "phonon_bands": [
            {
                "ends": list(ends),
                "q_points": (points @ reciprocal).round(6).tolist(),  # Cartesian, 1/Å, without 2π
                "length": float(distances[-1] - distances[0]),  # 1/Å
                "frequencies": values.round(4).tolist(),  # [points, bands]
            }
            for (ends, points), distances, values in zip(
                segments, bands.distances, bands.frequencies, strict=True
            )
        ],
    }


def _with_displacements(structure: Atoms, repeats: list[int]) -> Any:
    from phonopy import Phonopy
    from phonopy.structure.atoms import PhonopyAtoms

    atoms, is_crystal = structure.copy(), structure.pbc.all()
    if is_crystal:  # or the relaxation's last digits would choose the path
        refine_symmetry(atoms, SYMMETRY_TOLERANCE)
    cell = PhonopyAtoms(
        symbols=atoms.get_chemical_symbols(),
        cell=atoms.cell.array,
        scaled_positions=atoms.get_scaled_positions(),
        masses=atoms.get_masses(),
    )
    # A slab keeps its axes, so that the path stays in its plane.
    primitive: Any = "auto" if is_crystal else np.eye(3)
    phonopy = Phonopy(cell, np.diag(repeats), primitive, symprec=SYMMETRY_TOLERANCE)
    phonopy.generate_displacements(distance=DISPLACEMENT, is_plusminus=True)
    return phonopy


def _forces(cell: Any, pbc: Flags, calculator: Calculator) -> Floats:
    atoms = Atoms(cell.symbols, cell.positions, cell=cell.cell, pbc=pbc, calculator=calculator)
    require_finite(atoms)
    return atoms.get_forces()


def _band_path(cell: Cell, pbc: Flags) -> list[tuple[tuple[str, str], Floats]]:
    """Each segment's two labels and its points [points, 3], along ASE's standard path."""
    path = cell.bandpath(npoints=0, pbc=pbc.tolist(), eps=SYMMETRY_TOLERANCE)
    points = path.special_points
    return [
        ((first, last), np.linspace(points[first], points[last], POINTS_PER_SEGMENT))
        for stretch in parse_path_string(path.path)
        for first, last in pairwise(stretch)
    ]
