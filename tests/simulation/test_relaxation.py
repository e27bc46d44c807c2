"""Relaxation with ASE's EMT, against a direct search for the lowest energy."""

import pytest
from ase.build import bulk, molecule
from ase.calculators.emt import EMT
from scipy.optimize import minimize_scalar

from mpi_train.simulation.guards import SimulationFailed
from mpi_train.simulation.relaxation import relaxed
from mpi_train.simulation.structures import without_false_periods
from tests.simulation.calculators import Attracting, NotFinite


def test_a_cell_relaxes_to_the_lowest_energy_and_only_if_asked():
    start = bulk("Cu", a=3.7)
    best = minimize_scalar(lambda a: EMT().get_potential_energy(bulk("Cu", a=a)), (3.5, 3.7)).x
    found = relaxed(start, EMT(), 1e-4, 50, with_cell=True)
    assert found.cell.array == pytest.approx(bulk("Cu", a=best).cell.array, abs=1e-4)
    assert relaxed(start, EMT(), 1e-4, 50) == start == bulk("Cu", a=3.7)


@pytest.mark.parametrize(
    ("calculator", "steps", "message"),
    [
        (EMT(), 1, "did not converge in 1 steps"),
        (Attracting(sigma=2.6, epsilon=0.05), 500, "collapsed|times its volume"),
        (NotFinite(), 500, "not finite"),
    ],
)
def test_a_failed_relaxation_says_why(calculator, steps, message):
    with pytest.raises(SimulationFailed, match=message):
        relaxed(bulk("Cu", a=3.7), calculator, 5e-4, steps, with_cell=True)


def test_a_molecule_in_a_periodic_box_is_a_molecule_in_one_piece():
    water = molecule("H2O", cell=[9, 9, 9], pbc=True)
    water.wrap()  # across the faces
    found = without_false_periods(water)
    assert not found.pbc.any()
    assert found.get_all_distances() == pytest.approx(molecule("H2O").get_all_distances())
