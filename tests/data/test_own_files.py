"""Our own extended XYZ is read as written, whatever flags other files need."""

import ase.io
import numpy as np
import pytest
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT

from mpi_train.data.xyz_output import as_extended_xyz
from tests.data.reading import frame_text, read, read_to_predict, refusal, saved

FLAGS = {
    "energy_unit": "Hartree",
    "length_unit": "Bohr",
    "forces_unit": "Ha/Bohr",
    "stress_unit": "vasp_kbar",
    "stress_order": "vasp",
    "energy_key": "E",
    "forces_key": "F",
    "stress_key": "S",
}
COLUMNS = "Properties=species:S:1:pos:R:3:F:R:3"


@pytest.fixture
def copper():
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.1, seed=1)
    atoms.calc = EMT()
    atoms.get_stress()
    return atoms


@pytest.mark.parametrize("is_alone", [True, False])
def test_no_flag_changes_or_refuses_it(tmp_path, copper, is_alone):
    own = saved(tmp_path, as_extended_xyz([copper]), "a.xyz")
    other = saved(tmp_path, frame_text('E=-1 S="0 0 0 9 0 0"', columns=COLUMNS), "b.xyz")
    frames, notes = read(own, *([] if is_alone else [other]), **FLAGS)
    assert not notes.doubts
    assert frames[0].energy == pytest.approx(copper.get_potential_energy())
    assert frames[0].positions == pytest.approx(copper.positions, abs=1e-8)
    assert frames[0].forces == pytest.approx(copper.get_forces(), abs=1e-8)
    assert frames[0].stress == pytest.approx(copper.get_stress(voigt=False))
    if not is_alone:
        assert frames[1].energy == pytest.approx(-units.Hartree)
        assert frames[1].stress[0, 1] == pytest.approx(-0.9 * units.GPa)


def test_a_key_that_other_files_lack_is_still_refused(tmp_path, copper):
    own = saved(tmp_path, as_extended_xyz([copper]), "a.xyz")
    assert "no frame has the key 'E'" in refusal(own, saved(tmp_path, frame_text()), energy_key="E")


@pytest.mark.parametrize("was_labelled", [True, False])
def test_labels_that_are_added_later_follow_the_flags(tmp_path, copper, was_labelled):
    path = saved(tmp_path, as_extended_xyz([copper if was_labelled else copper.copy()]))
    assert read_to_predict(path, length_unit="Bohr")[0][0].cell == pytest.approx(copper.cell.array)
    atoms = ase.io.read(path)
    atoms.info |= {"E": -1.0, "S": np.array([0, 0, 0, 9.0, 0, 0])}
    atoms.arrays["F"] = np.full((4, 3), 0.01)
    ase.io.write(path, atoms)
    (frame,), notes = read(path, **FLAGS)
    assert not notes.doubts
    assert frame.energy == pytest.approx(-units.Hartree)
    assert frame.stress[0, 1] == pytest.approx(-0.9 * units.GPa)
    assert frame.cell == pytest.approx(copper.cell.array)
