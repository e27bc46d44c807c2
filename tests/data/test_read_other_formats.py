"""VASP, DeePMD, and what is read through ASE."""

import gzip
import pickle
import shutil

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from numpy.testing import assert_allclose

from mpi_train.data.readers import files_of
from mpi_train.records import Frame, Origin
from tests.data.reading import FORCES, assert_same_frame, read, refusal, saved
from tests.data.vasp_samples import outcar_text, vasprun_text

TENSOR = np.array([[1.0, 4, 6], [4, 2, 5], [6, 5, 3]])
EXPECTED = Frame(
    numbers=np.array([20, 1]),
    positions=np.array([[0.0, 0, 0], [0, 0, 2]]),
    cell=np.diag([4.0, 5, 10]),
    pbc=np.ones(3, dtype=bool),
    origin=Origin("", 0),
    energy=-1.5,
    forces=np.array(FORCES),
    stress=-TENSOR / 1602.1766208,
)
VASP = pytest.mark.parametrize(
    ("name", "text"), [("OUTCAR", outcar_text), ("vasprun.xml", vasprun_text)]
)


@VASP
def test_vasp_gives_free_energies_of_converged_steps(tmp_path, name, text):
    content = text(iterations=(2, 3, 1)).encode()
    for path in saved(tmp_path, content, name), saved(tmp_path, gzip.compress(content), "renamed"):
        frames, notes = read(path)
        assert_same_frame(frames[0], EXPECTED)
        assert [(frame.origin.frame, frame.energy) for frame in frames] == [(0, -1.5), (2, -3.5)]
        assert [("not converge" in why, n) for why, n in notes.left_out.items()] == [(True, 1)]


@VASP
def test_a_stopped_vasp_run_gives_its_whole_steps_on_request(tmp_path, name, text):
    path = saved(tmp_path, text()[: text().rindex("-0.5")], name)
    assert "frame 1: " in refusal(path)
    assert [frame.energy for frame in read(path, skip_bad_frames=True)[0]] == [-1.5]


@VASP
def test_an_overflow_in_vasp_costs_only_its_step(tmp_path, name, text):
    path = saved(tmp_path, text().replace(" -0.5", " ******** ", 1).replace("* 00000", "*"), name)
    assert "'********'" in refusal(path)
    assert [frame.energy for frame in read(path, skip_bad_frames=True)[0]] == [-2.5]


def test_vasprun_under_pressure_gives_the_energy_and_not_the_enthalpy(tmp_path):
    frames, _ = read(saved(tmp_path, vasprun_text(pressure=100), "vasprun.xml"))
    assert_same_frame(frames[0], EXPECTED)


def test_outcar_numbers_that_run_together(tmp_path):
    text = outcar_text(stress="-10000.00000-20000.00000300000.00000 0.00000 0.00000 0.00000")
    frames, _ = read(saved(tmp_path, text, "OUTCAR"))
    assert_allclose(np.diag(frames[0].stress) * 1602.1766208, [1e4, 2e4, -3e5])


