"""What a VASP run's settings mean for its labels."""

import re

import pytest

from mpi_train.data.readers.levels import conflict
from tests.data.format_samples import random_crystals, write_deepmd_raw, write_mlab
from tests.data.reading import FORCES, doubt, read, read_to_predict, refusal, saved
from tests.data.vasp_samples import outcar_text, vasprun_text


def outcar(*lines, **options):
    return outcar_text(**options).replace("   NELM ", "\n".join([*lines, "   NELM "]))


def vasprun(text=None, **tags):
    items = "".join(f'<i name="{tag}">{value}</i>\n' for tag, value in tags.items())
    return (text or vasprun_text()).replace(
        "<parameters>", f"<incar>\n{items}</incar>\n<parameters>"
    )


def with_k_points(*lines):
    return outcar().replace("   ions per", "\n".join([*lines, "   ions per"]))


PATH = "Interpolating k-points between supplied coordinates."  # as VASP 6 spells it
LINE_MODE = '<kpoints><generation param="listgenerated"/></kpoints>\n<parameters>'


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        (outcar("ICHARG =     11    charge: 1-file 2-atom 10-const"), "ICHARG = 11"),
        (outcar("IALGO  =      2    algorithm"), "ALGO = None"),
        (with_k_points("  interpolating k-points between supplied coordinates"), "line mode"),
        (with_k_points(PATH), "line mode"),
        (vasprun(ICHARG=12), "ICHARG = 12"),
        (vasprun(METAGGA="Mbj"), "METAGGA = MBJ"),
        (vasprun(ALGO="G0W0"), "ALGO = G0W0"),
        (vasprun_text().replace("<parameters>", LINE_MODE), "line mode"),
    ],
    ids=lambda value: value[:12],
)
def test_a_run_without_labels_is_left_out_but_predicted(tmp_path, text, setting):
    for reader in (read, read_to_predict):
        frames, notes = reader(saved(tmp_path, text, "run"))
        assert [(frame.has_labels, frame.is_left_out) for frame in frames] == [(False, True)] * 2
        assert [(setting in why, count) for why, count in notes.left_out.items()] == [(True, 2)]


@pytest.mark.parametrize("mesh", ["Automatic generation of k-mesh.", " KPOINTS_OPT: bands"])
def test_a_path_beside_a_mesh_leaves_the_labels(tmp_path, mesh):
    frames, _ = read(saved(tmp_path, with_k_points(mesh, PATH), "OUTCAR"))
    assert [frame.energy for frame in frames] == [-1.5, -2.5]


def test_steps_that_nwrite_does_not_print_are_counted(tmp_path):
    parts = re.split(r"(?s)( +direct lattice.*?(?=  free  energy))", outcar(iterations=(2, 2, 2)))
    text = "".join(parts[:3] + parts[4:])
    assert "lacks its elements, lattice or forces" in refusal(saved(tmp_path, text, "OUTCAR"))
    text = text.replace("   NELM ", "   NWRITE =      0    write-flag & timer\n   NELM ")
    frames, notes = read(saved(tmp_path, text, "OUTCAR"))
    assert [frame.energy for frame in frames] == [-1.5, -3.5]
    assert [("NWRITE = 0" in why, count) for why, count in notes.left_out.items()] == [(True, 1)]


def test_a_dft_code_is_not_suspected_of_lengths_in_bohr(tmp_path):
    (apart,) = random_crystals(0, 1)
    apart.positions, apart.cell, apart.forces = (
        2 * apart.positions,
        2 * apart.cell,
        9 * apart.forces,
    )
    assert not read(write_mlab([apart], tmp_path))[1].doubts
    assert "Bohr" in doubt("density", write_deepmd_raw([apart], tmp_path / "converted"))


def test_a_response_run_is_judged_by_its_ground_state(tmp_path):
    parts = '<scstep>\n<energy>\n<i name="alphaZ">1</i>\n'
    text = vasprun_text(iterations=(9,)).replace("<scstep>\n<energy>\n", parts, 2)
    assert not read(saved(tmp_path, vasprun(text), "run"))[0]
    assert read(saved(tmp_path, vasprun(text, LEPSILON="T"), "run"))[0][0].energy == -1.5


@pytest.mark.parametrize(
    ("other", "setting"),
    [
        (outcar("GGA     =    PE    GGA type", "ENCUT = 520", "ISPIN = 2"), None),
        (outcar("GGA     =    PS    GGA type"), "functional"),
        (outcar("METAGGA = SCAN"), "functional"),
        (outcar("IVDW         = 12"), "IVDW"),
        (outcar("U (eV)           for each species LDAUU =   4.0  0.0"), "Hubbard U of Ca"),
        (outcar().replace("Ca_sv", "Ca_pv"), "pseudopotential of Ca"),
        (outcar().replace("Ca_sv", "Sr_sv"), None),
    ],
    ids=lambda value: str(value)[:9],
)
def test_settings_that_shift_energies_make_another_level(tmp_path, other, setting):
    saved(tmp_path, outcar(), "a/OUTCAR"), saved(tmp_path, other, "b/OUTCAR")
    levels = read(tmp_path)[1].levels
    assert len(levels) == 1 + bool(setting)
    assert not setting or setting in conflict(*levels).in_words


def test_two_magnetic_orders_of_the_same_structure(tmp_path):
    saved(tmp_path, outcar("ISPIN = 2", "MAGMOM = 2*3.0"), "a/OUTCAR")
    saved(tmp_path, outcar("ISPIN = 2", "MAGMOM = 3 -3").replace("-1.5000", "-1.7000"), "b/OUTCAR")
    assert "other magnetic moments" in doubt("charge_or_spin", tmp_path)


def test_charged_and_neutral_cells_of_the_same_atoms(tmp_path):
    for electrons in (11, 12):
        saved(
            tmp_path, outcar("ZVAL = 10.00 1.00", f"NELECT = {electrons}.0"), f"OUTCAR{electrons}"
        )
    assert "charge -1" in doubt("charge_or_spin", tmp_path)


def test_columns_without_dispersion_are_passed_over(tmp_path):
    text = outcar().replace("(eV/Angst)", "(eV/Angst), FORCE-w/o vdW (eV/Angst)")
    text = text.replace("500000      0.000000      0.000000", "500000 0 0 9 9 9")
    text = text.replace("50000000 eV", "50000000 eV    w/o vdW = -9.0 eV")
    frame = read(saved(tmp_path, text, "OUTCAR"))[0][0]
    assert (frame.energy, frame.forces.tolist()) == (-1.5, FORCES)


def test_a_cut_list_of_species_is_named(tmp_path):
    text = outcar().replace("=    1   1", "=    1")
    assert "counts only 1 of the 2 species" in refusal(saved(tmp_path, text, "OUTCAR"))


def test_a_step_is_counted_once_among_ml_ab_and_outcar(tmp_path):
    steps, _ = read(saved(tmp_path, outcar(), "OUTCAR"))
    steps[0].positions += steps[0].cell[2] + 3e-6
    earlier = random_crystals(0, 1)
    write_mlab(earlier + steps, tmp_path).rename(tmp_path / "ML_ABN")
    write_mlab(earlier, tmp_path)
    frames, notes = read(tmp_path)
    assert [frame.energy for frame in frames] == pytest.approx([-1.5, -2.5, earlier[0].energy])
    assert sum(notes.left_out.values()) == 3
