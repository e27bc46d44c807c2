"""How a relaxed crystal answers strain: the equation of state and the elastic tensor."""

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator
from ase.eos import EquationOfState
from ase.stress import voigt_6_to_full_3x3_strain

from mpi_train.config.properties import CalculationOptions
from mpi_train.records import GPA_PER_EV_A3, Floats
from mpi_train.simulation.relaxation import relaxed
from mpi_train.tables import Row
from mpi_train.workflows.properties.results import NoValue

STRAIN = 0.005  # engineering strain, in each direction
VOLUME_FACTORS = np.linspace(0.94, 1.06, 9)
SOFTEST_STABLE = 0.01  # GPa, of the elastic tensor's eigenvalues; less is noise around 0


def equation_of_state(crystal: Atoms, calculator: Calculator, options: CalculationOptions) -> Row:
    """Birch and Murnaghan's, at a fixed shape with relaxed ions. In Å³/atom, eV/atom and GPa."""
    scaled = [
        _deformed(crystal, factor ** (1 / 3) * np.eye(3), calculator, options)[0]
        for factor in VOLUME_FACTORS
    ]
    volumes = VOLUME_FACTORS * crystal.cell.volume / len(crystal)
    energies = (np.array(scaled) - min(scaled)) / len(crystal)
    if energies.argmin() in (0, len(energies) - 1):
        raise NoValue("The energy has no minimum within 6% of the relaxed volume.")
    fit = EquationOfState(volumes, energies, "birchmurnaghan")
    try:
        volume, _, modulus = fit.fit(warn=False)
    except (RuntimeError, ValueError):
        raise NoValue("The energies do not fit an equation of state.") from None
    if not (modulus > 0 and volumes[0] < volume < volumes[-1]):
        raise NoValue("The energies do not fit an equation of state.")
    return {
        "bulk_modulus": modulus * GPA_PER_EV_A3,
        "equation_of_state": {"volumes": volumes.tolist(), "energies": energies.tolist()},
    }


def elastic_tensor(crystal: Atoms, calculator: Calculator, options: CalculationOptions) -> Row:
    """In GPa, in Voigt's order and the structure's own axes, with the ions relaxed."""

    def stress(strain: Floats) -> Floats:
        # ASE's matrix includes the identity, and half of each shear on either side.
        return _deformed(crystal, voigt_6_to_full_3x3_strain(strain), calculator, options)[1]

    slopes = np.array([stress(step) - stress(-step) for step in STRAIN * np.eye(6)]) / (2 * STRAIN)
    tensor = GPA_PER_EV_A3 * (slopes + slopes.T) / 2
    is_stable = bool(np.linalg.eigvalsh(tensor).min() > SOFTEST_STABLE)
    moduli = hill_moduli(tensor) if is_stable else {}
    return {"elastic_tensor": tensor.tolist(), "is_elastically_stable": is_stable} | moduli


def hill_moduli(tensor: Floats) -> Row:
    """Of a polycrystal: the means of Voigt's and Reuss's bounds."""

    def sums(matrix: Floats) -> tuple[float, float, float]:
        normal = np.trace(matrix[:3, :3])
        return normal, (matrix[:3, :3].sum() - normal) / 2, np.trace(matrix[3:, 3:])

    normal, cross, shear = sums(tensor)
    voigt = np.array([(normal + 2 * cross) / 9, (normal - cross + 3 * shear) / 15])
    normal, cross, shear = sums(np.linalg.inv(tensor).astype(np.float64))
    reuss = np.array([1 / (normal + 2 * cross), 15 / (4 * normal - 4 * cross + 3 * shear)])
    bulk, shear = ((voigt + reuss) / 2).tolist()
    return {
        "shear_modulus": shear,
        "youngs_modulus": 9 * bulk * shear / (3 * bulk + shear),
        "poisson_ratio": (3 * bulk - 2 * shear) / (6 * bulk + 2 * shear),
    }


def _deformed(
    crystal: Atoms, deformation: Floats, calculator: Calculator, options: CalculationOptions
) -> tuple[float, Floats]:
    """The energy in eV and the stress [6] in eV/Å³, once the ions have relaxed."""
    atoms = crystal.copy()
    atoms.set_cell(crystal.cell.array @ deformation, scale_atoms=True)
    atoms = relaxed(atoms, calculator, options.fmax, options.relax_steps)
    return atoms.get_potential_energy(), atoms.get_stress()
