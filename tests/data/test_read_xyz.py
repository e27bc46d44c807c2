"""Keys, units, signs and weights of extended XYZ."""

import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms
from numpy.testing import assert_allclose

from tests.data.reading import ATOMS, FORCES, ROOT, frame_text, read, refusal, saved

STRESS = np.array([[1, 6, 5], [6, 2, 4], [5, 4, 3]])
TWO_FORCES = {
    "columns": "Properties=species:S:1:pos:R:3:forces:R:3:REF_forces:R:3",
    "atoms": "O 0 0 0 1 1 1 0.5 0 0\nH 0 0 1 1 1 1 -0.5 0 0\n",
}


def one(folder, keys, text=None, **options):
    (frame,), _ = read(saved(folder, frame_text(keys, **text or {})), **options)
    return frame


@pytest.mark.parametrize(
    ("keys", "options", "factor"),
    [
        ('stress="1 2 3 4 5 6"', {}, 1),
        ('Stress="1 6 5 6 2 4 5 4 3"', {}, 1),
        ('stress="1 6.1 5 5.9 2 4 5 4 3"', {}, 1),
        ('REF_stress="_JSON [[1, 6, 5], [6, 2, 4], [5, 4, 3]]"', {}, 1),
        ("stress=[1,2,3,4,5,6]", {}, 1),
        ('virial="1 2 3 4 5 6"', {}, -1 / 200),
        ('REF_virials="1 6 5 6 2 4 5 4 3"', {}, -1 / 200),
        ('w="1 2 3 4 5 6"', {"virial_key": "w", "stress_unit": "GPa"}, -1 / 200),
        ('s="1 2 3 4 5 6"', {"stress_key": "S", "stress_unit": "GPa"}, 1 / 160.21766),
        ('stress="1 2 3 4 5 6"', {"stress_unit": "kbar"}, 1 / 1602.1766),
        ('stress="1 2 3 4 5 6"', {"stress_unit": "vasp_kbar"}, -1 / 1602.1766),
        ('stress="1 2 3 4 5 6" stress_unit=GPa', {}, 1 / 160.21766),
        ('stress="1 2 3 4 5 6" stress_unit=eV/A^3', {"stress_unit": "bar"}, 1 / 1602176.6),
    ],
)
def test_stress_has_ase_order_sign_and_unit(tmp_path, keys, options, factor):
    assert_allclose(one(tmp_path, keys, **options).stress, factor * STRESS, rtol=1e-7)


@pytest.mark.parametrize(
    ("keys", "energy"),
    [
        ("energy=-1.05D+01", -10.5),
        ("energy=0.15-101", 0.15e-101),
        ("energy=−10.5", -10.5),
        ("energy=“-10.5”", -10.5),
        ("i = 1, energy = -10.5, t = 2,", -10.5),
        ("energy=-10.5 eV", -10.5),
        ('dir="C:\\runs\\" energy=" -10.5 "', -10.5),
        ("free_energy=-10.5", -10.5),
        ("free_energy=-10.6 energy=-10.5", -10.6),
        ("energy=-10.5 REF_energy=-10.500001", -10.5),
        ("energy=-1 energy_unit=Hartree", -27.211386),
    ],
)
def test_spellings_of_the_energy(tmp_path, keys, energy):
    assert one(tmp_path, keys).energy == pytest.approx(energy, rel=1e-7, abs=0)


@pytest.mark.parametrize(
    ("keys", "text", "flag", "key", "other"),
    [
        ("energy=1 REF_energy=2", {}, "energy_key", "REF_energy", "--energy_key energy"),
        ("energy=1 Energy=2", {}, "energy_key", "Energy", "--energy_key energy"),
        ("", TWO_FORCES, "forces_key", "REF_forces", "--forces_key forces"),
        ('stress="1 2 3 4 5 6" virial="1 2 3 4 5 6"', {}, "stress_key", "stress", "--virial_key"),
    ],
)
def test_competing_keys_name_the_flag_that_settles_them(tmp_path, keys, text, flag, key, other):
    path = saved(tmp_path, frame_text(keys, **text))
    message = refusal(path, skip_bad_frames=True)
    assert f"--{flag} {key}" in message
    assert other in message
    assert read(path, **{flag: key})[1].label_keys[flag.removesuffix("_key")] == {key: 1}


