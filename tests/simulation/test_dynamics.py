"""Dynamics with ASE's EMT, against the laws of conservation and of equipartition."""

import numpy as np
import pytest
from ase import units
from ase.build import bulk, molecule
from ase.calculators.emt import EMT

from mpi_train.simulation import dynamics, guards
from tests.simulation.calculators import Attracting, NotFinite


def copper(calculator, repeats=(1, 1, 1), temperature=800):
    atoms = bulk("Cu", cubic=True) * repeats
    atoms.calc = calculator
    dynamics.start_at_temperature(atoms, temperature, np.random.RandomState(0))
    return atoms


def test_energy_is_conserved_to_second_order_in_the_time_step():
    def largest_change(time_step):
        atoms, seen = copper(EMT()), []
        first = atoms.get_total_energy()
        steps, energy = round(60 / time_step), atoms.get_total_energy
        dynamics.run_dynamics(atoms, time_step, steps, lambda _: seen.append(energy() - first))
        assert len(seen) == steps and np.abs(atoms.get_momenta().sum(axis=0)).max() < 1e-10
        return np.abs(seen).max()

    coarse, fine = largest_change(4), largest_change(2)
    assert coarse / fine == pytest.approx(4, rel=0.1) and fine < 1e-3


def test_a_run_reaches_its_temperature_and_pressure():
    def couple(step):
        dynamics.apply_barostat(atoms, 10, 5)
        dynamics.apply_thermostat(atoms, 800, 5, random)
        stress = atoms.get_stress(include_ideal_gas=True)
        seen.append((atoms.get_temperature(), -stress[:3].mean() / units.GPa))

    atoms, random, seen = copper(EMT(), (2, 2, 1), 100), np.random.RandomState(0), []
    dynamics.run_dynamics(atoms, 5, 300, couple)
    temperature, pressure = np.mean(seen[100:], axis=0)
    assert temperature == pytest.approx(800, rel=0.2) and pressure == pytest.approx(10, abs=0.5)


def test_a_molecule_starts_without_drift_or_rotation():
    atoms = molecule("CH3OH")
    dynamics.start_at_temperature(atoms, 500, np.random.default_rng(0))
    assert atoms.get_temperature() == pytest.approx(500)
    motion = [atoms.get_momenta().sum(axis=0), atoms.get_angular_momentum()]
    assert np.abs(motion).max() < 1e-10


@pytest.mark.parametrize(
    ("calculator", "guard", "message"),
    [
        (NotFinite(), lambda atoms: None, "After 2 fs: .* not finite"),
        (Attracting(sigma=2.3, epsilon=0.02), lambda atoms: None, "collapsed"),
        (EMT(), lambda atoms: guards.require_forces_below(atoms, 0.5), "A force had risen"),
        (EMT(), lambda atoms: guards.require_temperature_near(atoms, 100), "After 2 fs: The temp"),
        (EMT(), lambda atoms: guards.require_volume_near(atoms, 10), "4.7 times its volume"),
    ],
)
def test_an_explosion_says_when_and_why(calculator, guard, message):
    atoms = copper(calculator)
    with pytest.raises(guards.SimulationFailed, match=message):
        dynamics.run_dynamics(atoms, 2, 500, lambda _: guard(atoms))
