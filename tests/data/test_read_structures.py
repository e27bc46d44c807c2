"""Structures are read as they are written, or refused."""

import json

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.symbols import Symbols

from tests.data.reading import doubt, read, read_to_predict, refusal, saved


def formula(folder, text, name):
    (frame,), _ = read_to_predict(saved(folder, text, name))
    return Symbols(frame.numbers).get_chemical_formula()


def poscar(title="x", species="", counts="1 1"):
    return f"{title}\n2.84\n1 0 0\n0 1 0\n0 0 1\n{species}{counts}\nDirect\n0 0 0\n.5 .5 .5\n"


def cif(sites, columns="label type_symbol", group="F m -3 m", number=225, angle=90, more=""):
    cell = "".join(f"_cell_length_{axis} 5.4\n" for axis in "abc")
    cell += "".join(f"_cell_angle_{name} {angle}\n" for name in ("alpha", "beta", "gamma"))
    names = ["fract_x", "fract_y", "fract_z", *columns.split()]
    loop = "".join(f"_atom_site_{name}\n" for name in names)
    symmetry = f"_symmetry_space_group_name_H-M '{group}'\n_symmetry_Int_Tables_number {number}\n"
    return f"data_x\n{more}{symmetry}{cell}loop_\n{loop}{sites}\n"


CRISTOBALITE = "0 0 0 Si Si\n.125 .125 .125 O O"
MIRROR = "loop_\n_space_group_symop_operation_xyz\n'x,y,z'\n'x,y,-z'\n"


def test_a_poscar_counts_each_of_its_species(tmp_path):
    assert "names 3 species" in refusal(saved(tmp_path, poscar(species="Fe O N\n"), "POSCAR"))
    assert "lacks its species" in refusal(saved(tmp_path, poscar()[:20], "POSCAR"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (poscar(species="Fe1 Fe2\n"), "Fe2"),
        (poscar(species="Fe_up Na_pv/6a2f546d\n"), "FeNa"),
        (poscar("Fe Al"), "AlFe"),
        (poscar("Fe2", counts="2"), "Fe2"),
    ],
)
def test_a_poscars_species(tmp_path, text, expected):
    assert formula(tmp_path, text, "POSCAR") == expected


@pytest.mark.parametrize("title", ["BCC Fe", "No title", "B2 FeAl", "SiO2", "Fe"])
def test_a_title_is_not_searched_for_elements(tmp_path, title):
    assert "line above the counts" in refusal(saved(tmp_path, poscar(title), "POSCAR"))
    saved(tmp_path, " TITEL  = PAW_PBE Fe_pv 02Aug2007\n TITEL  = PAW_PBE Al 04Jan2001\n", "POTCAR")
    assert formula(tmp_path, poscar(title), "POSCAR") == "AlFe"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (cif("0 0 0 Ni1 Ni 0.55\n0 0 0 Fe1 Fe 0.45", "label type_symbol occupancy"), "(0.55)"),
        (cif("0 0 0 Ni1 1\n.5 .5 .5 H1 0.1(1)", "label occupancy"), "'H1' is partly occupied"),
        (cif("0 0 0 Ni1 Ni\n.5 .5 0 Fe1 Fe"), "shared by several elements"),
        (cif("0 0 0 CO1", "label"), "may be Co or C"),
        (cif("0 0 0 WAT1", "label"), "'WAT1' names no element"),
        (cif("0 0 0 Cg1 C dum", "label type_symbol calc_flag"), "is a dummy"),
        (cif("0 0 0 O1 O 2", "label type_symbol attached_hydrogens"), "hydrogens without"),
        (cif(".1 .2 .25 Si Si", group="P b n m", number=62), "standard setting (P n m a)"),
        (cif(".1 .2 .3 Si Si", group="P 1 21/n 1", number=14), "standard setting (P 21/c)"),
        (cif(".1 .2 .3 Si Si", group="P 21/c", number=14, angle=80), "b as the unique axis"),
        (cif(CRISTOBALITE, group="F d -3 m", number=227), "'F d -3 m :2'"),
    ],
)
def test_a_cif_that_is_not_one_structure_is_refused(tmp_path, text, cause):
    assert cause in refusal(saved(tmp_path, text, "a.cif"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (cif("0 0 0 FE1 FE 1.0\n.5 .5 .5 O1 O2- ?", "label type_symbol occupancy"), "Fe4O4"),
        (cif("0 0 0 CO1", "label", more="_chemical_formula_sum Co\n"), "Co4"),
        (cif("0 0 0 Si Si", group="F d -3 m", number=227), "Si8"),
        (cif(".125 .125 .125 Si Si", group="F d -3 m :2", number=227), "Si8"),
        (cif(".23 .23 .23 Bi Bi", group="R -3 m", number=166, angle=57), "Bi2"),
        (cif(".125 .125 .125 Si Si", group="F d -3 m", number=227), "Si8"),
        (cif(CRISTOBALITE, group="F d -3 m S", number=227), "O16Si8"),
        (cif(".1 .25 .2 Si Si", group="P 21/n 21/m 21/a", number=62), "Si4"),
        (cif(".1 .2 .3 Si Si", group="P 1 2_1/c 1", number=14), "Si4"),
        (cif(".1 .2 .3 Si Si", group="P 1 1 m", number="?", more=MIRROR), "Si2"),
        (cif("0 0 0 Ow1\n.2 0 0 Hw1\n.5 .5 .5 fe1", "label", "P 1", 1), "HFeO"),
    ],
)
def test_a_cifs_elements_and_setting(tmp_path, text, expected):
    assert formula(tmp_path, text, "a.cif") == expected


