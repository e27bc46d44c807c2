"""A short hot run: whether the structure survives, the energy's drift, and the pair distances."""

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import Calculator
from ase.md.velocitydistribution import force_temperature

from mpi_train.config.properties import CalculationOptions
from mpi_train.records import Floats
from mpi_train.simulation.dynamics import run_dynamics, start_at_temperature, time_step_for
from mpi_train.simulation.guards import SimulationFailed, require_temperature_near
from mpi_train.simulation.structures import pair_distances
from mpi_train.tables import Row
from mpi_train.workflows.properties.results import NoValue

HEATING_PART = 0.25  # of the steps; the rest are at constant energy
CORRECTIONS = 2  # of the total energy, in that part
SAMPLE_EVERY = 5  # steps
RDF_EDGES = np.linspace(0, 6, 121)  # Å
LARGEST_ENERGY_CHANGE = 0.1  # eV/atom, at what should be constant energy


def hot_run(
    structure: Atoms, calculator: Calculator, repeats: list[int], options: CalculationOptions
) -> Row:
    """Heats a supercell, and measures it in ps, K, Å and meV/atom. The drift is in meV/atom/ps."""
    atoms = structure.repeat(repeats)
    if len(atoms) == 1:
        raise NoValue("A single atom has no temperature.")
    atoms.calc = calculator
    # From a minimum, half of the energy becomes potential.
    start_at_temperature(atoms, 2 * options.temperature, np.random.default_rng(options.seed))
    sites, expected = atoms.get_positions(), []
    time_step, heating = time_step_for(atoms), int(HEATING_PART * options.md_steps)
    energies, temperatures, counts, closest = [], [], [], []

    def heat_or_measure(step: int) -> None:
        if step < heating:
            expected.append(_expected_temperature(atoms, sites))
            if len(expected) == heating // CORRECTIONS:
                now, lack = atoms.get_temperature(), options.temperature - np.mean(expected)
                force_temperature(atoms, max(now + 2 * lack, now / 4))
                expected.clear()
            return
        energies.append(atoms.get_total_energy() / len(atoms))
        temperatures.append(atoms.get_temperature())
        if abs(change := energies[-1] - energies[0]) > LARGEST_ENERGY_CHANGE:
            raise SimulationFailed(f"The total energy had changed by {change:.2g} eV/atom.")
        require_temperature_near(atoms, options.temperature)
        if step % SAMPLE_EVERY == 0:
            distances = pair_distances(atoms, RDF_EDGES[-1])[1]
            counts.append(np.histogram(distances, RDF_EDGES)[0])
            closest.append(distances.min(initial=np.inf))

    heat_or_measure(0)
    try:
        run_dynamics(atoms, time_step, options.md_steps, heat_or_measure)
    except SimulationFailed as failure:
        raise NoValue(f"The hot run exploded. {failure}") from None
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


def _expected_temperature(atoms: Atoms, sites: Floats) -> float:
    """K: the mean that this total energy will give, by the virial theorem.

    The kinetic energy alone swings too much for a short run. Its sum with the virial hardly does.
    """
    virial = -np.vdot(atoms.get_forces(), atoms.positions - sites) / 2
    return float(atoms.get_kinetic_energy() + virial) / (3 * len(atoms) * units.kB)


def _normalized(counts: Floats, atoms: Atoms) -> Floats:
    """g(r) for a crystal. Anything with vacuum has no density, and gets neighbours per Å."""
    if not atoms.pbc.all():
        return counts / len(atoms) / np.diff(RDF_EDGES)
    shells = 4 / 3 * np.pi * np.diff(RDF_EDGES**3)
    return counts / len(atoms) / (shells * len(atoms) / atoms.cell.volume)