@pytest.mark.parametrize("flag", ["energy_key", "forces_key", "stress_key", "virial_key"])
def test_a_key_that_is_nowhere_is_refused(tmp_path, flag):
    message = refusal(saved(tmp_path, frame_text("DFT_energy=1")), **{flag: "missing"})
    for part in (f"--{flag}", "'missing'", "'DFT_energy'", "data.xyz"):
        assert part in message


def test_a_flag_does_not_fall_back_unless_it_lists_the_other_key(tmp_path):
    path = saved(tmp_path, frame_text("energy=1 dft=2") + frame_text("energy=3"))
    frames, notes = read(path, energy_key="dft")
    assert [frame.energy for frame in frames] == [2, None]
    assert "--energy_key dft,energy" in notes.doubts["unread_labels"][1]
    assert [frame.energy for frame in read(path, energy_key="dft,energy")[0]] == [2, 3]


def test_each_frame_has_only_its_own_labels(tmp_path):
    text = frame_text('energy=1 virial="1 2 3 4 5 6"') + frame_text("Energy=2") + "1\n\nH 0 0 0\n"
    frames, notes = read(saved(tmp_path, text))
    assert [[x is not None for x in (f.energy, f.forces, f.stress)] for f in frames] == [
        [True, True, True],
        [True, True, False],
        [False, False, False],
    ]
    assert [frame.origin.line for frame in frames] == [1, 5, 9]
    assert notes.label_keys == {
        "energy": {"energy": 1, "Energy": 1},
        "forces": {"forces": 2},
        "stress": {"virial": 1},
    }


def test_forces_on_fixed_atoms_stay_raw(tmp_path):
    columns = "Properties=species:S:1:pos:R:3:forces:R:3:move_mask:L:1"
    text = {"columns": columns, "atoms": ATOMS.replace("\n", " F\n")}
    assert one(tmp_path, "", text).forces.tolist() == FORCES


def test_comments_and_blank_lines_anywhere(tmp_path):
    text = "# by hand\n" + frame_text().replace("\n", "\r\r\n") + "\ufeff" + frame_text() + "\x1a"
    assert [frame.forces.tolist() for frame in read(saved(tmp_path, text))[0]] == [FORCES] * 2


@pytest.mark.parametrize(
    ("keys", "cell", "reason"),
    [
        ('stress="1 2 3 4 5 6"', "", "no volume"),
        ('virial="1 2 3 4 5 6"', 'Lattice="4 0 0 0 5 0 0 0 0"', "no volume"),
        (f'virial="{"-1e+06 " * 9}"', 'Lattice="4 0 0 0 5 0 0 0 6"', "-1e6"),
    ],
)
def test_an_unusable_stress_is_counted(tmp_path, keys, cell, reason):
    (frame,), notes = read(saved(tmp_path, frame_text(keys, cell=cell)))
    assert frame.stress is None
    ((entry, count),) = notes.left_out.items()
    assert (reason in entry, count) == (True, 1)


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ("Weight=3 energy_weight=2", (18, 9, 9)),
        ("config_weight=3 config_forces_weight=2 config_energy_weight=0", (0, 6, 3)),
        ('config_stress_weight=2 config_virials_weight=5 virial="1 2 3 4 5 6"', (1, 1, 5)),
        ('config_stress_weight=2 config_virials_weight=5 stress="1 2 3 4 5 6"', (1, 1, 2)),
        ("config_type=slab config_weight=2", (14, 14, 14)),
    ],
)
@pytest.mark.parametrize("by_type", ["slab=7, bulk=2", '{"Default": 1.0, "slab": 7.0}'])
def test_weights_keep_their_meanings(tmp_path, keys, weights, by_type):
    assert one(tmp_path, keys, config_type_weights=by_type).weights == weights


