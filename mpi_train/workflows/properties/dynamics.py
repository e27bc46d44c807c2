"""A short hot run: whether the structure survives, the energy's drift, and the pair distances."""

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import Calculator
from ase.md.velocitydistribution import Stationary, force_temperature
from ase.md.verlet import VelocityVerlet

from mpi_train.config.properties import CalculationOptions
from mpi_train.errors import InputError
from mpi_train.records import Floats
from mpi_train.simulation.relaxation import NoValue, pair_distances, require_apart, require_finite
from mpi_train.tables import Row

HEATING_PART = 0.25  # of the steps; the rest are at constant energy
CORRECTIONS = 2  # of the total energy, in that part
SAMPLE_EVERY = 5  # steps
RDF_EDGES = np.linspace(0, 6, 121)  # Å
LARGEST_ENERGY_CHANGE = 0.1  # eV/atom, at what should be constant energy
LARGEST_HEATING = 5  # times the temperature that was asked for


def hot_run(
    structure: Atoms, calculator: Calculator, repeats: list[int], options: CalculationOptions
) -> Row:
    """In ps, K, Å and meV/atom. The drift is the slope of the total energy, in meV/atom/ps."""
    atoms = structure.repeat(repeats)
    if len(atoms) == 1:
        raise NoValue("A single atom has no temperature.")
    atoms.calc = calculator
    # From a minimum, half of the energy becomes potential.
    _draw_momenta(atoms, 2 * options.temperature, options.seed)
    sites, expected = atoms.get_positions(), []
    time_step, heating = time_step_for(atoms), int(HEATING_PART * options.md_steps)
    dynamics = VelocityVerlet(atoms, time_step * units.fs)
    energies, temperatures, counts, closest = [], [], [], []
    try:
        for _ in dynamics.irun(options.md_steps):
            require_finite(atoms)
            require_apart(atoms)
            if dynamics.nsteps < heating:
                expected.append(_expected_temperature(atoms, sites))
                if len(expected) == heating // CORRECTIONS:
                    now, lack = atoms.get_temperature(), options.temperature - np.mean(expected)
                    force_temperature(atoms, max(now + 2 * lack, now / 4))
                    expected.clear()
                continue
            energies.append(atoms.get_total_energy() / len(atoms))
            temperatures.append(atoms.get_temperature())
            _require_calm(energies[-1] - energies[0], temperatures[-1], options.temperature)
            if dynamics.nsteps % SAMPLE_EVERY == 0:
                distances = pair_distances(atoms, RDF_EDGES[-1])[1]
                counts.append(np.histogram(distances, RDF_EDGES)[0])
                closest.append(distances.min(initial=np.inf))
    except (NoValue, InputError) as error:
        reason = error if isinstance(error, NoValue) else "Atoms overlapped or flew apart."
        time = dynamics.nsteps * time_step
        raise NoValue(f"The hot run exploded after {time:g} fs. {reason}") from None
    if not np.isfinite(max(closest)):
        raise NoValue("The structure fell apart into single atoms.")
    times = 1e-3 * time_step * np.arange(len(energies))
    changes = 1e3 * (np.array(energies) - energies[0])
    return {
        "energy_drift": float(np.polyfit(times, changes, 1)[0]),
        "mean_temperature": float(np.mean(temperatures)),
        "shortest_distance": float(min(closest)),
        "hot_run": {
            "time_step": time_step,  # fs
            "times": times.round(6).tolist(),
            "energies": changes.round(4).tolist(),
            "distances": ((RDF_EDGES[1:] + RDF_EDGES[:-1]) / 2).round(4).tolist(),
            "radial_distribution": _normalized(np.mean(counts, axis=0), atoms).round(4).tolist(),
        },
    }


def time_step_for(atoms: Atoms) -> float:
    """In fs: short enough for the vibrations of the lightest atom."""
    lightest = atoms.get_masses().min()
    return 0.5 if lightest < 5 else 1.0 if lightest < 20 else 2.0


def _draw_momenta(atoms: Atoms, temperature: float, seed: int) -> None:
    """ASE's own function broadcasts over MPI, and would wait for ranks that do other work."""
    widths = np.sqrt(atoms.get_masses() * units.kB * temperature)[:, None]
    atoms.set_momenta(widths * np.random.default_rng(seed).standard_normal((len(atoms), 3)))
    Stationary(atoms)
    if not atoms.pbc.any():  # a molecule's rotation would keep its energy to itself
        arms, masses = atoms.positions - atoms.get_center_of_mass(), atoms.get_masses()[:, None]
        inertia = np.vdot(masses * arms, arms) * np.eye(3) - (masses * arms).T @ arms
        spin = np.linalg.lstsq(inertia, atoms.get_angular_momentum(), rcond=1e-6)[0]
        atoms.set_velocities(atoms.get_velocities() - np.cross(spin, arms))
    force_temperature(atoms, temperature)


def _expected_temperature(atoms: Atoms, sites: Floats) -> float:
    """K: the mean that this total energy will give, by the virial theorem.

    The kinetic energy alone swings too much for a short run. Its sum with the virial hardly does.
    """
    virial = -np.vdot(atoms.get_forces(), atoms.positions - sites) / 2
    return float(atoms.get_kinetic_energy() + virial) / (3 * len(atoms) * units.kB)


def _require_calm(energy_change: float, temperature: float, target: float) -> None:
    if abs(energy_change) > LARGEST_ENERGY_CHANGE:
        raise NoValue(f"The total energy had changed by {energy_change:.2g} eV/atom.")
    if temperature > LARGEST_HEATING * target:
        raise NoValue(f"The temperature had risen to {temperature:.0f} K.")


def _normalized(counts: Floats, atoms: Atoms) -> Floats:
    """g(r) for a crystal. Anything with vacuum has no density, and gets neighbours per Å."""
    if not atoms.pbc.all():
        return counts / len(atoms) / np.diff(RDF_EDGES)
    shells = 4 / 3 * np.pi * np.diff(RDF_EDGES**3)
    return counts / len(atoms) / (shells * len(atoms) / atoms.cell.volume)
