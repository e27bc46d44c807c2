"""No data file runs code, and MatterSim's pickled lists of atoms are read all the same."""

import datetime
import json
import os
import pickle
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.lj import LennardJones
from ase.constraints import FixAtoms, FixBondLength
from ase.spacegroup import Spacegroup

from tests.data import format_samples as samples
from tests.data.reading import assert_same_frame, doubt, frame_text, read, refusal, saved

FRAMES = samples.random_crystals(0, 2)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.fixture
def trap(tmp_path):
    """An object that makes a folder when it is unpickled."""
    yield Call(os.mkdir, str(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_atoms_are_read_in_each_protocol(tmp_path, protocol):
    images = list(map(samples.atoms_of, FRAMES))
    images[0].info = {
        "step": np.int32(3),
        "day": datetime.date(2020, 1, 1),
        "spacegroup": Spacegroup(225),
        "source": Path("run"),
    }
    images[0].arrays["kind"] = np.array(["a", "b", "c", "d"], dtype=object)
    images[0].arrays["label"] = np.array(["Cu1", "Cu2", "Cu3", "Au1"])
    images[0].arrays["spin"] = np.asfortranarray(np.arange(12, dtype=">f4").reshape(4, 3))
    images[1].constraints = [FixAtoms([1]), FixBondLength(0, 2)]
    frames, _ = read(saved(tmp_path, pickle.dumps(images, protocol), "a.pkl"), keep_extras=True)
    frames = pickle.loads(pickle.dumps(frames))  # as on their way to another rank
    for found, expected in zip(frames, FRAMES, strict=True):
        assert_same_frame(found, expected)
    assert frames[0].info == {"step": 3}
    for name in ("kind", "label", "spin"):
        assert frames[0].arrays[name].tolist() == images[0].arrays[name].tolist()
    assert frames[1].arrays["move_mask"].tolist() == [True, False, True, True]


def test_a_live_calculator_gives_its_results(tmp_path):
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.05)
    atoms.calc = LennardJones(sigma=2.3, epsilon=0.1)
    forces = atoms.get_forces()
    (frame,), _ = read(saved(tmp_path, pickle.dumps([atoms]), "a.pkl"))
    assert (frame.energy, frame.forces.tolist()) == (atoms.get_potential_energy(), forces.tolist())


def test_atoms_that_lack_an_attribute_are_refused(tmp_path):
    atoms = samples.atoms_of(FRAMES[0])
    del atoms.arrays
    assert "cannot be read as pickle" in refusal(saved(tmp_path, pickle.dumps([atoms]), "a.pkl"))


def test_a_folder_or_a_glob_gives_every_pickle_of_a_file(tmp_path):
    saved(tmp_path, b"".join(pickle.dumps(samples.atoms_of(frame)) for frame in FRAMES), "a.pkl")
    for source in (tmp_path, tmp_path / "*.pkl"):
        found = [(frame.energy, bool(frame.remarks)) for frame in read(source)[0]]
        assert found == [(FRAMES[0].energy, False), (FRAMES[1].energy, True)]


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_that_calls_a_function_is_refused(tmp_path, trap, protocol):
    atoms = samples.atoms_of(FRAMES[0])
    atoms.info["note"] = trap
    source = f"import os; os.mkdir({str(tmp_path / 'ran')!r})"
    for content in (trap, [atoms], np.array([trap]), Call(exec, source), Call(np.load, "a.npy")):
        path = saved(tmp_path, pickle.dumps(content, protocol), "a.pkl")
        assert "could run code" in refusal(path, skip_bad_frames=True)


def test_nothing_is_reached_through_ase(tmp_path, trap):
    name = b"os.mkdir"  # as an attribute of one of ASE's modules, which protocol 4 allows
    call = b"\x80\x04case.io.formats\n%s\n(V%s\ntR." % (name, bytes(tmp_path / "ran"))
    assert "Save a list of ase.Atoms" in refusal(saved(tmp_path, call, "a.pkl"))
    writer = Call(ase.io.write, str(tmp_path / "ran"), bulk("Cu"), "extxyz")
    assert "Save a list of ase.Atoms" in refusal(saved(tmp_path, pickle.dumps(writer), "a.pkl"))


def test_a_folder_passes_over_a_pickle_without_atoms(tmp_path, trap):
    saved(tmp_path, pickle.dumps(trap), "a.pkl"), saved(tmp_path, frame_text())
    frames, notes = read(tmp_path)
    assert len(frames) == 1 and "a.pkl" in notes.warnings[0]


def test_arrays_of_objects_are_not_loaded(tmp_path, trap):
    system = samples.write_deepmd_raw(FRAMES, tmp_path / "system")
    (system / "set.000").mkdir()
    for name in ("coord", "box"):
        np.save(system / "set.000" / name, np.array([trap]))
    assert "not an array of numbers" in refusal(system)
    assert "not known" in refusal(
        saved(tmp_path, (system / "set.000/box.npy").read_bytes(), "a.npy")
    )
    np.savez(tmp_path / "a.npz", energy=np.array([trap]))
    assert "NumPy archive" in refusal(tmp_path / "a.npz")


def test_ases_other_trajectories_are_named(tmp_path, trap):
    old = saved(tmp_path, b"PickleTrajectory" + pickle.dumps(trap), "old.traj")
    assert "old trajectory of pickles" in refusal(old)
    bundle = tmp_path / "project" / "md.bundle"
    saved(bundle.parent, frame_text())
    ase.io.write(bundle, samples.atoms_of(FRAMES[0]), format="bundletrajectory", parallel=False)
    saved(bundle, pickle.dumps(trap), "F0/smalldata.pickle")
    assert "bundle trajectory" in doubt("unread_files", bundle.parent)


def test_class_tags_in_json_are_not_followed(tmp_path, trap):
    tagged = {"@module": "os", "@class": "mkdir", "path": str(tmp_path / "ran")}
    record = samples.matpes_record(FRAMES[0]) | {"provenance": tagged}
    assert_same_frame(read(saved(tmp_path, json.dumps([record]), "a.json"))[0][0], FRAMES[0])
    ase.io.write(tmp_path / "b.json", samples.atoms_of(FRAMES[0]), parallel=False)
    database = json.loads((tmp_path / "b.json").read_text())
    database["1"]["constraints"] = [{"name": "os.mkdir", "kwargs": {"path": tagged["path"]}}]
    assert "cannot be read" in refusal(saved(tmp_path, json.dumps(database), "b.json"))
