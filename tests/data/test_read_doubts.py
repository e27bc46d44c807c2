"""One rule: take the right reading, leave out what is no label, or else doubt."""

import numpy as np
import pytest
from ase.units import Bohr, Hartree

from mpi_train.data.readers import Needs
from tests.data.reading import (
    ATOMS,
    COLUMNS,
    doubt,
    frame_text,
    read,
    read_to_predict,
    refusal,
    saved,
)

CUBE = 'Lattice="3.6 0 0 0 3.6 0 0 0 3.6"'
COPPER = "Cu 0 0 0 0.02 0 0\nCu 1.8 1.8 0.1 -0.02 0 0\n"
RENAMED = COLUMNS.replace("forces", "dft_forces")


def diagonal(key, value):
    return f'{key}="{value} 0 0 0 {value} 0 0 0 {value}"'


def one(folder, text, **options):
    (frame,), notes = read(saved(folder, text), **options)
    assert not notes.doubts
    return frame


@pytest.mark.parametrize(
    ("keys", "options"),
    [
        ("energy-unit=hartree force-unit=hartree/bohr stress-unit=GPa", {}),
        ("Energy_Units=a.u. force_unit=a.u. units_stress=GPa", {}),
        ("", {"energy_unit": "Ha", "forces_unit": "Ha/Bohr", "stress_unit": "GPa"}),
        ("energy_unit=Ha forces_unit=Ha/Bohr stress_unit=GPa", {"energy_unit": "Ry"}),
    ],
)
def test_units_by_key_or_flag(tmp_path, keys, options):
    frame = one(tmp_path, frame_text(f"energy=2 {diagonal('stress', 2)} {keys}"), **options)
    found = [frame.energy, frame.forces[0, 0], frame.stress[0, 0]]
    assert found == pytest.approx([2 * Hartree, 0.5 * Hartree / Bohr, 2 / 160.21766])


def test_lengths_are_converted_and_their_key_is_not_passed_on(tmp_path):
    frame = one(tmp_path, frame_text("length_unit=Bohr"), keep_extras=True)
    assert [frame.cell[0, 0], frame.positions[1, 2]] == pytest.approx([4 * Bohr, Bohr])
    assert not frame.info


@pytest.mark.parametrize(
    ("keys", "options", "where", "value"),
    [
        (f"Timestep=0 {diagonal('Stress', 16021.77)}", {}, (0, 0), -0.01),
        (f"Time=0.0 {diagonal('virial', 20)} {diagonal('stress', 0.11)}", {}, (0, 0), -0.1),
        (
            'stress="0 0 0 16.02177 0 0"',
            {"stress_unit": "vasp_kbar", "stress_order": "vasp"},
            (0, 1),
            -0.01,
        ),
        ('virial="0 0 0 0 0 2"', {"stress_order": "lammps"}, (1, 2), -0.01),
    ],
)
def test_other_programs_stresses(tmp_path, keys, options, where, value):
    assert one(tmp_path, frame_text(keys), **options).stress[where] == pytest.approx(value, 1e-5)


@pytest.mark.parametrize(
    "comment",
    [
        'cell="3.6 0 0 0 3.6 0 0 0 3.6"',
        "# CELL(abcABC): 3.6 3.6 3.6 90.0 90.0 90.0 Step: 0 positions{angstrom} cell{angstrom}",
        "# CELL{H}: 6.803 0 0 0 6.803 0 0 0 6.803 positions{angstrom} cell{atomic_unit}",
    ],
)
def test_a_cell_by_another_name(tmp_path, comment):
    frame = one(tmp_path, f"2\n{comment}\nCu 0 0 0\nCu 1.8 1.8 0\n")
    np.testing.assert_allclose(frame.cell, 3.6 * np.eye(3), atol=1e-4)
    assert frame.pbc.all() and frame.positions[1, 0] == 1.8


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("1\nTotEnergy=-5\nCu 0 0 0 1 0 0\n", "Properties=species:S:1:pos:R:3:forces:R:3"),
        ("1\nCoordinates\nCu 0 0 0\nVEC1 3 0 0\nVEC2 0 3 0\nVEC3 0 0 3\n", "VEC vectors"),
    ],
)
def test_a_refusal_shows_the_mend(tmp_path, text, part):
    assert part in refusal(saved(tmp_path, text))