@pytest.mark.parametrize("name", ["IsolatedAtom", "isolated_atom", '"Isolated atoms"'])
def test_isolated_atoms(tmp_path, name):
    keys, lone = f"config_type={name}", {"atoms": "H 0 0 0 0 0 0\n"}
    assert one(tmp_path, keys, lone).isolated_atom
    assert not one(tmp_path, keys, lone, keep_isolated_atoms=True).isolated_atom
    assert not one(tmp_path, keys).isolated_atom
    assert not one(tmp_path, "config_type=fcc", lone).isolated_atom


def test_predictions_are_labels_only_on_request(tmp_path):
    keys = 'predicted_by=m.pth energy=1 REF_energy=2 stress="1 2 3 4 5 6"'
    labels = one(tmp_path, keys, TWO_FORCES)
    assert (labels.energy, labels.forces.tolist(), labels.stress) == (2, FORCES, None)
    asked = one(tmp_path, keys, TWO_FORCES, energy_key="energy", stress_unit="GPa")
    assert (asked.energy, asked.forces.min(), asked.stress[0, 0]) == (1, 1, 1)
    bare = one(tmp_path, "predicted_by=m.pth energy=1 free_energy=1")
    assert (bare.energy, bare.forces) == (None, None)


def test_other_keys_and_columns_survive_ase(tmp_path):
    keys = (
        r'Energy=1 Weight=2.5 n=3 id=007 note="a \"b\"=c" k="4 4 1" done empty="" j="_JSON [[1]]"'
    )
    columns = "Properties=species:S:1:pos:R:3:force:R:3:tag:I:1:site:S:1:v:R:2:ok:L:1"
    text = {"columns": columns, "atoms": ATOMS.replace("\n", " 7 top 1.5 2D0 T\n")}
    frame = one(tmp_path, keys, text, keep_extras=True)
    assert list(frame.info) == ["Weight", "n", "id", "note", "k", "j", "done"]
    assert frame.info["id"] == "007"
    atoms = Atoms(frame.numbers, frame.positions, info=frame.info)
    atoms.arrays.update(frame.arrays)
    ase.io.write(tmp_path / "out.xyz", atoms, parallel=False)
    back = ase.io.read(tmp_path / "out.xyz", parallel=False)
    info = {key: np.asarray(back.info[key]).tolist() for key in frame.info if key != "id"}
    assert info == {"Weight": 2.5, "n": 3, "note": 'a "b"=c', "k": [4, 4, 1], "j": [[1]], "done": 1}
    arrays = {
        key: back.arrays[key][0].tolist() if key != "site" else back.arrays[key][0]
        for key in frame.arrays
    }
    assert arrays == {"tag": 7, "site": "top", "v": [1.5, 2.0], "ok": True}


def test_a_large_frame_is_read_in_pieces(tmp_path):
    rows = "".join(f"Si {i} 0 0 0 {-i} 0\n" for i in range(60_000))
    frame = one(tmp_path, "", {"atoms": rows})
    assert frame.positions[:, 0].tolist() == (-frame.forces[:, 1]).tolist() == list(range(60_000))
    path = saved(tmp_path, frame_text(atoms=rows.replace("-50000", "nan")))
    assert "line 50003, frame 0" in refusal(path)


def test_reading_xyz_imports_nothing_heavy(tmp_path):
    script = (
        "import sys; from pathlib import Path; from mpi_train.config.reading import ReadOptions;"
        "from mpi_train.data.readers import ReadNotes, read_frames;"
        "next(read_frames([Path(sys.argv[1])], ReadOptions(), ReadNotes()));"
        "print({'torch', 'mpi4py', 'ase.io'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, saved(tmp_path, frame_text())]
    assert subprocess.check_output(command, cwd=ROOT, text=True).strip() == "set()"
