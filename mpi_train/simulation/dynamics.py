"""Molecular dynamics of one structure, in fs, K and GPa.

ASE's own thermostats and velocities draw their numbers over MPI, and would wait for ranks that do
other work. So these take the caller's generator.
"""

from collections.abc import Callable

import numpy as np
from ase import Atoms, units
from ase.md.velocitydistribution import Stationary, force_temperature
from ase.md.verlet import VelocityVerlet

from mpi_train.records import Floats
from mpi_train.simulation import guards

Random = np.random.RandomState | np.random.Generator
THERMOSTAT_TIME, BAROSTAT_TIME = 100.0, 200.0  # fs
TYPICAL_BULK_MODULUS = 100 * units.GPa  # it only sets how fast the volume follows


def run_dynamics(
    atoms: Atoms, time_step: float, steps: int, after_step: Callable[[int], None]
) -> None:
    """Moves `atoms` by velocity Verlet, until the end or a SimulationFailed that gives the time.

    `after_step` gets each step's number, from 1 on, if its forces are finite and no atoms have
    collapsed. It may sample, use further guards, and apply the thermostat and the barostat.
    """
    integrator = VelocityVerlet(atoms, time_step * units.fs)
    for step in range(1, steps + 1):
        try:
            with guards.guarding_the_geometry():
                integrator.step()
                guards.require_finite(atoms)
                guards.require_apart(atoms)
                after_step(step)
        except guards.SimulationFailed as failure:
            raise guards.SimulationFailed(f"After {step * time_step:g} fs: {failure}") from None


def time_step_for(atoms: Atoms) -> float:
    """One that is short enough for the vibrations of the lightest atom."""
    lightest = atoms.get_masses().min()
    return 0.5 if lightest < 5 else 1.0 if lightest < 20 else 2.0


def thermal_momenta(atoms: Atoms, temperature: float, random: Random, part: float = 1.0) -> Floats:
    """[atoms, 3], from Maxwell and Boltzmann's distribution, with `part` of its variance."""
    widths = np.sqrt(part * atoms.get_masses() * units.kB * temperature)[:, None]
    return widths * random.standard_normal((len(atoms), 3))


def start_at_temperature(atoms: Atoms, temperature: float, random: Random) -> None:
    """Draws momenta of just that temperature, without drift or rotation, for constant energy."""
    atoms.set_momenta(thermal_momenta(atoms, temperature, random))
    Stationary(atoms)
    if not atoms.pbc.any():  # a molecule's rotation would keep its energy to itself
        arms, masses = atoms.positions - atoms.get_center_of_mass(), atoms.get_masses()[:, None]
        inertia = np.vdot(masses * arms, arms) * np.eye(3) - (masses * arms).T @ arms
        spin = np.linalg.lstsq(inertia, atoms.get_angular_momentum(), rcond=1e-6)[0]
        atoms.set_velocities(atoms.get_velocities() - np.cross(spin, arms))
    force_temperature(atoms, temperature)


def apply_thermostat(atoms: Atoms, temperature: float, time: float, random: Random) -> None:
    """Langevin's friction and noise over `time`, exactly. An infinite one draws new momenta."""
    kept, masses = np.exp(-time / THERMOSTAT_TIME), atoms.get_masses()[:, None]
    momenta = kept * atoms.get_momenta() + thermal_momenta(atoms, temperature, random, 1 - kept**2)
    if not atoms.constraints:
        momenta -= masses * momenta.sum(axis=0) / masses.sum()
    atoms.set_momenta(momenta)


def apply_barostat(atoms: Atoms, pressure: float, time: float) -> None:
    """Berendsen's scaling over `time`. It is too slight to be worth computing the forces again."""
    excess = -atoms.get_stress(include_ideal_gas=True)[:3].mean() - pressure * units.GPa
    strain = np.clip(excess / TYPICAL_BULK_MODULUS * time / BAROSTAT_TIME / 3, -1e-3, 1e-3)
    atoms.set_cell(atoms.cell * (1 + strain), scale_atoms=True)
    atoms.calc.atoms = atoms.copy()