@pytest.mark.parametrize(
    ("text", "label"),
    [
        (frame_text('energy=1 stress="nan inf 0 0 0 0"', cell=""), "stress"),
        (frame_text(f"energy=1 {diagonal('stress', 0)}"), "stress"),
        (frame_text('energy=1 stress="nan nan nan nan nan nan"'), "stress"),
        (frame_text("energy=1", ATOMS.replace("0.5", "0")), "forces"),
    ],
)
def test_a_filler_is_left_out_and_counted(tmp_path, text, label):
    (frame,), notes = read(saved(tmp_path, text))
    assert frame.energy == 1 and getattr(frame, label) is None
    assert [(label in why, count) for why, count in notes.left_out.items()] == [(True, 1)]


@pytest.mark.parametrize("has_mask", [True, False])
def test_a_zeroed_force_is_masked(tmp_path, has_mask):
    flags = (" F", " T") if has_mask else ("", "")
    atoms = "O 0 0 0 0 0 0{}\nH 0 0 1 -0.5 0 0{}\n".format(*flags)
    text = frame_text("", atoms, COLUMNS + ":move_mask:L:1" * has_mask)
    (frame,), notes = read(saved(tmp_path, text))
    assert frame.masked.tolist() == [True, False] and list(notes.left_out.values()) == [1]


@pytest.mark.parametrize(
    "text",
    [
        frame_text("energy=1", "Cu 0 0 0 0 0 0\nCu 1.8 1.8 1.8 0 0 0\n", cell=CUBE),
        frame_text("energy=1", "O 0 0 0 0 0 0\nC 0 0 1.2 0 0 1\nC 0 0 -1.2 0 0 -1\n"),
        frame_text("energy=1", "Cu 0 0 0 0 0 -9000\nCu 0 0 0.5 0 0 9000\n"),
        frame_text('energy=1 pbc="F F F"', cell='Lattice="9 0 0 0 9 0 0 0 9"'),
        frame_text(f"energy=1 {diagonal('stress', -4)}", COPPER, cell=CUBE),
        frame_text(f"energy=1 dft_energy=1 kinetic_energy=3 {diagonal('MACE_stress', 1)}"),
        frame_text("energy=1 charge=0 spin=1") + frame_text("energy=1 charge=1 spin=2", COPPER),
    ],
    ids=["symmetric", "central", "collision", "boxed", "pressed", "other keys", "other atoms"],
)
def test_ordinary_data_raises_nothing(tmp_path, text):
    notes = read(saved(tmp_path, text))[1]
    assert not (notes.doubts or notes.warnings or notes.left_out)


LABEL_DOUBTS = [
    ("impossible_stress", "stress", frame_text(diagonal("stress", -16021))),
    ("impossible_forces", "forces", frame_text("", COPPER.replace("0.02", "2000"))),
    ("asymmetric_stress", "stress", frame_text('virial="1 2 3 4 5 6 7 8 9"')),
    ("unread_labels", "energy", frame_text("energy=1 dft_energy=2")),
    ("unread_labels", "energy", frame_text("energy=1 free_energy=-200")),
]


@pytest.mark.parametrize(("name", "label", "text"), LABEL_DOUBTS, ids=lambda value: value[:17])
def test_a_doubtful_label_counts_only_where_it_is_needed(tmp_path, name, label, text):
    path = saved(tmp_path, text)
    assert doubt(name, path).startswith(f"{path}, line 1, frame 0: ")
    others = Needs(tuple({"energy", "forces", "stress"} - {label}))
    for (frame,), notes in (read(path, needs=others), read_to_predict(path)):
        assert getattr(frame, label) is None and not notes.doubts and notes.warnings
    assert getattr(read_to_predict(path, accept=(name,))[0][0], label) is not None


