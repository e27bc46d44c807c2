"""Public DFT data, against what ASE and NumPy read from the same files."""

import ase.io
import numpy as np
import pytest
from ase.data import atomic_numbers
from ase.stress import voigt_6_to_full_3x3_stress
from numpy.testing import assert_allclose, assert_array_equal

from mpi_train.data.neighbours import find_edges
from mpi_train.records import Frame, Origin
from tests.conftest import require
from tests.data.reading import assert_same_frame, read
from tests.structures import SHARED_DATA as PUBLIC

JANUS = {"energy_key": "dft_energy", "forces_key": "dft_forces", "stress_key": "dft_stress"}


@pytest.fixture(autouse=True)
def public_data():
    require(PUBLIC.is_dir(), f"no public data in {PUBLIC}")


def names(pattern):
    return sorted(str(path.relative_to(PUBLIC)) for path in PUBLIC.rglob(pattern))


def frame_from(atoms, energy="energy", forces="forces", stress="stress"):
    values = atoms.info | atoms.arrays | (atoms.calc.results if atoms.calc else {})
    values = {key.lower(): value for key, value in values.items()}
    frame = Frame(atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, Origin("", 0))
    frame.energy, frame.forces = values[energy], values.get(forces, values.get("force"))
    if stress in values:
        frame.stress = voigt_6_to_full_3x3_stress(values[stress])
    if "virial" in values:
        frame.stress = -values["virial"].reshape(3, 3) / atoms.get_volume()
    return frame


@pytest.mark.parametrize("name", names("*.xyz"))
def test_extended_xyz(name):
    keys = JANUS if name.startswith("janus") else {}
    frames, notes = read(PUBLIC / name, **keys)
    assert (notes.left_out, notes.warnings, notes.doubts) == ({}, [], {})
    for frame, atoms in zip(frames, ase.io.read(PUBLIC / name, ":", parallel=False), strict=True):
        assert_same_frame(frame, frame_from(atoms, *keys.values()))
        assert frame.isolated_atom == ("isolated" in atoms.info.get("config_type", "").lower())
        find_edges(frame, 5.0)  # real data is within every limit


@pytest.mark.parametrize(
    "name", sorted({*names("OUTCAR*"), *names("*.xml")} - {"vasp/OUTCAR.ch4.ml"})
)
def test_vasp(name):
    unconverged = 2 if "unconverged" in name else 0
    frames, notes = read(PUBLIC / name)
    assert sum(notes.left_out.values()) == unconverged
    images = ase.io.read(PUBLIC / name, f"{unconverged}:", parallel=False)
    for frame, atoms in zip(frames, images, strict=True):
        assert_same_frame(frame, frame_from(atoms, energy="free_energy"), tolerance=1e-7)


def test_an_on_the_fly_run_gives_only_its_dft_steps():
    frames, notes = read(PUBLIC / "vasp/OUTCAR.ch4.ml")
    energies = [-24.12709802, -24.12724275, -24.12737148, -24.12697674]
    assert [frame.energy for frame in frames] == energies
    assert frames[1].stress[0, 0] * 1602.1766208 == pytest.approx(0.22662)
    assert list(notes.left_out.values()) == [10]
    lines = (PUBLIC / "vasp/OUTCAR.ch4.ml").read_text().splitlines()
    tables = [at for at, line in enumerate(lines) if line.strip().endswith("(eV/Angst)")]
    for frame, at in zip(frames, tables, strict=True):
        assert_array_equal(
            np.hstack([frame.positions, frame.forces]), np.loadtxt(lines[at + 2 : at + 7])
        )


@pytest.mark.parametrize("name", names("type.raw"))
def test_deepmd(name):
    system = (PUBLIC / name).parent
    frames, _ = read(system)

    def stacked(array):
        return np.concatenate([np.load(path) for path in sorted(system.glob(f"set.*/{array}.npy"))])

    symbols = (system / "type_map.raw").read_text().split()
    numbers = [atomic_numbers[symbols[kind]] for kind in np.loadtxt(PUBLIC / name, dtype=int)]
    periodic = "nopbc" not in name
    assert all(f.numbers.tolist() == numbers and (f.pbc == periodic).all() for f in frames)
    assert_array_equal([frame.energy for frame in frames], stacked("energy").ravel())
    assert_array_equal([frame.forces.ravel() for frame in frames], stacked("force"))
    assert_array_equal([frame.positions.ravel() for frame in frames], stacked("coord"))
    assert_array_equal([frame.cell.ravel() for frame in frames], stacked("box") if periodic else 0)


def test_the_gpumd_frame_agrees_with_its_outcar():
    converted = read(PUBLIC / "gpumd/virial_single_frames.xyz")[0][0]
    (original,), _ = read(PUBLIC / "gpumd/Cu_single-point")
    assert_same_frame(converted, original, tolerance=1e-6)
    assert_allclose(original.stress[0, 0], 168.76162 / 1602.1766208)


def test_a_folder_gives_a_vasp_run_once():
    assert len(read(PUBLIC / "vasp")[0]) == 4 + 1 + 1 + 10 + 3
