"""Trimmed runs of ABACUS 3.10.1. tools/dft_oracle/abacus.py checks such runs against the code."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from ase.units import Bohr, GPa

from mpi_train.data.readers import files_of
from mpi_train.errors import InputError
from tests.data.reading import assert_same_frame, doubt, read, refusal

SAMPLES = Path(__file__).parent / "samples" / "abacus"
SCF_LOG, MD_LOG = "OUT.ABACUS/running_scf.log", "OUT.ABACUS/running_md.log"


@pytest.fixture
def copy(tmp_path):
    """A sample, with `old` replaced by `new` in the files that each edit's glob names."""

    def copied(name, *edits, to="run"):
        run = shutil.copytree(SAMPLES / name, tmp_path / to)
        for pattern, old, new in edits:
            paths = list(run.glob(pattern))
            assert paths
            for path in paths:
                text, count = re.subn(old, new, path.read_text())
                assert count, (path, old)
                path.write_text(text)
        return run

    return copied


def only_frame(path):
    (frame,), notes = read(path)
    assert not (notes.left_out or notes.doubts)
    return frame


def left_out(notes, words):
    return sum(count for reason, count in notes.left_out.items() if words in reason)


def assert_close(found, expected, tolerance=1e-3):
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=0)


def test_a_left_handed_cell_keeps_the_signs_of_its_labels():
    (frame,), _ = read(SAMPLES / "left_handed")
    assert_close(frame.positions[1], [1.322, 1.376, 1.403])
    assert_close(frame.forces[1], [0.392, -0.392, -0.507])
    assert_close(frame.stress, only_frame(SAMPLES / "right_handed").stress, 1e-4)
    assert_close(frame.stress[0] / GPa, [-3.2075, 3.8528, 1.9948])


def test_every_form_of_stru_is_read_from_the_log():
    frame = only_frame(SAMPLES / "angstrom")
    assert frame.energy == pytest.approx(-212.09216, abs=1e-5)
    assert_close(frame.positions[1], [1.32, 1.38, 1.40])
    frame = only_frame(SAMPLES / "latname")
    assert frame.energy == pytest.approx(-212.09291, abs=1e-5)
    assert_close(frame.cell, 5.1 * Bohr * np.array([[-1, 0, 1], [0, 1, 1], [-1, 1, 0]]))


@pytest.mark.parametrize("mark", ["//", "#"])
def test_a_comment_in_stru_changes_nothing(copy, mark):
    stru = copy("plain") / "STRU"
    stru.write_text(re.sub(r"(LATTICE_CONSTANT\s+\S+)", rf"\1 {mark} Bohr", stru.read_text()))
    assert (only_frame(stru.parent).cell == only_frame(SAMPLES / "plain").cell).all()


def test_kinds_may_have_any_name():
    (frame,), _ = read(SAMPLES / "kind_names")
    assert_close(frame.forces[0], [-0.392, 0.392, 0.507])
    # Its second kind is called Al, and has the pseudopotential of silicon.
    assert_same_frame(only_frame(SAMPLES / "misnamed"), only_frame(SAMPLES / "plain"), 1e-5)


def test_a_file_name_does_not_outrank_the_valence(copy):
    run = copy("plain", (SCF_LOG, "Si.pz-vbc", "Pd_04_Si"))
    assert only_frame(run).numbers.tolist() == [14, 14]


def test_an_empty_atom_is_no_atom():
    assert_same_frame(only_frame(SAMPLES / "ghost"), only_frame(SAMPLES / "plain"), 2e-3)


def test_steps_without_positions_are_counted():
    frames, notes = read(SAMPLES / "bfgs_trad")
    assert len(frames) == 1 and left_out(notes, "out_stru 1") == 2


def test_positions_come_from_the_files_of_out_stru_unless_these_are_stale(copy):
    frames, notes = read(SAMPLES / "out_stru")
    assert_close([frame.energy for frame in frames], [-204.2072, -204.2588, -204.2654])
    assert_close(frames[2].positions[1], [0.25957, 0.24982, 0.24571] @ frames[0].cell)
    assert frames[2].stress is not None and not notes.left_out
    frames, notes = read(copy("out_stru", ("INPUT", "out_stru 1", "")))
    assert [frame.is_left_out for frame in frames] == [False, True, True]
    assert left_out(notes, "earlier run") == 2


def test_atoms_follow_a_cell_that_changes_after_they_are_printed():
    frame = read(SAMPLES / "cell_in_turns")[0][1]
    assert_close(frame.positions[1] @ np.linalg.inv(frame.cell), [0.20, 0.26, 0.28], 1e-6)
    assert_close(frame.cell[0] / (10.2123456 * Bohr), [0.000122, 0.500385, 0.500363], 1e-6)


