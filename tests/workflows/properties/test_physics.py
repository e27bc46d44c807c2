"""Each calculation, with ASE's EMT and with calculators that go wrong."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, diamond100, fcc111, graphene, molecule
from ase.calculators.emt import EMT

from mpi_train.config.properties import CalculationOptions
from mpi_train.simulation.guards import SimulationFailed
from mpi_train.simulation.relaxation import relaxed
from mpi_train.workflows.properties.elasticity import elastic_tensor, equation_of_state, hill_moduli
from mpi_train.workflows.properties.hot_run import hot_run
from mpi_train.workflows.properties.phonons import phonons
from mpi_train.workflows.properties.results import NoValue, committee_result, empty_result
from mpi_train.workflows.properties.structures import describe_relaxed, structure_from
from mpi_train.workflows.properties.vacancies import pure_element, remove_atom, reservoirs
from tests.simulation.calculators import Attracting, NotFinite

OPTIONS = CalculationOptions(md_steps=60, temperature=600)


def relax(atoms):
    return relaxed(atoms, EMT(), OPTIONS.fmax, OPTIONS.relax_steps, with_cell=True)


@pytest.fixture(scope="module")
def copper():
    return relax(bulk("Cu", a=3.7))


def test_the_equation_of_state_and_the_tensor_give_one_bulk_modulus(copper):
    tensor = np.array(elastic_tensor(copper, EMT(), OPTIONS)["elastic_tensor"])
    modulus = equation_of_state(copper, EMT(), OPTIONS)["bulk_modulus"]
    assert modulus == pytest.approx(tensor[:3, :3].mean(), rel=0.01)
    assert describe_relaxed(copper)["conventional_cell_lengths"] == pytest.approx([3.59] * 3, 1e-3)


def test_hills_moduli_of_an_isotropic_solid_are_its_own():
    lame, shear = 60, 25
    tensor = np.diag([2.0 * shear] * 3 + [shear] * 3)
    tensor[:3, :3] += lame
    assert hill_moduli(tensor) == pytest.approx(
        {
            "shear_modulus": shear,
            "youngs_modulus": shear * (3 * lame + 2 * shear) / (lame + shear),
            "poisson_ratio": lame / (2 * (lame + shear)),
        }
    )


def test_an_unstable_crystal_has_imaginary_phonons_and_no_moduli(copper):
    simple_cubic = relax(bulk("Cu", "sc", a=2.4))
    elastic = elastic_tensor(simple_cubic, EMT(), OPTIONS)
    assert not elastic["is_elastically_stable"] and "shear_modulus" not in elastic
    assert phonons(simple_cubic, EMT(), [4, 4, 4])["lowest_phonon"] < -1
    assert phonons(copper, EMT(), [4, 4, 4])["lowest_phonon"] == 0


def test_a_conventional_cell_has_the_bands_of_the_primitive_one(copper):
    cubic = relax(bulk("Cu", a=3.7, cubic=True))
    one, other = phonons(copper, EMT(), [4, 4, 4]), phonons(cubic, EMT(), [2, 2, 2])
    first, second = (found["phonon_bands"][0] for found in (one, other))
    assert first["ends"] == second["ends"] == ["G", "X"]
    assert first["frequencies"][-1] == pytest.approx(second["frequencies"][-1], rel=0.002)


def test_the_easiest_of_several_sites_is_taken():
    slab = structure_from("slab", fcc111("Cu", (1, 1, 3), vacuum=8, periodic=True)).atoms
    slab = relax(slab[[1, 0, 2]])
    found = remove_atom(slab, EMT(), "Cu", [2, 2, 1], OPTIONS)
    assert (found["sites"], found["atom"]) == (2, 1)  # at the surface, and not the first atom


def test_a_hot_run_keeps_its_energy_and_counts_twelve_neighbours(copper):
    found = hot_run(copper, EMT(), [3, 3, 3], OPTIONS)
    assert abs(found["energy_drift"]) < 1
    r, g = (np.array(found["hot_run"][key]) for key in ("distances", "radial_distribution"))
    neighbours = (4 * np.pi * r**2 * 0.05 * g / copper.get_volume())[r < 3.1].sum()
    assert neighbours == pytest.approx(12, abs=0.3)


@pytest.mark.parametrize("element", ["Cu", "Au"])
def test_a_hot_run_has_the_temperature_that_was_asked_for(element):
    crystal = relax(bulk(element))
    found = hot_run(crystal, EMT(), [2, 2, 3], CalculationOptions(temperature=600))
    assert found["mean_temperature"] == pytest.approx(600, rel=0.06)


def test_a_failed_search_for_symmetry_costs_one_value(copper, monkeypatch):
    def fail(*_, **__):
        raise Exception("too close distance between atoms")

    monkeypatch.setattr("spglib.get_symmetry_dataset", fail)
    with pytest.raises(NoValue, match="symmetry"):
        describe_relaxed(relax(copper))
    with pytest.raises(NoValue, match="symmetry"):
        phonons(copper, EMT(), [2, 2, 2])


def test_a_sheet_takes_its_own_atom_and_a_slab_does_not():
    given = [graphene(vacuum=8), bulk("C"), diamond100("C", (1, 1, 6), vacuum=8), molecule("C2H2")]
    given = [structure_from("", atoms) for atoms in given]
    assert [reservoirs(index, "C", given) for index in range(4)] == [[0], [1], [1], [0, 1]]
    assert reservoirs(0, "C", given[2:]) == reservoirs(1, "C", given[2:]) == []


def test_what_goes_wrong_has_a_reason_and_no_number(copper):
    with pytest.raises(SimulationFailed, match="not finite"):
        phonons(copper, NotFinite(), [2, 2, 2])
    with pytest.raises(NoValue, match=r"exploded\. After"):
        hot_run(copper, Attracting(sigma=2.6, epsilon=0.05), [2, 2, 2], OPTIONS)
    with pytest.raises(NoValue, match="no minimum"):
        equation_of_state(bulk("Cu", a=3.3), EMT(), OPTIONS)


def test_a_slab_relaxes_in_its_plane_and_has_bands_there():
    layer = structure_from("layer", fcc111("Cu", (1, 1, 1), vacuum=6, periodic=True))
    atoms = relax(layer.atoms)
    a, b, c = describe_relaxed(atoms)["cell_lengths"]
    assert layer.kind == "slab" and a == pytest.approx(b) and a < 2.5 and c is None
    bands = phonons(atoms, EMT(), layer.repeats(8))["phonon_bands"]
    assert [own["ends"][1] for own in bands] == ["M", "K", "G"]


def test_a_wire_has_bands_along_it():
    chain = structure_from("chain", Atoms("Au", cell=[12, 12, 2.6], pbc=True))
    atoms = relax(chain.atoms)
    (segment,) = phonons(atoms, EMT(), chain.repeats(10))["phonon_bands"]
    assert segment["q_points"][-1] == pytest.approx([0, 0, 0.5 / atoms.cell[2, 2]], abs=1e-5)


def test_pure_elements_are_the_usual_ones_or_none():
    assert pure_element("O").kind == "molecule" and pure_element("Si").name == "Si in Fd-3m"
    assert pure_element("P") is None and pure_element("Mn") is None


def test_a_committee_has_no_number_where_one_member_failed():
    first = empty_result() | {"bulk_modulus": 100, "vacancy_energy": {"Cu": 1, "Au": 1}}
    second = empty_result() | {"bulk_modulus": 110, "vacancy_energy": {"Cu": 2, "Au": None}}
    second["missing"]["vacancies"] = "Au: It failed."
    result = committee_result([first, second])
    assert (result["bulk_modulus"], result["spread"]["bulk_modulus"]) == (105, 5)
    assert result["vacancy_energy"] == {"Cu": 1.5, "Au": None}
    assert result["missing"] == {"vacancies": "Member 1: Au: It failed."}
