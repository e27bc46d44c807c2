"""The output of pw.x. The samples are trimmed runs of `tools.dft_oracle.espresso`, with 7.5."""

import re

import ase.io
import numpy as np
import pytest
from ase.units import Rydberg

from mpi_train.data.readers.levels import conflict
from tests.data.reading import ROOT, doubt, read, read_to_predict, refusal, saved

SAMPLES = ROOT / "tests/data/samples/espresso"
# Made up, with only the lines that carry data.
START = """
     Program PWSCF v.7.2 starts on  1Jan2024
     number of atoms/cell      =            2
     number of atomic types    =            2
     celldm(1)=   8.000000  celldm(2)=   0.000000  celldm(3)=   0.000000
     crystal axes: (cart. coord. in units of alat)
               a(1) = (   1.000000   0.000000   0.000000 )
               a(2) = (   0.000000   1.000000   0.000000 )
               a(3) = (   0.000000   0.000000   1.000000 )
{}
     site n.     atom                  positions (alat units)
         1           Fe1 tau(   1) = (   0.0000000   0.0000000   0.0000000  )
         2           O   tau(   2) = (   0.4000000   0.0000000   0.0000000  )
"""
FORCES = """
     Forces acting on atoms (cartesian axes, Ry/au):

     atom    1 type  1   force =     0.01000000    0.00000000    0.00000000
     atom    2 type  2   force =    -0.01000000    0.00000000    0.00000000
"""
REFINE = "     EXX: now go back to refine exchange calculation\n"


def energy(value, mark="!"):
    return f"{mark:2}   total energy              =     {value:.8f} Ry\n"


def test_a_hybrid_gives_its_last_energy_and_an_unfinished_one_none(tmp_path):
    loops = START.format("") + energy(-10) + REFINE + energy(-11) + energy(-11.1, "") + REFINE
    whole = loops + energy(-11.2) + energy(-11.3, "!!") + FORCES
    (frame,), _ = read(saved(tmp_path, whole, "a.out"))
    assert frame.energy == pytest.approx(-11.3 * Rydberg)
    frames, _ = read(saved(tmp_path, whole + loops, "a.out"))
    assert sum(frame.has_labels for frame in frames) == 1


@pytest.mark.parametrize(
    "line", ["     U(Fe1-3d) =  4.3000", "  Fe1    2     4.3000   0.0000   0.0000   0.0000"]
)
def test_a_hubbard_u_makes_another_level(tmp_path, line):
    for name, hubbard in (("a.out", line), ("b.out", line), ("c.out", "")):
        saved(tmp_path, START.format(hubbard) + energy(-10) + FORCES, name)
    assert "the Hubbard U of Fe is 4.30 eV" in conflict(*read(tmp_path)[1].levels).in_words


def sample(name):
    return (SAMPLES / f"{name}.out").read_text()


def labelled(path):
    frames, notes = read(path)
    return [frame for frame in frames if frame.has_labels], notes


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "left_handed",
        "verbose",
        "d3",
        "dipole",
        "relax",
        "vc_relax",
        "md",
        "constrained_md",
        "vc_md",
        "version_6",
    ],
)
def test_what_ase_reads_rightly_is_unchanged(name):
    path = SAMPLES / f"{name}.out"
    frames, notes = read(path)
    for frame, atoms in zip(frames, ase.io.read(path, ":", "espresso-out"), strict=True):
        results = atoms.calc.results
        assert frame.energy == pytest.approx(results["energy"], abs=1e-9)
        np.testing.assert_allclose(frame.cell, atoms.cell, atol=1e-6)
        np.testing.assert_allclose(frame.positions, atoms.positions, atol=1e-6)
        np.testing.assert_allclose(frame.forces, results["forces"], atol=1e-9)
        if "stress" in results:
            np.testing.assert_allclose(frame.stress, atoms.get_stress(voigt=False), atol=1e-9)
    assert not (notes.left_out or notes.warnings or notes.doubts)


