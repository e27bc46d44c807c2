"""Trimmed runs of CP2K 2024.2. Most are of the same four H atoms, so `md` is their oracle."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from ase.geometry import cell_to_cellpar
from ase.units import Bohr, GPa, Hartree

from mpi_train.data.readers import files_of, text
from mpi_train.data.readers.cp2k_input import Cp2kInput
from mpi_train.data.readers.cp2k_units import factor_of
from mpi_train.data.readers.levels import conflict
from mpi_train.errors import InputError
from tests.data.reading import assert_same_frame, doubt, read, refusal, saved

SAMPLES = Path(__file__).parent / "samples" / "cp2k"
POINTS = SAMPLES / "points"


@pytest.fixture
def copied(tmp_path):
    def copy(name, *lost):
        ignore = shutil.ignore_patterns(*lost)
        return shutil.copytree(SAMPLES / name, tmp_path / name, ignore=ignore)

    return copy


@pytest.fixture(scope="module")
def md():
    return read(SAMPLES / "md")[0]


def edit(path, old, new):
    edited, count = re.subn(old, new, path.read_text())
    assert count
    path.write_text(edited)


def assert_same_frames(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_same_frame(one, other, tolerance=2e-6)


def counted(notes, words):
    return sum(count for reason, count in notes.left_out.items() if words in reason)


def test_plain_dynamics_has_the_printed_values(md):
    assert md[2].energy == pytest.approx(-61.3180, abs=1e-4)
    assert [md[0].forces[0, 0], md[2].forces[0, 0]] == pytest.approx([-9.899, 4.382], abs=1e-3)
    assert md[0].stress[0, 0] == pytest.approx(-17.5685760777 * GPa)  # without the atoms' motion
    notes = read(SAMPLES / "md")[1]
    assert not (notes.left_out or notes.doubts)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("force_unit", ""),
        ("md_bohr", ""),
        ("md_bohr", "*.inp"),
        ("md_bohr_low", ""),
        ("kind_names", ""),
        ("kind_names", "*.inp"),
        ("md_tables", ""),
        ("md_tables", "*.inp"),
    ],
)
def test_the_same_dynamics_printed_otherwise(copied, md, name, lost):
    frames, notes = read(copied(name, lost))
    assert_same_frames(frames, md[: 3 if name == "force_unit" else 4])
    assert not (notes.doubts or notes.left_out)


@pytest.mark.parametrize("name", ["md_bohr", "kind_names"])
def test_the_input_serves_without_the_output(copied, md, name):
    for found, expected in zip(read(copied(name, "*.out"))[0], md, strict=True):
        found.stress = expected.stress
        assert_same_frame(found, expected, tolerance=2e-6)


def test_the_output_overrules_an_edited_input(copied, md):
    folder = copied("md_bohr")
    edit(folder / "run.inp", "UNIT .*", "")
    edit(folder / "run.inp", "ABC 4 4 4", "ABC 4.0004 4 4")
    # Later steps have only the -frc- file, in the unit that the first one shows.
    first, mark, rest = (folder / "run.out").read_text().partition("MD_INI")
    saved(folder, first + mark + rest.replace("ATOMIC FORCES", ""), "run.out")
    assert_same_frames(read(folder)[0], md)


@pytest.mark.parametrize("lost", ["UNIT bohr", "UNIT eV/angstrom"])
def test_a_unit_that_no_file_states_is_seen_in_the_work(copied, lost):
    folder = copied("md_bohr_low")
    edit(folder / "run.inp", lost, "")
    assert "UNIT" in doubt("units", folder)


@pytest.mark.parametrize("name", ["printed_in_bohr", "forces_file", "numerical_stress"])
def test_the_same_single_point_printed_otherwise(md, name):
    for source in (SAMPLES / name, *(SAMPLES / name).glob("run*.[ox]*")):
        (frame,), notes = read(source)
        assert_same_frame(frame, md[0], tolerance=2e-5)
        assert not notes.left_out


def test_units_of_the_layout_of_2025(tmp_path):
    path = Path(shutil.copy(POINTS / "energy_in_ev.out", tmp_path))
    edit(path, r"\[hartree/bohr\]", "[eV*angstrom^-1]")
    edit(path, r"\[GPa\]", "[eV/angstrom^3]")
    (frame,), _ = read(path)
    found = frame.energy, frame.forces[0, 0], frame.stress[0, 0]
    assert found == pytest.approx((-30.235419, -0.20099439, -14.909162))
    edit(path, r"\[eV\]", "[fs]")
    assert "'fs' is not known as one of energy" in refusal(path, skip_bad_frames=True)


@pytest.mark.parametrize(
    ("quantity", "unit", "factor"),
    [
        ("energy", "kcalmol", 0.0433641),
        ("length", "[nm]", 10),
        ("forces", "KJMOL/NM", 0.00103643),
        ("forces", "N", 6.241509e8),
        ("stress", "atm", 6.32421e-7),
    ],
)
def test_units_by_their_definitions(quantity, unit, factor):
    assert factor_of(quantity, unit) == pytest.approx(factor, rel=1e-5)


def test_the_extended_xyz_of_2026_is_in_atomic_units(copied, md):
    folder = copied("md", "*.out")
    for name, column in (("pos", "pos"), ("frc", "force")):
        keys = f'Lattice="4 0 0 0 4 0 0 0 4" Properties=species:S:1:{column}:R:3 pbc="T T T"'
        comment = r" *i = +(\d+), time = +(\S+), E = +(\S+)"
        edit(folder / f"run-{name}-1.xyz", comment, rf"{keys} Step=\1 Time=\2 Energy=\3")
    frames, notes = read(folder)
    frames[2].stress = md[2].stress
    assert_same_frame(frames[2], md[2], tolerance=2e-6)
    assert len(frames) == 4 and not notes.doubts


@pytest.mark.parametrize("lost", ["", "*.cell"])
def test_a_repeated_run_has_its_own_cell(copied, lost):
    frames, notes = read(copied("md_repeated", lost))  # the .cell file is the first run's
    np.testing.assert_allclose([frame.cell for frame in frames], [4.5 * np.eye(3)] * 4)
    assert counted(notes, "not in the trajectory") == 4


@pytest.mark.parametrize("lost", ["", "*.cell", "*.out"])
def test_a_repeated_optimization_appends_steps_of_the_same_numbers(copied, lost):
    frames, _ = read(copied("cell_opt_repeated", lost))
    lengths = [4.018045, 3.996650, 3.927785, 4.504717, 4.499692, 4.491641]
    assert [frame.cell[0, 0] for frame in frames] == pytest.approx(lengths, abs=1e-6)
    forces = [frames[index].forces[0, 0] * Bohr / Hartree for index in (0, 3)]
    assert forces == pytest.approx([0.01619382, 0.01817165])


def test_an_earlier_optimization_without_its_output_has_no_known_cell(copied):
    folder = copied("cell_opt_repeated", "*.cell", "*.out")
    edit(folder / "run.inp", "CELL_OPT", "GEO_OPT")
    frames, notes = read(folder)
    assert [frame.is_left_out for frame in frames] == [True] * 3 + [False] * 3
    assert counted(notes, "earlier run") == 3


@pytest.mark.parametrize("lost", ["", "*.cell"])
def test_restarted_dynamics_under_pressure(copied, lost):
    frames, notes = read(copied("npt_restarted", lost))
    lengths = [4, 4.0388157, 4.1196181, 4.3605976, 4.9413669, 5.5746802, 6.5340851]
    assert [frame.cell[1, 1] for frame in frames] == pytest.approx(lengths)
    assert not notes.left_out


def test_files_that_are_written_at_different_intervals(copied):
    folder = copied("npt_intervals")
    frames, notes = read(folder)
    assert [frame.forces is not None for frame in frames] == [True, False, True, True]
    assert frames[3].cell[0, 0] == pytest.approx(8.24033526 * Bohr)
    edit(folder / "run.out", r"MD\| Cell lengths.*", "")
    frames, notes = read(folder)
    assert len(frames) == 2 and counted(notes, ".cell file lacks") == 2


def test_a_line_search_writes_its_last_point_under_its_lowest_energy():
    frame = read(SAMPLES / "geo_opt_cg")[0][-1]
    # From a single point at these positions. The trajectory says -2.2668520184.
    assert frame.energy / Hartree == pytest.approx(-2.2668516214, abs=1e-9)
    assert frame.forces[0, 0] * Bohr / Hartree == pytest.approx(0.075616, abs=2e-5)


def test_a_single_point_that_is_appended_to_an_optimization():
    *steps, point = read(SAMPLES / "geo_opt_then_point")[0]
    assert [frame.cell[0, 0] for frame in (*steps, point)] == pytest.approx([4, 4, 4, 4.5])
    assert point.energy / Hartree == pytest.approx(-2.117246127)


@pytest.mark.parametrize(("name", "unmoved"), [("metadynamics", 3), ("wall", 1)])
def test_metadynamics_gives_the_labels_without_its_bias(md, name, unmoved):
    frames, _ = read(SAMPLES / name)
    assert_same_frames(frames[:unmoved], md[:unmoved])  # until the bias has moved the atoms
    assert all(frame.has_labels for frame in frames)


@pytest.mark.parametrize(
    ("name", "lost", "cause"),
    [
        ("metadynamics_low", "", "FORCE_EVAL/PRINT/FORCES"),
        ("metadynamics", "*.out", "FORCE_EVAL/PRINT/FORCES"),
        ("restraint", "*.inp", "RESTRAINT"),
        ("restraint", "*.out", "RESTRAINT"),
        ("potential_on_atoms", "", "EXTERNAL_POTENTIAL"),
        ("potential_on_atoms", "*.inp", "EXTERNAL_POTENTIAL"),
        ("potential_on_electrons", "", "EXTERNAL_POTENTIAL"),
        ("field", "", "electric field"),
        ("rescaled", "", "RESCALE_FORCES"),
        ("force_field", "*.inp", "FIST"),
        ("replayed", "", "REFTRAJ"),
    ],
)
def test_what_is_no_label_of_the_atoms_is_left_out_and_counted(copied, name, lost, cause):
    frames, notes = read(copied(name, lost))
    assert all(frame.is_left_out and not frame.has_labels for frame in frames)
    assert counted(notes, cause) == len(frames) > 0


def test_a_run_that_aborts_without_convergence_is_counted():
    (frame,), notes = read(SAMPLES / "aborted")
    assert not frame.has_labels and counted(notes, "did not converge") == 1


def test_a_diagonal_stress_is_no_label():
    (frame,), notes = read(SAMPLES / "diagonal_stress")
    assert frame.stress is None and counted(notes, "DIAGONAL_NUMERICAL") == 1


@pytest.mark.parametrize("name", ["ghost", "ghost_low"])
def test_a_ghost_is_no_atom(name):
    (frame, *_), _ = read(SAMPLES / name)
    assert frame.numbers.tolist() == [1, 1]
    assert frame.forces[:, 0] * Bohr / Hartree == pytest.approx([-0.20234238, 0.19529907])


def test_ghosts_that_cannot_be_told_apart(copied):
    folder = copied("ghost_low")
    edit(folder / "run.inp", r"(?s)&COORD.*&END COORD", "")
    assert counted(read(folder)[1], "GHOST") == 4
    assert "type BSSE, which is not read" in refusal(SAMPLES / "bsse")


def test_fixed_atoms_and_components_are_masked(copied):
    folder = copied("fixed", "*.inp")
    assert read(folder)[0][1].masked.tolist() == [True, True, False, False]
    # Where the other forces cancel, only the input tells a fixed atom from symmetry.
    rows = iter(["0 0 0", "0.1 0.1 0", "-0.1 0 0.1", "0 -0.1 -0.1"] * 4)
    edit(folder / "run-frc-1.xyz", r"(?m)^ *H .*", lambda _: f"H {next(rows)}")
    (folder / "run.out").unlink()
    assert read(folder)[0][1].masked is None
    shutil.copy(SAMPLES / "fixed" / "run.inp", folder)
    assert read(folder)[0][1].masked.tolist() == [True, True, False, False]


def test_tables_in_a_file_are_joined_only_where_their_runs_are_certain(copied):
    folder = copied("two_points_one_table")
    forces = [frame.forces[0, 0] * Bohr / Hartree for frame in read(folder)[0]]
    assert forces == pytest.approx([-0.19250635, -0.21339252])
    assert folder / "run-forces-1_0.xyz" in files_of(folder / "run.out")
    shutil.copy(folder / "run.out", folder / "other.out")
    assert "own PROJECT" in doubt("unread_labels", folder)
    for path in folder.glob("*.out"):
        path.unlink()
    assert "table of CP2K's forces" in refusal(folder)


def test_a_table_of_any_name(copied, md):
    folder = copied("forces_file")
    (folder / "run-forces-1_0.xyz").rename(folder / "f.dat")
    edit(folder / "run.inp", "FILENAME forces", "FILENAME =f.dat")
    frames, notes = read(folder)
    assert_same_frames(frames, md[:1])
    assert not notes.doubts


@pytest.mark.parametrize(
    ("one", "other", "setting"),
    [
        ("pbe", "revpbe", "the functional"),
        ("pbe", "hybrid", "the functional"),
        ("pbe", "d3", "the dispersion correction"),
        ("d3", "d3bj", "the dispersion correction"),
        ("pbe", "rvv10", "the dispersion correction"),
        ("plain", "hubbard", "the Hubbard U of H"),
        ("plain", "xtb", "the method"),
        ("plain", "sccs", "the implicit solvent"),
    ],
)
def test_settings_that_shift_the_energy_conflict(one, other, setting):
    levels = read(POINTS / f"{one}.out", POINTS / f"{other}.out")[1].levels
    assert conflict(*levels).setting.startswith(setting)


@pytest.mark.parametrize(
    ("old", "new", "levels"),
    [
        ("GTH-PADE-q1", "GTH-LDA", 1),
        (" PBE:", " GGA_X_PBE:\n FUNCTIONAL| GGA_C_PBE:", 1),
        (r"1\.0000 +1\.0079", "3.0000 1.0079", 2),
    ],
)
def test_other_names_of_one_setting_do_not_conflict(copied, old, new, levels):
    path = copied("points") / "pbe.out"
    edit(path, old, new)
    assert len(read(path, POINTS / "pbe.out")[1].levels) == levels


def test_kinds_of_any_name_have_the_settings_of_their_element():
    (level,) = read(POINTS / "named.out", POINTS / "plain.out", SAMPLES / "ghost")[1].levels
    assert [name for name in level if "basis" in name] == ["the basis set of H"]


def test_mixed_charges_and_spins(copied):
    assert "charged.out" in doubt("charge_or_spin", POINTS / "plain.out", POINTS / "charged.out")
    assert "multiplicity 3" in doubt("charge_or_spin", POINTS / "plain.out", POINTS / "triplet.out")
    folder = copied("md_bohr_low")  # whose output does not state them
    edit(folder / "run.inp", "&DFT", "&DFT\nCHARGE -2")
    assert "charge -2" in doubt("charge_or_spin", POINTS / "plain.out", folder)


@pytest.mark.parametrize(
    "cell",
    [
        [[4.01234, 0, 0], [1.23456, 4.11149, 0], [0.31111, 0.2, 4.20049]],
        [[2.71549, 0, 2.71549], [0, 2.71549, 2.71549], [2.71549, 2.71549, 0]],  # left-handed
    ],
)
def test_the_lengths_and_angles_give_the_cell_more_digits(tmp_path, cell):
    path = Path(shutil.copy(POINTS / "plain.out", tmp_path))
    measures = cell_to_cellpar(cell)
    for name, (x, y, z), length in zip("abc", cell, measures, strict=False):
        edit(
            path, rf"(Vector {name} \S+).*", rf"\1 {x:.3f} {y:.3f} {z:.3f} |{name}| = {length:.6f}"
        )
    for name, angle in zip(("alpha", "beta", "gamma"), measures[3:], strict=True):
        edit(path, rf"({name} +\S+).*", rf"\1 {angle:.6f}")
    np.testing.assert_allclose(read(path)[0][0].cell, cell, atol=1e-6)


def test_the_preprocessor_and_the_sections_of_an_input(tmp_path):
    saved(tmp_path, "&cell_ref\nABC 9 9 9\n&end\nabc [bohr] $a ${A} \\\n ${c-6} # 7\n", "cell.inc")
    lines = (
        "@set A 4;@SET big 0;@if $big;@SET A 8;@endif;@IF ${A} == 4;@SET unit nm;@ENDIF"
        ";&force_eval;&subsys;&cell;@include 'cell.inc';multiple_unit_cell 2 1 1;&end;&end;&end"
        ";&Motion;&Print;&Trajectory;! UNIT bohr;Unit ${UNIT};&End;&End;&End;@INCLUDE lost.inc"
    )
    stated = Cp2kInput(saved(tmp_path, lines.replace(";", "\n"), "run.inp"))
    np.testing.assert_allclose(stated.cell(), np.diag([8, 4, 6]) * Bohr, rtol=1e-7)
    assert stated.unit("TRAJECTORY") == "nm" and stated.paths[1].name == "cell.inc"
    assert Cp2kInput(saved(tmp_path, "@INCLUDE run.inp\n" * 2, "run.inp")).cell() is None


def test_the_cell_of_an_input_that_restarts_must_be_confirmed(copied, md):
    folder = copied("md_bohr_low")
    edit(folder / "run.inp", "&GLOBAL", "&EXT_RESTART\nRESTART_FILE_NAME a.restart\n&END\n&GLOBAL")
    assert_same_frames(read(folder)[0], md)
    edit(folder / "run.inp", "ABC 4 4 4", "ABC 4 4 5")
    assert "no cell" in doubt("periodicity", folder)
    restart = (folder / "run.inp").read_text().replace("ABC 4 4 5", "ABC 4 4 4")
    saved(folder, restart, "run-1.restart")
    (folder / "run.out").unlink()
    assert read(folder)[0][1].cell.tolist() == md[1].cell.tolist()


def test_a_table_whose_heading_ends_a_block_of_the_file(monkeypatch, md):
    monkeypatch.setattr(text, "_BLOCK", 1)
    assert_same_frames(read(POINTS / "plain.out")[0], md[:1])


@pytest.mark.parametrize(
    ("positions", "forces"), [("traj.xyz", "forces.xyz"), ("pos.xyz", ""), ("", "f.xyz")]
)
def test_trajectories_that_the_input_has_named(copied, md, positions, forces):
    folder = copied("md_bohr_low", "*.restart")
    for name, content, section in ((positions, "pos", "TRAJECTORY"), (forces, "frc", "FORCES")):
        if name:
            (folder / f"run-{content}-1.xyz").rename(folder / name)
            edit(folder / "run.inp", rf"(?s)(&MOTION.*&{section}).*?\n", rf"\1\nFILENAME ={name}\n")
    for source in (folder, folder / "run.out", *folder.glob("*.xyz")):
        frames, notes = read(source)
        assert_same_frames(frames, md)
        assert not notes.doubts


def test_the_starting_structure_in_a_runs_folder_needs_no_labels(copied, md):
    folder = copied("md_bohr_low")
    (folder / "init.xyz").write_text("2\n\nH 0 0 0\nH 0 0 0.8\n")
    edit(folder / "run.inp", "&SUBSYS", "&SUBSYS\n&TOPOLOGY\nCOORD_FILE_NAME ./init.xyz\n&END")
    (start, *steps), notes = read(folder)
    assert start.is_left_out and not notes.left_out
    assert_same_frames(steps, md)


def test_an_output_that_a_queue_has_named(copied, md):
    folder = copied("md")
    output = (folder / "run.out").rename(folder / "job.o123")
    assert_same_frames(read(folder)[0], md)
    assert output in files_of(folder / "run-pos-1.xyz")


def test_an_output_that_is_cut_anywhere_gives_whole_labels_or_a_message(tmp_path, md):
    whole = (POINTS / "plain.out").read_text()
    assert_same_frames(read(saved(tmp_path, whole.rstrip(), "run.out"))[0], md[:1])
    for end in range(len(whole) // 2, len(whole), 7):
        try:
            (frame,), _ = read(saved(tmp_path, whole[:end], "run.out"))
        except InputError:
            continue
        for label in ("energy", "forces", "stress"):
            if (value := getattr(frame, label)) is not None:
                np.testing.assert_allclose(value, getattr(md[0], label), atol=1e-8)
