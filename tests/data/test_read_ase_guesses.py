"""Formats whose reader in ASE assumes a unit, or makes up an energy or an element."""

import ase.db
import numpy as np
import pytest
from ase.units import Bohr, Hartree

from tests.data.format_samples import atoms_of, random_crystals
from tests.data.reading import doubt, read, read_to_predict, refusal, saved

DUMP = (
    "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n0 4\n0 4\n0 4\n"
    "ITEM: ATOMS id type x y z fx fy fz\n1 1 0 0 0 0.2 0 0\n2 2 2 2 0 -0.2 0 0\n"
)
N2P2 = (
    "begin\nlattice 4 0 0\nlattice 0 4 0\nlattice 0 0 4\natom 0 0 0 Cu 0 0 0.2 0 0\n"
    "atom 2 2 0 Cu 0 0 -0.2 0 0\nenergy -5.1\ncharge 0\nend\n"
)
RULE = " -----\n"


def gaussian_job(orientation, has_forces=True):
    text = f" {orientation} orientation:\n{RULE * 4} 1 1 0 0.0 0.0 0.4\n 2 1 0 0.0 0.0 -0.4\n{RULE}"
    text += " SCF Done:  E(RB3LYP) =  -1.16     A.U. after    5 cycles\n"
    forces = (
        f" Center Atomic Forces (Hartrees/Bohr)\n{RULE * 2} 1 1 -0.06 0 0\n 2 1 0.06 0 0\n{RULE}"
    )
    return " Entering Gaussian System\n" + text + forces * has_forces + " 1\\1\\GINC-A\\\\@\n\n"


def test_a_lammps_dump_has_no_elements_energy_or_units(tmp_path):
    path, types = saved(tmp_path, DUMP, "md.dump"), {"type_map": ("Cu", "Au")}
    assert "--type_map" in refusal(path)
    assert "--forces_unit" in doubt("units", path, **types)
    (frame,), notes = read(path, forces_unit="eV/A", **types)
    assert (frame.numbers.tolist(), frame.energy, notes.doubts) == ([29, 79], None, {})
    (frame,), notes = read(saved(tmp_path, "ITEM: UNITS\nreal\n" + DUMP, "md.dump"), **types)
    assert frame.forces[0, 0] == pytest.approx(0.2 / 23.0605, rel=1e-5) and not notes.doubts


@pytest.mark.parametrize(
    ("length", "energy", "a", "e"), [("A", "eV", 1, 1), ("Bohr", "Ha", Bohr, Hartree)]
)
def test_n2p2_waits_for_its_units(tmp_path, length, energy, a, e):
    path = saved(tmp_path, N2P2, "input.data")
    assert "--length_unit" in refusal(tmp_path)
    (frame,), _ = read(path, length_unit=length, energy_unit=energy)
    found = [frame.cell[0, 0], frame.energy, frame.forces[0, 0]]
    assert found == pytest.approx([4 * a, -5.1 * e, 0.2 * e / a])


def test_gaussian_forces_in_other_axes(tmp_path):
    path = saved(tmp_path, gaussian_job("Standard"), "h2.log")
    assert "Geom=PrintInputOrient or NoSymm" in refusal(path)
    (frame,), notes = read_to_predict(path)
    assert frame.forces is None and frame.energy and "NoSymm" in notes.warnings[0]


def test_every_job_of_a_gaussian_log_is_read_in_its_own_units(tmp_path):
    path = saved(tmp_path, gaussian_job("Input", False) + gaussian_job("Input"), "h2.log")
    frames, _ = read(path, energy_unit="kcal/mol")
    assert frames[1].energy == pytest.approx(-1.16 * Hartree) and frames[1].forces is not None


def test_the_xsf_of_aenet_is_in_electron_volts(tmp_path):
    text = "# total energy = -5.1 eV\n\nATOMS\nH 0 0 0 0.2 0 0\nH 0.8 0 0 -0.2 0 0\n"
    (frame,), _ = read(saved(tmp_path, text, "a.xsf"))
    assert [frame.energy, frame.forces[0, 0]] == pytest.approx([-5.1, 0.2])


def test_qbox_is_in_atomic_units(tmp_path):
    vectors = "<position>1 0 0</position><velocity>0 0 0</velocity><force>0.01 0 0</force>"
    text = (
        '<fpmd:simulation xmlns:fpmd="x">\n<release> rel1_73_3 x </release>\n'
        '<species name="h">\n<symbol>H</symbol>\n'
        "<atomic_number>1</atomic_number>\n<mass>1</mass>\n</species>\n<cmd>run</cmd>\n"
        '<iteration count="1">\n<etotal>-0.5</etotal>\n<atomset>\n'
        '<unit_cell a="9 0 0" b="0 9 0" c="0 0 9"/>\n'
        f'<atom name="H1" species="h">{vectors}</atom>\n</atomset>\n</iteration>\n'
    )
    (frame,), _ = read(saved(tmp_path, text, "run.r"))
    found = [frame.positions[0, 0], frame.energy, frame.forces[0, 0]]
    assert found == pytest.approx([Bohr, -0.5 * Hartree, 0.01 * Hartree / Bohr])


@pytest.mark.parametrize(
    "metadata",
    [
        {"_distance_unit": "Ang", "_property_unit_dict": {"energy": "Ha", "forces": "Ha/Ang"}},
        {"energy_unit": "Hartree", "force_unit": "Hartree/A"},
        {"units": {"energy": "Ha", "forces": "Ha/Å"}},
    ],
)
def test_a_database_states_its_units(tmp_path, metadata):
    (written,), database = random_crystals(0, 1), ase.db.connect(tmp_path / "a.db", serial=True)
    database.write(atoms_of(written))
    database.metadata = metadata
    (frame,), _ = read(tmp_path / "a.db")
    assert frame.energy == pytest.approx(written.energy * Hartree)
    np.testing.assert_allclose(frame.forces, written.forces * Hartree)


@pytest.mark.parametrize("name", ["md.traj", "md.db"])
def test_results_of_our_calculator_are_predictions(tmp_path, name):
    atoms = atoms_of(random_crystals(0, 1)[0])
    atoms.calc.name = "mpi_train"
    ase.io.write(tmp_path / name, atoms, parallel=False)
    (frame,), notes = read(tmp_path)
    assert frame.is_left_out and "predicted_by" in next(iter(notes.left_out))
    assert read(tmp_path, energy_key="energy")[0][0].forces is not None