@pytest.mark.parametrize("edits", [(), [("OUT*/MD_dump", r"FORCE \S+|\s+\Z", "")]])
def test_a_restarted_md_pairs_each_energy_with_its_own_positions(copy, edits):
    frames, notes = read(copy("md_restart", *edits))
    assert_close([frame.energy for frame in frames], [-204.20725, -204.19275, -204.18187], 1e-5)
    assert_close(frames[1].positions[1], [1.37157, 1.31984, 1.41113], 1e-5)
    assert_close(frames[1].forces[1], [-0.57793, 0.77251, -1.51709], 1e-5)
    assert frames[0].stress[2, 2] / GPa == pytest.approx(-21.26, abs=1e-3)  # nothing kinetic
    assert left_out(notes, "md_dumpfreq 1") == 3


def test_the_dump_of_another_md_gives_no_labels(copy):
    run = copy("md_unconverged")
    frames, notes = read(run)
    assert frames[0].energy == pytest.approx(-204.19774, abs=1e-5)
    assert len(frames) == 5 and left_out(notes, "did not converge") == 1
    shutil.copy(SAMPLES / "md_restart/OUT.ABACUS/MD_dump", run / "OUT.ABACUS")
    frames, notes = read(run)
    assert not any(frame.has_labels for frame in frames)
    assert left_out(notes, "not in the log") == 3


def test_the_layout_after_version_3_10_counts_md_steps_from_one(copy):
    run = copy(
        "md_restart",
        (MD_LOG, r"DYNAMICS : (\d)", lambda match: f"DYNAMICS: {int(match[1]) + 1}"),
        (MD_LOG, r"tau[cd]_Si\d", "Si"),
        (MD_LOG, "final etot is", "#TOTAL ENERGY#"),
        (MD_LOG, "number of atom for", "Number of atoms for"),
        (MD_LOG, r"(TOTAL-FORCE.*)", r"#\1#\n ------------\n Atoms Force_x Force_y Force_z"),
        (MD_LOG, r"TOTAL-STRESS.*", r"#TOTAL-STRESS (kbar)#"),
        ("OUT*/MD_dump", r"VIRIAL.*\n.*\n.*\n.*\n|FORCE \S+", ""),
    )
    for found, expected in zip(read(run)[0], read(SAMPLES / "md_restart")[0], strict=True):
        assert_same_frame(found, expected)


def test_the_log_outranks_files_that_were_edited_after_the_run(copy):
    settings = "suffix next\ncalculation md\nnelec 7\nvdw_method d2\ndft_functional scan\nsymmetry"
    run = copy("plain", ("STRU", "0.27 ", "0.31 "), ("INPUT", "symmetry", settings))
    (frame, expected), notes = read(run, SAMPLES / "plain")
    assert_same_frame(frame, expected, 1e-4)
    assert len(notes.levels) == 1 and not (notes.doubts or notes.warnings)
    assert run / "OUT.ABACUS/INPUT" in files_of(run / SCF_LOG)


def test_a_log_is_read_beside_a_later_run_or_by_itself(copy):
    run = copy("out_stru")
    shutil.copy(SAMPLES / "d2" / SCF_LOG, run / SCF_LOG)
    frames, notes = read(run)
    assert frames[-1].energy == pytest.approx(-204.67177)
    assert len(notes.levels) == 2 and "later run" in notes.warnings[0]
    kept = (run / SCF_LOG).rename(run / "OUT.ABACUS/running_scf_old.log")
    assert (
        only_frame(kept).energy == only_frame(kept.rename(run / "kept")).energy == frames[-1].energy
    )


def test_only_the_first_log_of_out_alllog_is_read(copy):
    log = copy("plain") / SCF_LOG
    shutil.copy(log, log.with_name("running_scf_2.log"))
    log.rename(log.with_name("running_scf_1.log"))
    assert len(read(log.parent)[0]) == 1


@pytest.mark.parametrize(
    ("name", "keyword"),
    [
        ("field", "efield_amp"),
        ("gate", "gate_flag"),
        ("solvent", "imp_sol"),
        ("lennard_jones", "esolver_type lj"),
    ],
)
def test_energies_that_the_atoms_alone_do_not_decide_are_no_labels(name, keyword):
    frames, notes = read(SAMPLES / name)
    assert all(frame.is_left_out and not frame.has_labels for frame in frames)
    assert left_out(notes, keyword) == len(frames) > 0


