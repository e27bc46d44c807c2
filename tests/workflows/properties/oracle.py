"""The same properties by other routes: other optimizers and filters, and ASE's own phonons."""

import numpy as np
from ase import units
from ase.build import bulk
from ase.filters import UnitCellFilter
from ase.optimize import LBFGS
from ase.phonons import Phonons

THZ_PER_EV = 241.79893
VOIGT = [(0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1)]


def relax(atoms, calculator, with_cell=False, fmax=3e-4):
    atoms = atoms.copy()
    atoms.calc = calculator
    assert LBFGS(UnitCellFilter(atoms) if with_cell else atoms, logfile=None).run(fmax, 300)
    return atoms


def elastic_tensor(crystal, calculator):
    rows = []
    for i, j in VOIGT:
        stresses = []
        for strain in (0.005, -0.005):
            deformation, atoms = np.eye(3), crystal.copy()
            deformation[i, j] += strain / 2
            deformation[j, i] += strain / 2
            atoms.set_cell(crystal.cell.array @ deformation, scale_atoms=True)
            # Titanium's ions are so soft under shear that 3e-4 eV/Å leaves C66 2% off.
            stresses.append(relax(atoms, calculator, fmax=3e-5).get_stress())
        rows.append((stresses[0] - stresses[1]) / 0.01 / units.GPa)
    return np.array(rows)


def frequencies(crystal, calculator, repeats, q_points, folder):
    """[points, bands] in THz, at points in the crystal's reciprocal basis."""
    phonons = Phonons(crystal, calculator, supercell=repeats, delta=0.01, name=folder)
    phonons.run()
    phonons.read(method="standard", symmetrize=0, acoustic=False)
    return np.sort(phonons.band_structure(q_points, verbose=False)) * THZ_PER_EV


def vacancy_energy(crystal, calculator, repeats, element):
    is_pure = set(crystal.symbols) == {element}
    pure = relax(crystal if is_pure else bulk(element), calculator, with_cell=True)
    potential = pure.get_potential_energy() / len(pure)
    defect = crystal.repeat(repeats)
    perfect = calculator.get_potential_energy(defect)
    del defect[list(defect.symbols).index(element)]
    return relax(defect, calculator, fmax=3e-3).get_potential_energy() + potential - perfect


def differences(result, atoms, calculator, folder):
    """The largest relative difference of each property from an entry of properties.json."""

    def largest(ours, theirs, floor=0):
        return np.max(np.abs(np.subtract(ours, theirs)) / np.maximum(np.abs(theirs), floor))

    crystal, repeats = relax(atoms, calculator, with_cell=True), result["supercell"]
    # Only at points that fit the supercell are frequencies free of interpolation.
    points = np.concatenate([own["q_points"] for own in result["phonon_bands"]]) @ crystal.cell.T
    fits = np.abs(points * repeats - np.rint(points * repeats)).max(axis=1) < 0.005
    points = np.rint(points[fits] * repeats) / repeats
    assert points.any()
    ours = np.concatenate([own["frequencies"] for own in result["phonon_bands"]])[fits]
    theirs = frequencies(crystal, calculator, repeats, points, folder)
    is_compared = points.any(axis=1)[:, None] | (np.abs(ours) > 0.01)  # not the acoustic ones at Γ
    vacancies = [vacancy_energy(crystal, calculator, repeats, e) for e in result["vacancy_energy"]]
    return {
        "cell": largest(result["cell_lengths"], crystal.cell.lengths()),
        # The floor, in GPa, is for the constants that are 0.
        "elastic": largest(result["elastic_tensor"], elastic_tensor(crystal, calculator), floor=10),
        "phonons": largest(ours[is_compared], theirs[is_compared]),
        "vacancies": largest(list(result["vacancy_energy"].values()), vacancies),
    }