@pytest.mark.parametrize(
    ("name", "rydberg", "force"),
    [
        ("hubbard", -14.19740012, -1.71498),
        ("makov_payne", -2.14729270, 0.75727),  # the forces lack the correction
        ("hybrid", -14.48915970, -4.49659),
    ],
)
def test_runs_that_ase_cannot_read(name, rydberg, force):
    (frame,), _ = read(SAMPLES / f"{name}.out")
    assert frame.energy == pytest.approx(rydberg * Rydberg, abs=3e-5)
    assert frame.forces[0, 0] == pytest.approx(force, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "stated", "file"),
    [
        ("Cs", "C ", "C.UPF"),
        ("X1", "C ", "mine.UPF"),
        ("Ca", "ca", "c_pbe.UPF"),  # "carbon"
        ("Cs", "  ", "CPBE.RRKJ3"),  # only the mass tells
    ],
)
def test_a_species_is_the_element_of_its_pseudopotential(tmp_path, name, stated, file):
    text = sample("species_names").replace("Cs", name).replace("C.UPF", file)
    text, changed = re.subn(r" C ?\( 1.00\)", f" {stated}( 1.00)", text)
    (frame,), _ = read(saved(tmp_path, text, "a.out"))
    assert changed and frame.numbers.tolist() == [14, 6]


def test_a_species_of_no_element_is_refused(tmp_path):
    text = sample("plain").replace("Si(", "  (").replace("Si", "Q")
    assert "ATOMIC_SPECIES" in refusal(saved(tmp_path, text, "a.out"))
    frames, notes = labelled(saved(tmp_path, sample("plain").replace("Si(", "Xx("), "a.out"))
    assert not frames and "virtual atom" in next(iter(notes.left_out))


@pytest.mark.parametrize(
    ("name", "cause", "steps"),
    [
        ("unconverged", "did not converge", 1),
        ("never_converged", "did not converge", 3),
        ("external_forces", "ATOMIC_FORCES", 1),
        ("sawtooth", "tefield", 1),
        ("berry_field", "lelfield", 1),
        ("gate", "gate", 1),
        ("spin_penalty", "constrained_magnetization", 1),
    ],
)
def test_steps_that_are_no_labels_are_counted(name, cause, steps):
    frames, notes = read(SAMPLES / f"{name}.out")
    ((reason, count),) = notes.left_out.items()
    assert cause in reason.rpartition(".out")[2] and count == len(frames) == steps
    assert not any(frame.has_labels for frame in frames)


def test_a_hybrids_last_inner_loop_must_converge_too(tmp_path):
    start, _, end = sample("hybrid").rpartition("estimated scf accuracy")
    text = f"{start}estimated scf accuracy    <       0.00100000 Ry{end.partition('Ry')[2]}"
    assert not labelled(saved(tmp_path, text, "a.out"))[0]


@pytest.mark.parametrize(("pull", "labels"), [("0.05", 0), ("0.0", 3)])
def test_opposite_pulls_on_an_md_are_known_from_its_input(tmp_path, pull, labels):
    saved(tmp_path, f"ATOMIC_FORCES\nSi1 {pull} 0 0\nSi1 -{pull} 0 0\nK_POINTS gamma\n", "pw.in")
    assert len(labelled(saved(tmp_path, sample("pulled_md"), "a.out"))[0]) == labels


def test_a_net_pull_on_an_md_is_known_without_its_input(tmp_path):
    text = re.sub(r"(atom    1 type  1   force =) +\S+", r"\1     0.50000000", sample("md"))
    assert not labelled(saved(tmp_path, text, "a.out"))[0]


@pytest.mark.parametrize(
    ("name", "energy", "position", "vector"),
    [  # A single point at this geometry gave this energy.
        ("appended_restart", -196.72674, [1.3188, 1.3371, 1.39155], [0.1, 2.7, 2.7]),
        (
            "appended_vc_restart",
            -199.5578,
            [1.28518, 1.42541, 1.53334],
            [-0.14756, 2.89579, 2.96069],
        ),
    ],
)
def test_a_restart_has_the_saved_geometry_and_not_the_printed_one(
    tmp_path, name, energy, position, vector
):
    (*_, frame), notes = labelled(SAMPLES / f"{name}.out")
    assert frame.energy == pytest.approx(energy, abs=3e-4)
    np.testing.assert_allclose([frame.positions[1], frame.cell[0]], [position, vector], atol=1e-5)

    start, mark, end = sample(name).rpartition("     Program PWSCF")
    after_a_gap = start + mark + re.sub(r"(it\w* = +)4", r"\g<1>9", end)
    for text, labels in ((mark + end, 0), (after_a_gap, 3)):
        frames, notes = labelled(saved(tmp_path, text, "a.out"))
        assert len(frames) == labels and "restart_mode" in next(iter(notes.left_out))


def test_a_restart_whose_cell_alone_has_moved_is_left_out(tmp_path):
    text = "     Program PWSCF" + sample("appended_vc_restart").rpartition("Program PWSCF")[2]
    assert not labelled(saved(tmp_path, re.sub(".*from file used.*", "", text), "a.out"))[0]