def test_a_dipole_correction_is_a_label_if_its_input_says_so(copy):
    assert only_frame(SAMPLES / "dipole_correction").has_labels
    assert left_out(read(copy("field", ("INPUT", "efield_.*", "")))[1], "efield_flag") == 1


@pytest.mark.parametrize(
    ("name", "edits", "setting"),
    [
        ("d2", [("INPUT", "vdw_method d2", "")], "vdw_method"),
        ("hubbard", [(SCF_LOG, "ksdft_lcao", "ksdft_pw")], "Hubbard U of Si"),
        ("hubbard", [("OUT*/INPUT", "plus_u 1", "plus_u 0")], "basis_type"),
        ("kind_names", [(SCF_LOG, "pz-vbc", "pbe-rrkj")], "pseudopotential of Si"),
        ("plain", [(SCF_LOG, "SLAPZNOGXNOGC", "PBE")], "the functional"),
        ("plain", [("OUT*/INPUT", "sigma 0.015", "sigma 0.2")], "smearing_sigma"),
    ],
)
def test_settings_that_shift_the_energy_are_told_apart(copy, name, edits, setting):
    one, other = read(SAMPLES / "plain", copy(name, *edits))[1].levels
    differing = [key for key in one if key in other and one[key][0] != other[key][0]]
    assert [setting in key for key in differing] == [True]


def test_equal_settings_in_other_words_are_equal(copy):
    words = "nelec 8\ndft_functional LDA\nlspinorb false\nhubbard_u 4\nsymmetry"
    edits = ("INPUT", "symmetry", words), (SCF_LOG, "AUTOSET.*", "XC functional updated to : LDA")
    notes = read(SAMPLES / "plain", SAMPLES / "kind_names", copy("right_handed", *edits))[1]
    assert len(notes.levels) == 1 and not notes.doubts


def test_charges_and_spins_are_doubted(copy):
    plain = SAMPLES / "plain"
    assert "charge 1, but 0" in doubt("charge_or_spin", plain, SAMPLES / "charged")
    triplet = copy("plain", ("OUT*/INPUT", "nupdown 0", "nupdown 2"))
    assert "nupdown" in doubt("charge_or_spin", plain, triplet)
    excited = copy("plain", ("OUT*/INPUT", "ocp 0", "ocp 1"), to="excited")
    assert "occupations" in doubt("charge_or_spin", excited)


@pytest.mark.parametrize("moment", [" = 2", "\t0\t1.2\t1.6", " = [ 0, 0, 2 ]"])
def test_one_structure_in_two_magnetic_orders_is_doubted(copy, moment):
    magnetic = f"total magnetism (Bohr mag/cell){moment}\nfinal etot is -203.07 eV"
    run = copy("plain", (SCF_LOG, "final etot.*", magnetic))
    assert "other magnetic moments" in doubt("charge_or_spin", SAMPLES / "plain", run)


def test_a_step_with_a_bad_number_is_left_out(copy):
    frames, notes = read(copy("cell_in_turns", ("OUT*/running*", "1.8100720015", "nan")))
    assert [frame.has_labels for frame in frames] == [True, False]
    assert "'nan'" in notes.warnings[0] and left_out(notes, "bad number") == 1


@pytest.mark.parametrize(
    ("old", "new", "advice"),
    [
        ("final etot.*", "", "finished"),
        ("AUTOSET.*", "number of atom for this type = 2", "damaged"),
    ],
)
def test_a_log_without_a_sound_step_is_refused(copy, old, new, advice):
    assert advice in refusal(copy("plain", (SCF_LOG, old, new)))


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("plain", SCF_LOG),
        ("cell_in_turns", "OUT.ABACUS/running_cell-relax.log"),
        ("md_restart", MD_LOG),
        ("md_restart", "OUT.ABACUS/MD_dump"),
    ],
)
def test_a_file_that_is_cut_anywhere_gives_right_values_and_a_message(copy, name, file):
    run, whole = copy(name), read(SAMPLES / name)
    content = (run / file).read_bytes()
    for end in range(1, len(content) - 60, len(content) // 60):
        (run / file).write_bytes(content[:end])
        try:
            frames, notes = read(run / file if file.endswith("log") else run)
        except InputError:
            continue
        assert notes.warnings or notes.left_out != whole[1].left_out or len(frames) == len(whole[0])
        for frame, expected in zip(frames, whole[0], strict=False):
            for label in ("positions", "cell", "energy", "forces", "stress"):
                if getattr(frame, label) is not None:
                    assert_close(getattr(frame, label), getattr(expected, label), 1e-6)
