"""Inputs for real LAMMPS, and reading what they write."""

import os
import sys
from pathlib import Path

import numpy as np
from ase import Atom, Atoms
from ase.build import bulk
from numpy.testing import assert_allclose

from tests import jobs
from tests.conftest import require
from tests.structures import rattled

CONDA = Path(os.environ.get("MPI_TRAIN_TEST_LAMMPS", Path(sys.prefix) / "lammps"))
DEBIAN = Path("/usr")
ELEMENTS = ["Na", "Cl"]
BAR_PER_EV_A3 = 1.6021765e6  # LAMMPS's value
TO_VOIGT = [0, 1, 2, 5, 4, 3]

# Included with a variable `name`. It writes NAME.atoms and NAME.totals.
REPORT = """
compute energies all pe/atom
compute stresses all stress/atom NULL virial
compute pressure all pressure NULL virial
thermo_style custom step pe c_pressure[*]
dump report all custom 1 ${name}.atoms id type x y z fx fy fz c_energies c_stresses[*]
dump_modify report sort id format float %.15g
run 0
print "$(pe) $(c_pressure[1]) $(c_pressure[2]) $(c_pressure[3]) &
  $(c_pressure[4]) $(c_pressure[5]) $(c_pressure[6])" file ${name}.totals screen no
undump report
thermo_style custom step pe
uncompute energies
uncompute stresses
uncompute pressure
"""
PAIR = "pair_style mpi_train\npair_coeff * * model.pth Na Cl\n"


def installation(build):
    """The environment that chooses "conda" or "debian"."""
    if build == "conda":
        require((CONDA / "lib/liblammps.so").exists(), "no LAMMPS of conda-forge: run .ci/lammps")
        return {"MPI_TRAIN_LAMMPS": str(CONDA)}
    module = DEBIAN / "lib/python3/dist-packages/lammps"
    require(module.exists(), "no python3-lammps: run .ci/system_packages")
    return {"MPI_TRAIN_LAMMPS": str(DEBIAN)}


def write_input(folder, text):
    (folder / "in.test").write_text(text)
    (folder / "in.report").write_text(REPORT)


def run(folder, text, build, ranks, flags=(), **options):
    write_input(folder, text)
    words = ["lammps", "-in", "in.test", *flags]
    return jobs.run(folder, words, ranks=ranks, environment=installation(build), **options)


def report(name):
    return f"variable name string {name}\ninclude in.report\n"


def box_of(atoms, elements=ELEMENTS):
    """The commands that begin a simulation of `atoms`, whose cell is lower triangular."""
    (x, _, _), (xy, y, _), (xz, yz, z) = atoms.cell.array.tolist()
    shape = f"prism 0 {x} 0 {y} 0 {z} {xy} {xz} {yz}" if xy else f"block 0 {x} 0 {y} 0 {z}"
    lines = ["clear", "units metal", f"boundary {' '.join('fp'[int(p)] for p in atoms.pbc)}"]
    lines += ["atom_modify map array", f"region box {shape} units box"]
    masses = (f"mass {kind} {Atom(element).mass}" for kind, element in enumerate(elements, 1))
    lines += [f"create_box {len(elements)} box", *masses]
    for symbol, position in zip(atoms.symbols, atoms.get_positions(wrap=True), strict=True):
        place = " ".join(map(repr, position.tolist()))
        lines.append(f"create_atoms {elements.index(symbol) + 1} single {place} units box")
    return "\n".join(lines) + "\n"


def salt():
    """Skewed, and so small that each of two or three ranks has less than the cutoff's width."""
    atoms = bulk("NaCl", "rocksalt", a=5.3, cubic=True).repeat((2, 1, 1))
    atoms.set_cell([[9.6, 0, 0], [0.9, 5.4, 0], [-0.7, 0.6, 5.1]], scale_atoms=True)
    return rattled(atoms)


def cluster():
    """In a corner of a long box, so that all ranks but the first have no atoms."""
    atoms = rattled(bulk("NaCl", "rocksalt", a=5.3, cubic=True))
    return Atoms(atoms.symbols, atoms.positions + 1, cell=[60, 12, 12], pbc=False)


def slab():
    atoms = salt()
    atoms.set_cell([9.6, 5.4, 14])
    atoms.positions[:, 2] += 2
    atoms.pbc = (True, True, False)
    return atoms


STRUCTURES = {"salt": salt(), "cluster": cluster(), "slab": slab()}
SINGLE_POINTS = "".join(box_of(atoms) + PAIR + report(name) for name, atoms in STRUCTURES.items())


class Report:
    """What REPORT wrote of a simulation in the box of `like`, in ASE's units and order."""

    def __init__(self, folder, name, like):
        rows = np.loadtxt(folder / f"{name}.atoms", skiprows=9, ndmin=2)
        self.energy, *pressure = np.loadtxt(folder / f"{name}.totals")
        symbols = [ELEMENTS[int(kind) - 1] for kind in rows[:, 1]]
        self.atoms = Atoms(symbols, rows[:, 2:5], cell=like.cell, pbc=like.pbc)
        self.forces, self.energies = rows[:, 5:8], rows[:, 8]
        self.stress = -np.array(pressure)[TO_VOIGT] / BAR_PER_EV_A3
        self.stresses = rows[:, 9:][:, TO_VOIGT] / BAR_PER_EV_A3 / like.get_volume()


def assert_as_stock(found, calculator):
    """`calculator` is MatterSim's. It gets vacuum where the box is not periodic."""
    atoms = found.atoms.copy()
    atoms.set_cell(atoms.cell.array + np.diag(20.0 * ~atoms.pbc))
    atoms.pbc, atoms.calc = True, calculator
    stress = atoms.get_stress() * atoms.get_volume() / found.atoms.get_volume()
    assert np.abs(atoms.get_forces()).max() > 0.01
    assert_allclose(found.energy, atoms.get_potential_energy(), rtol=1e-5, atol=5e-4)
    assert_allclose(found.forces, atoms.get_forces(), atol=1e-4 * np.abs(atoms.get_forces()).max())
    assert_allclose(found.stress, stress, atol=1e-4 * np.abs(stress).max())
    assert_allclose(found.energies.sum(), found.energy, rtol=1e-10)
    assert_allclose(found.stresses.sum(axis=0), found.stress, atol=1e-6 * np.abs(stress).max())


def assert_dump_is_right(path, like, calculator):
    """Its columns are id, type, x, y, z, the energy, and the stress's xx, yy and zz."""
    frames = path.read_text().split("ITEM: TIMESTEP")[1:]
    assert len(frames) > 1
    for frame in frames:
        rows = np.loadtxt(frame.splitlines()[9:])
        symbols = [ELEMENTS[int(kind) - 1] for kind in rows[:, 1]]
        atoms = Atoms(symbols, rows[:, 2:5], cell=like.cell, pbc=like.pbc)
        assert_allclose(rows[:, 5], calculator.get_potential_energies(atoms), atol=1e-3)
        stresses = calculator.get_stresses(atoms)[:, :3] * BAR_PER_EV_A3 * like.get_volume()
        assert_allclose(rows[:, 6:], stresses, atol=1e-4 * np.abs(stresses).max())
