"""Made-up .castep files in the layout of real ones."""

import numpy as np
import pytest
from ase.units import Bohr, GPa, Hartree

from tests.data.reading import doubt, read, refusal, saved

END = "Finalisation time   =      0.02 s\n"
CELL = " Real Lattice(A)  Reciprocal Lattice(1/A)\n 3.0 0.0 0.0 2.1 0.0 0.0\n"
CELL += " 0.0 3.0 0.0 0.0 2.1 0.0\n 0.0 0.0 3.0 0.0 0.0 2.1\n"
STRESS = " *** Stress Tensor ***\n * Cartesian components (GPa) *\n * x y z *\n"
STRESS += " * x 2.0 0.0 0.5 *\n * y 0.0 1.0 0.0 *\n * z 0.5 0.0 1.0 *\n"


def header(*settings):
    lines = ["| CCC AA SSS TTTTT |", "| Welcome to Academic Release CASTEP version 24.1 |"]
    return "\n".join([*lines, "using functional  : PBE", *settings, CELL])


def sites(u):
    title = " x Element Atom Fractional coordinates of atoms x\n x Number u v w x\n x---x\n"
    return f"{title} x Si 1 0.0 0.0 0.0 x\n x Si:b 1 {u} 0.5 0.5 x\n xxxx\n"


def forces(fx, title="Forces"):
    heading = f" **** {title} ****\n * *\n * Cartesian components (eV/A) *\n * x y z *\n"
    return f"{heading} * Si 1 {fx} 0.0 0.1 *\n * Si:b 1 -0.3 0.0 -0.1 *\n * *\n"


def step(u=0.52, energy="Final energy = -214.1 eV\n", fx=0.3):
    return sites(u) + energy + forces(fx)


def frames_of(folder, text):
    return read(saved(folder, text, "run.castep"))


@pytest.mark.parametrize(
    "lines",
    [
        "Final energy = -214.1 eV\nDispersion corrected final energy* = -214.75 eV\n",
        "Final energy, E = -214.0 eV\nFinal free energy (E-TS) = -214.1 eV\n"
        "NB est. 0K energy (E-0.5TS) = -214.05 eV\n"
        "Dispersion corrected final energy*, Ecor. = -214.65 eV\n"
        "Dispersion corrected final free energy* (Ecor.-TS) = -214.75 eV\n"
        "NB dispersion corrected est. 0K energy* = -214.7 eV\n",
        "Calculating total energy with cut-off of 145.000eV.\nFinal energy = -214.0 eV\n"
        "Calculating total energy with cut-off of 150.000eV.\nFinal energy = -0.21475E+003eV\n",
    ],
)
def test_the_energy_is_the_one_that_the_forces_belong_to(tmp_path, lines):
    again = forces(7.0, "Constrained Forces") + STRESS.replace("2.0", "-2.0")
    (frame,), _ = frames_of(tmp_path, header() + step(energy=lines) + STRESS + again + END)
    assert frame.energy == -214.75 and frame.forces[0, 0] == 0.3
    assert frame.positions[1, 0] == pytest.approx(1.56)
    assert frame.stress[0] == pytest.approx([2 * GPa, 0, 0.5 * GPa])


def test_appended_runs_and_every_optimizers_steps_are_read(tmp_path):
    later = "Starting DMD iteration 1 ...\n" + step(0.54, "Final energy = -214.05 eV\n")
    result = "DMD: Final Configuration:\n" + sites(0.55) + forces(9.0)
    frames, notes = frames_of(
        tmp_path, header() + step() + END + header() + step() + later + result + END
    )
    assert [frame.energy for frame in frames] == [-214.1, -214.1, -214.05] and not notes.left_out
    assert (frames[2].positions[1, 0], frames[2].forces[0, 0]) == pytest.approx((1.62, 0.3))


def test_constraints_zero_no_label(tmp_path):
    fixed = header() + step(fx="0.0(cons'd)")
    (frame,), _ = frames_of(tmp_path, fixed + END)
    assert frame.masked.tolist() == [True, False]
    result = "BFGS: Final Configuration:\n" + sites(0.52) + forces(0.3, "Unconstrained Forces")
    (frame,), _ = frames_of(tmp_path, fixed + result + forces(0, "Constrained Forces") + END)
    assert frame.masked is None and frame.forces[0, 0] == 0.3


def test_stated_units_are_honoured(tmp_path):
    text = header() + step(energy="Final energy = -7.9 Ha\n") + END
    (frame,), _ = frames_of(tmp_path, text.replace("eV/A", "Ha/Bohr").replace("(A)", "(Bohr)"))
    expected = [-7.9 * Hartree, 0.3 * Hartree / Bohr, 3 * Bohr]
    np.testing.assert_allclose([frame.energy, frame.forces[0, 0], frame.cell[0, 0]], expected)
    assert "unknown unit 'dyne'" in refusal(
        saved(tmp_path, text.replace("eV/A", "dyne"), "a.castep")
    )


def test_steps_that_are_no_labels_are_counted(tmp_path):
    failed = "*Warning* max. SCF cycles performed but system has not reached the groundstate.\n"
    text = header() + step() + "Starting MD iteration 1 ...\n" + failed + step(0.53)
    text += "Starting MD iteration 2 ...\nStarting MD iteration 3 ...\n" + forces(5.0) + END
    frames, notes = frames_of(tmp_path, text)
    assert [frame.has_labels for frame in frames] == [True, False]
    assert sorted(notes.left_out.values()) == [1, 2] and "max_scf_cycles" in str(notes.left_out)
    search = header("type of calculation  : transition state search") + step() + END
    assert not frames_of(tmp_path, search)[0][0].has_labels


def test_other_charges_and_dispersion_corrections_show(tmp_path):
    plain = saved(tmp_path, header() + step() + END, "plain.castep")
    charged = header("net charge of system  : 1.0") + step() + END
    assert "the charge 1" in doubt("charge_or_spin", plain, saved(tmp_path, charged, "ion.castep"))
    other = saved(
        tmp_path, header("SEDC with  : G06 correction scheme") + step() + END, "d2.castep"
    )
    assert [frame.level for frame in read(plain, other)[0]] == [0, 1]
    mixed = header() + " x Mixture Fractional coordinates of atoms Components Weights x\n" + step()
    assert "several elements" in refusal(saved(tmp_path, mixed + END, "vca.castep"))


def test_two_versions_names_of_the_lda_do_not_conflict(tmp_path):
    for name in ("Local Density Approximation", "Perdew-Zunger Local Density Approximation"):
        saved(tmp_path, header().replace("PBE", name) + step() + END, f"{name[0]}.castep")
    assert [frame.level for frame in read(*tmp_path.glob("*.castep"))[0]] == [0, 0]