@pytest.mark.parametrize(
    ("label", "text"),
    [
        ("energy", frame_text("energy=nan")),
        ("energy", frame_text("energy=1 REF_energy=2")),
        ("forces", frame_text(atoms=ATOMS.replace("-0.5", "*****"))),
        ("stress", frame_text(f"{diagonal('virial', 20)} {diagonal('stress', 0.1)}")),
    ],
)
def test_a_bad_label_does_not_stop_a_prediction(tmp_path, label, text):
    assert refusal(saved(tmp_path, text))
    (frame,), notes = read_to_predict(saved(tmp_path, text))
    assert getattr(frame, label) is None and f"the {label} label is dropped" in notes.warnings[0]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("periodicity", frame_text('pbc="F F F"', COPPER, cell=CUBE)),
        ("periodicity", frame_text('box="3.6 3.6 3.6"', cell="")),
        ("density", frame_text("", "Cs 0 0 0 1 0 0\n", cell=diagonal("Lattice", 1.5))),
        ("density", frame_text("", "O 0 0 0 3 0 0\nH 1.8 0 0 -3 0 0\nH 0 1.8 0 0 1 0\n", cell="")),
        ("charge_or_spin", frame_text("charge=0") + frame_text("total_charge=-1")),
        ("charge_or_spin", frame_text("multiplicity=1") + frame_text("multiplicity=3")),
        ("unread_labels", frame_text() + frame_text(columns=RENAMED)),
    ],
)
def test_other_doubts(tmp_path, name, text):
    assert doubt(name, saved(tmp_path, text))


def test_a_flag_against_the_stated_unit(tmp_path):
    path = saved(tmp_path, frame_text(f"{diagonal('stress', 0.1)} stress_unit=eV/A^3"))
    assert "--stress_unit" in doubt("units", path, stress_unit="GPa")


def test_a_named_key_brings_its_siblings(tmp_path):
    keys = f"energy=1 dft_energy=2 {diagonal('stress', 0.1)} {diagonal('dft_virial', 40)}"
    frame = one(tmp_path, frame_text(keys, columns=RENAMED), energy_key="dft_energy")
    assert [frame.energy, frame.forces[0, 0], frame.stress[0, 0]] == pytest.approx([2, 0.5, -0.2])


def test_heads(tmp_path):
    path = saved(tmp_path, frame_text("energy=1 head=pbe") + frame_text("energy=2 head=scan"))
    assert len(read(path)[1].levels) == 2
    frames, notes = read(path, head="scan")
    assert [frame.energy for frame in frames] == [None, 2] and len(notes.levels) == 1
    assert "'pbe', 'scan'" in refusal(path, head="hse")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("before", [0, 300_000])
def test_encodings(tmp_path, encoding, before):
    text = "\n" * before + frame_text("energy=“-1” forces_unit=eV/Å note=é")
    assert one(tmp_path, text.encode(encoding), keep_extras=True).info["note"] == "é"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_a_character_or_a_line_end_may_lie_across_two_blocks(tmp_path, encoding, shift):
    note = "上面" * 100_000  # in UTF-16, the first of these has the byte of a line end
    text = "\r\n" * 140_000 + " " * shift + frame_text(f"energy=1 note={note}")
    frame = one(tmp_path, (" " * shift + text).encode(encoding), keep_extras=True)
    assert (frame.info["note"] == note, frame.origin.line) == (True, 140_001)


def test_a_comment_in_another_encoding_costs_nothing(tmp_path):
    assert one(tmp_path, frame_text("note=铜的表面亖 energy=1").encode("gbk")).energy == 1