def test_a_pdb_file_needs_whole_atoms_of_known_elements(tmp_path):
    def line(occupancy, element):
        place = "ATOM      1  CA  GLY     1       0.000   0.000   0.000"
        return f"{place}  {occupancy}  0.00{element:>12}\n"

    assert formula(tmp_path, line("0.00", "C"), "a.pdb") == "C"
    assert "partly occupied" in refusal(saved(tmp_path, line("0.50", "C"), "a.pdb"))
    assert "may be Ca or C" in refusal(saved(tmp_path, line("1.00", ""), "a.pdb"))


@pytest.mark.parametrize("name", ["orders.xyz", "orders.traj"])
def test_one_structure_in_two_magnetic_orders_is_doubted(tmp_path, name):
    def written(*states):
        frames = [bulk("Ni", a=a, cubic=True) for a, _, _ in states]
        for atoms, (_, energy, signs) in zip(frames, states, strict=True):
            atoms.calc = SinglePointCalculator(atoms, energy=energy, magmoms=0.6 * np.array(signs))
        ase.io.write(tmp_path / name, frames, parallel=False)
        return tmp_path / name

    parallel, opposed = (3.5, 0.5, [1, 1, 1, 1]), (3.5, 1.3, [1, -1, 1, -1])
    assert "0.2 eV/atom" in doubt("charge_or_spin", written(parallel, opposed))
    reversed_as_a_whole, elsewhere = (3.5, 0.6, [-1] * 4), (3.6, *opposed[1:])
    assert not read(written(parallel, reversed_as_a_whole, elsewhere))[1].doubts


def as_json(folder, **labels):
    sites = [{"species": [{"element": "Mo"}], "abc": abc} for abc in ([0, 0, 0], [0.53, 0.5, 0.5])]
    structure = {"lattice": {"matrix": (3.16 * np.eye(3)).tolist()}, "sites": sites}
    return saved(folder, json.dumps([{"structure": structure, **labels}]), "data.json")


FORCES = [[1.2, 0, 0], [-1.2, 0, 0]]


def test_key_flags_name_a_jsons_labels(tmp_path):
    path = as_json(tmp_path, dft_energy=-21.7, dft_forces=FORCES, more={"s": [1, 1, 1, 0, 0, 0]})
    assert "--energy_key energy,dft_energy" in doubt("unread_labels", path)
    flags = {"energy_key": "dft_energy", "stress_key": "more.s", "stress_unit": "GPa"}
    (frame,), _ = read(path, **flags)
    assert (frame.energy, frame.forces.tolist()) == (-21.7, FORCES)
    assert frame.stress[0, 0] == pytest.approx(1 / 160.2177)
    assert "'dft_energy'" in refusal(path, energy_key="other")


@pytest.mark.parametrize("key", [None, "energy", "outputs.energy"])
def test_mlearns_labels_are_under_outputs(tmp_path, key):
    outputs = {"energy": -21.7, "forces": FORCES, "virial_stress": [1, 2, 3, 4, 5, 6]}
    (frame,), _ = read(as_json(tmp_path, outputs=outputs), energy_key=key)
    assert (frame.energy, frame.forces.tolist()) == (-21.7, FORCES)
    kbar = [[1, 4, 6], [4, 2, 5], [6, 5, 3]]  # VASP's order and sign
    np.testing.assert_allclose(frame.stress, -np.array(kbar) / 1602.1766, rtol=1e-6)


def test_a_jsons_other_keys_are_not_passed_over(tmp_path):
    path = as_json(tmp_path, energy=-21.7, data={"forces": FORCES}, stress_free=True)
    assert "--forces_key forces,data.forces" in doubt("unread_labels", path)
    assert read(path, forces_key="forces,data.forces")[0][0].forces.tolist() == FORCES
    path = as_json(tmp_path, energy=-21.7, forces=FORCES, virial=[1, 1, 1, 0, 0, 0])
    assert "--virial_key virial" in doubt("unread_labels", path)
    path = as_json(tmp_path, energy=-1.6, energy_unit="Ry", forces=FORCES, forces_unit="eV/A")
    assert "energy_unit is 'Ry'" in doubt("units", path)


def test_forces_that_pymatgen_wrote_as_an_array(tmp_path):
    array = {"@module": "numpy", "@class": "array", "dtype": "float64", "data": FORCES}
    assert read(as_json(tmp_path, energy=-21.7, forces=array))[0][0].forces.tolist() == FORCES


def test_a_molecule_of_two_charges_is_doubted(tmp_path):
    sites = [{"species": [{"element": "O"}], "xyz": [0, 0, z]} for z in (0, 1.2)]
    entries = [{"structure": {"sites": sites, "charge": q}, "energy": q - 9.8} for q in (0, -1)]
    assert "charge -1" in doubt("charge_or_spin", saved(tmp_path, json.dumps(entries), "o2.json"))