def test_appended_runs_keep_their_own_settings(tmp_path):
    names = ("unconverged", "sawtooth", "appended_bands", "species_names")
    frames, notes = labelled(saved(tmp_path, "".join(map(sample, names)), "a.out"))
    assert [frame.numbers.tolist() for frame in frames] == [[14, 14], [14, 6]]
    assert sum(notes.left_out.values()) == 3 and "bands" in list(notes.left_out)[-1]


def test_the_stress_of_esm_is_not_a_whole_tensor():
    (frame,), notes = read(SAMPLES / "esm.out")
    assert frame.forces is not None and frame.stress is None and notes.left_out


@pytest.mark.parametrize(("name", "cause"), [("charge", "charge 1"), ("fixed_spin", "spin")])
def test_charges_and_spins_must_agree(name, cause):
    assert cause in doubt("charge_or_spin", SAMPLES / "plain.out", SAMPLES / f"{name}.out")


def test_one_structure_must_have_one_magnetic_order(tmp_path):
    free = re.sub(r" \(up:.*", "", sample("fixed_spin")).replace("magn=  0.", "magn=  2.")
    path = saved(tmp_path, free, "a.out")
    assert "other magnetic moments" in doubt("charge_or_spin", SAMPLES / "plain.out", path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (("plain", "d2"), "is none in"),
        (("d2", "d3"), "is D2 in"),
        (("ts", "mbd"), "but MBD in"),
        (("plain", "hubbard"), "but 2.00 eV in"),
        (("plain", "hybrid"), "but PBE0 in"),
    ],
)
def test_settings_that_shift_energies_conflict(names, cause):
    assert cause in conflict(*read(*(SAMPLES / f"{name}.out" for name in names))[1].levels).in_words


def test_the_damping_of_d3_comes_from_the_input(tmp_path):
    for folder, keyword in (("a", "! dftd3_version=4"), ("b", "dftd3_version = 4")):
        saved(tmp_path, f"&system\n{keyword}\n/", f"{folder}/pw.in")
        saved(tmp_path, sample("d3"), f"{folder}/pw.out")
    assert (
        "(dftd3_version) is 3"
        in conflict(*read(*sorted(tmp_path.glob("*/pw.out")))[1].levels).in_words
    )


def test_other_names_for_the_same_settings_do_not_conflict(tmp_path):
    text = sample("version_6").replace("Si.pz-vbc.UPF", "Si.upf")
    path = saved(tmp_path, re.sub("SLA +PZ +NOGX +NOGC", "LDA", text), "a.out")
    assert len(read(path, SAMPLES / "plain.out")[1].levels) == 1
    path.write_text(text.replace("a974d1b8", "00000000"))
    assert (
        "pseudopotential of Si" in conflict(*read(path, SAMPLES / "plain.out")[1].levels).in_words
    )


def test_a_file_that_is_cut_anywhere_gives_only_right_labels(tmp_path):
    text, whole = sample("vc_md"), read(SAMPLES / "vc_md.out")[0]
    first = text.index("Forces acting")
    assert "no whole step" in refusal(saved(tmp_path, text[: text.index("End of self")], "a.out"))
    for end in range(first, text.index("JOB DONE"), 37):
        for appended in ("", sample("unconverged")):
            path = saved(tmp_path, text[:end] + appended, "a.out")
            frames, notes = read(path)
            assert appended or (frames[0].has_labels and "cut off" in notes.warnings[0])
            for frame in filter(lambda frame: frame.has_labels, frames):
                for name in ("cell", "positions", "energy", "forces", "stress"):
                    value, right = getattr(frame, name), getattr(whole[frame.origin.frame], name)
                    assert value is None or np.array_equal(value, right), (end, name)


@pytest.mark.parametrize(("damage", "cause"), [("NaN", "finite"), ("", "3 numbers")])
def test_a_damaged_force_is_refused(tmp_path, damage, cause):
    text = re.sub(r"(force = +)\S+", rf"\1{damage}", sample("plain"), count=1)
    assert cause in refusal(saved(tmp_path, text, "a.out"))


def test_a_damaged_header_is_refused(tmp_path):
    text = sample("plain").replace("number of atoms/cell", "")
    assert "header lacks" in refusal(saved(tmp_path, text, "a.out"))


def test_a_prediction_passes_on_moments_and_fixed_atoms():
    (frame,), _ = read_to_predict(SAMPLES / "fixed_spin.out")
    assert frame.arrays["magmoms"].tolist() == [0.3275, 0.3271]
    last = read_to_predict(SAMPLES / "relax.out")[0][-1]
    assert last.arrays["move_mask"].tolist() == [[False, False, True], [True, True, True]]