def labelled_atoms():
    atoms = Atoms("CaH", EXPECTED.positions, cell=EXPECTED.cell, pbc=True)
    atoms.set_constraint(FixAtoms([0]))
    stress = EXPECTED.stress[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
    atoms.calc = SinglePointCalculator(atoms, energy=-1.5, forces=EXPECTED.forces, stress=stress)
    return atoms


@pytest.mark.parametrize("name", ["a@1.traj", "a@1.db", "a.json", "a.pkl"])
def test_ase_files_keep_the_forces_on_fixed_atoms(tmp_path, name):
    images = [labelled_atoms(), labelled_atoms()]
    path = tmp_path / name.replace("@", "")
    if name.endswith(".pkl"):
        path.write_bytes(pickle.dumps(images))
    else:
        ase.io.write(path, images, parallel=False)
    frames, _ = read(path.rename(tmp_path / name), keep_extras=True)
    assert len(frames) == 2
    assert_same_frame(frames[1], EXPECTED)
    assert frames[1].arrays["move_mask"].tolist() == [False, True]


def test_a_database_row_gives_its_own_keys(tmp_path):
    database = ase.db.connect(tmp_path / "a.db", serial=True)
    database.write(
        Atoms("CaH", EXPECTED.positions),
        REF_energy=3.0,
        config_weight=2.0,
        data={"REF_forces": np.array(FORCES)},
    )
    (frame,), _ = read(tmp_path / "a.db")
    assert (frame.energy, frame.forces.tolist(), frame.weights) == (3, FORCES, (2, 2, 2))


def test_a_key_that_competes_with_the_calculator(tmp_path):
    atoms = labelled_atoms()
    atoms.info["energy"] = 4.0
    path = saved(tmp_path, pickle.dumps([atoms]), "a.pkl")
    assert "--energy_key info:energy or --energy_key energy" in refusal(path)
    assert [read(path, energy_key=key)[0][0].energy for key in ("info:energy", "energy")] == [
        4,
        -1.5,
    ]


def test_pickled_atoms_that_share_a_calculator_are_refused(tmp_path):
    first, moved = labelled_atoms(), labelled_atoms()
    moved.positions[1, 2] += 0.1
    moved.calc = first.calc
    message = refusal(saved(tmp_path, pickle.dumps([first, moved]), "a.pkl"))
    assert "frame 1: the calculator's results are those of another structure" in message


def test_a_cut_off_trajectory_is_refused(tmp_path):
    ase.io.write(tmp_path / "a.traj", [labelled_atoms()] * 3, parallel=False)
    path = saved(tmp_path, (tmp_path / "a.traj").read_bytes()[:-40], "a.traj")
    assert "frame 2: " in refusal(path)


@pytest.fixture
def system(tmp_path):
    """Mixed types: two frames of CaH, with a padding atom between the two."""
    saved(tmp_path, "0\n0\n0\n", "type.raw")
    saved(tmp_path, "H\nunused\nCa\n", "type_map.raw")
    arrays = {
        "real_atom_types": [2, -1, 0],
        "coord": np.insert(EXPECTED.positions, 1, np.nan, axis=0),
        "force": np.insert(EXPECTED.forces, 1, 9, axis=0),
        "box": EXPECTED.cell,
        "virial": -200 * EXPECTED.stress,
        "energy": -1.5,
    }
    (tmp_path / "set.000").mkdir()
    for name, values in arrays.items():
        np.save(tmp_path / "set.000" / name, [np.ravel(values)] * 2)
    return tmp_path


def test_deepmd_with_mixed_types_and_virials(system):
    for paths in [system], sorted(system.iterdir()):  # the second is a shell's system/*
        frames, _ = read(*paths)
        assert len(frames) == 2
        assert_same_frame(frames[1], EXPECTED)
    assert set(files_of(system)) == {path for path in system.rglob("*") if path.is_file()}


def test_one_set_of_a_deepmd_system_can_be_named(system):
    shutil.copytree(system / "set.000", system / "set.001")
    np.save(system / "set.001" / "energy.npy", [7.0, 8.0])
    assert [frame.energy for frame in read(system / "set.001")[0]] == [7, 8]
    assert {path.parent for path in files_of(system / "set.001")} == {system, system / "set.001"}
    assert len(read(system / "set.001", system)[0]) == 4


@pytest.mark.parametrize(
    ("name", "content", "part"),
    [
        ("type_map.raw", None, "no type_map.raw"),
        ("type_map.raw", b"H O", "type 2 is not among"),
        ("type_map.raw", b"H O OW", "'OW' is not an element"),
        ("set.000/box.npy", None, "nopbc"),
        ("set.000/force.npy", b"\x93NUMPY", "force.npy: cut off"),
        ("set.000/energy.npy", np.zeros(3), "not 2 frame(s)"),
        ("set.000/energy.npy", np.array([1, None]), "not an array of numbers"),
        ("set.000/energy.npy", np.array([1, np.nan]), "set.000, frame 1: energy.npy has 'nan'"),
    ],
)
def test_a_damaged_deepmd_system(system, name, content, part):
    if content is None:
        (system / name).unlink()
    elif isinstance(content, bytes):
        saved(system, content, name)
    else:
        np.save(system / name, content)
    assert part in refusal(system)
