"""Kinds of run of pw.x, version 7.1 or later. ESPRESSO_PSEUDO names the potentials of its tests."""

import os
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.units import Bohr

from tools.dft_oracle.comparing import (
    Gap,
    Run,
    atoms_of,
    by_differences,
    by_single_point,
    read,
    survey,
)

PSEUDO = os.environ.get("ESPRESSO_PSEUDO", "/usr/share/espresso/pseudo")
POTENTIALS = {"Si": "Si.pz-vbc.UPF", "C": "C.UPF", "H": "H.pz-vbc.UPF"}
CELL = np.array([[0.1, 2.7, 2.7], [2.7, 0.0, 2.6], [2.8, 2.7, 0.0]])
SILICON = Atoms("Si2", [[0, 0, 0], [1.25, 1.4, 1.5]], cell=CELL, pbc=True)
MIRRORED = Atoms("Si2", SILICON.positions, cell=CELL[[1, 0, 2]], pbc=True)
CARBIDE = Atoms("SiC", SILICON.positions * 0.82, cell=CELL * 0.82, pbc=True)
MOLECULE = Atoms("H2", [[0, 0, 0], [0.5, 0.4, 0.6]], cell=[5, 5, 5], pbc=True)
SHEET = Atoms("Si2", [[0, 0, -0.4], [1.8, 1.2, 0.4]], cell=[3.8, 3.8, 11, 90, 90, 60], pbc=True)
# A soft cutoff makes the energy smooth in the strain, however few the plane waves.
SYSTEM = "ecutwfc=18, ecfixed=12, qcutz=150, q2sigma=2, nosym=.true., occupations='smearing'"
PULLS = "ATOMIC_FORCES\nSi 0.05 0 0\nSi -0.05 0 0"
MD, PBE = "calculation='md', nstep=3, dt=100", "input_dft='pbe'"


def pw(
    atoms: Atoms,
    folder: Path,
    control: str = "",
    system: str = "",
    electrons: str = "",
    ions: str = "",
    cell: str = "",
    cards: str = "",
    units: tuple[str, str] = ("angstrom", "angstrom"),  # of the cell and of the positions
    names: tuple[str, ...] = (),  # of the species, by atom
    mesh: str = "1 1 1",
    tail: str = "",  # of the first atom's line
) -> Path:
    """Appends to the folder's output. With `ibrav` in `system`, the positions are fractional."""
    names = names or tuple(atoms.symbols)
    species = dict(zip(names, atoms, strict=True))
    lengths = {"angstrom": 1.0, "bohr": Bohr, "alat": 9 * Bohr}
    lattice = [f"CELL_PARAMETERS {units[0]}", *_rows(atoms.cell / lengths[units[0]])]
    if "ibrav" in system:
        lattice, units = [], ("", "crystal")
    else:
        system = "ibrav=0, " + "celldm(1)=9, " * (units[0] == "alat") + system
    is_fractional = units[1] == "crystal"
    places = atoms.get_scaled_positions() if is_fractional else atoms.positions / lengths[units[1]]
    sites = [f"{name} {row}" for name, row in zip(names, _rows(places), strict=True)]
    lines = [
        f"&control pseudo_dir='{PSEUDO}', tprnfor=.true., tstress=.true., {control} /",
        f"&system nat={len(atoms)}, ntyp={len(species)}, degauss=0.03, {SYSTEM}, {system} /",
        f"&electrons conv_thr=1e-8, {electrons} /\n&ions {ions} /\n&cell {cell} /\nATOMIC_SPECIES",
        *(f"{name} {atom.mass} {POTENTIALS[atom.symbol]}" for name, atom in species.items()),
        *lattice,
        f"ATOMIC_POSITIONS {units[1]}\n{sites[0]} {tail}",
        *sites[1:],
        f"K_POINTS automatic\n{mesh} 0 0 0\n{cards}\n",
    ]
    (folder / "pw.in").write_text("\n".join(lines))
    with (folder / "pw.out").open("a") as output:
        subprocess.run(["pw.x", "-in", "pw.in"], cwd=folder, stdout=output, stderr=output)
    return folder / "pw.out"


def _rows(array: np.ndarray) -> list[str]:
    return [" ".join(f"{value:.12f}" for value in row) for row in array]


def point(
    atoms: Atoms = SILICON, stress: bool = True, **settings: Any
) -> Callable[[Path], list[Gap]]:
    return partial(by_differences, partial(pw, **settings), atoms, stress=stress)


def path(run: Run = pw, atoms: Atoms = SILICON, **settings: Any) -> Callable[[Path], list[Gap]]:
    return partial(by_single_point, partial(run, **settings), pw, atoms)


def moving_cell(run: Run = pw, **settings: Any) -> Callable[[Path], list[Gap]]:
    """Such a run keeps its first plane waves. A steeper cutoff makes the outer ones irrelevant."""
    system = "qcutz=2000"
    trajectory = partial(run, system=system, **settings)
    return partial(by_single_point, trajectory, partial(pw, system=system), SILICON)


def twice(atoms: Atoms, folder: Path, control: str, then: str, keep: bool, **settings: Any) -> Path:
    """A second run in the first one's folder. With `keep`, the output holds both."""
    output = pw(atoms, folder, control, **settings)
    if not keep:
        output.unlink()
    return pw(atoms, folder, f"{control}, {then}", **settings)


def lattices(folder: Path) -> list[Gap]:
    """The worst of every ibrav, against a single point in the cell that we read."""
    shape = (
        "celldm(1)=10, celldm(2)=0.8, celldm(3)=0.9, celldm(4)=0.2, celldm(5)=0.1, celldm(6)=0.3"
    )
    rows = [
        path(system=f"ibrav={ibrav}, {shape}")(folder / str(ibrav))
        for ibrav in (*range(1, 15), -3, -5, -9, 91, -12, -13)
    ]
    return [max(gaps, key=lambda gap: abs(gap.size)) for gaps in zip(*rows, strict=True)]


def misnamed(folder: Path) -> list[Gap]:
    gaps = point(CARBIDE, names=("Si1", "Cs"))(folder)
    wrong = atoms_of(read(folder / "centre/pw.out")[0]).numbers != CARBIDE.numbers
    return [*gaps, Gap("wrong elements", wrong.sum(), "Å")]


RESTART = "restart_mode='restart', nstep=1"
VC_MD = {"control": "calculation='vc-md', nstep=3, dt=60", "cell": "cell_dynamics='pr'"}
DIPOLE = {"control": "tefield=.true., dipfield=.true.", "stress": False}
SAWTOOTH = "edir=3, emaxpos=0.45, eopreg=0.1, eamp="
READ = {
    "plain": point(),
    "left_handed": point(MIRRORED),
    "bohr_crystal": point(units=("bohr", "crystal")),
    "species_names": misnamed,
    "verbose": point(control="verbosity='high'"),
    "fermi_dirac": point(system="smearing='fd'"),
    "charge": point(system="tot_charge=1"),
    "fixed_spin": point(system="nspin=2, tot_magnetization=2"),
    "d2": point(system=f"{PBE}, vdw_corr='dft-d'"),
    "d3": point(system=f"{PBE}, vdw_corr='dft-d3'", control="verbosity='high'"),
    "ts": point(MOLECULE, system=f"{PBE}, vdw_corr='ts'"),
    "mbd": point(MOLECULE, system=f"{PBE}, vdw_corr='mbd'"),
    "hubbard": point(cards="HUBBARD ortho-atomic\nU Si-3p 2.0"),
    "hybrid": point(system="input_dft='pbe0'", stress=False),
    "fixed_atom": point(tail="0 0 0"),
    "dipole": point(SHEET, system=f"{SAWTOOTH}0", **DIPOLE),
    "martyna_tuckerman": point(MOLECULE, False, system="assume_isolated='mt'"),
    "makov_payne": point(MOLECULE, False, system="assume_isolated='mp'"),
    "esm": point(SHEET, False, system="assume_isolated='esm', esm_bc='bc1'"),
    "cutoff_2d": point(SHEET, system="assume_isolated='2D'"),
    "ibrav": lattices,
    "relax": path(control="calculation='relax', nstep=3", units=("alat", "alat"), tail="0 0 1"),
    "vc_relax": moving_cell(control="calculation='vc-relax', nstep=3", units=("bohr", "bohr")),
    "final_scf": path(
        control="calculation='vc-relax', etot_conv_thr=1, forc_conv_thr=1",
        cell="press_conv_thr=100",
        units=("alat", "alat"),
    ),
    "md": path(atoms=MIRRORED, control=MD, units=("angstrom", "crystal")),
    "constrained_md": path(control=MD, cards="CONSTRAINTS\n1\n'distance' 1 2"),
    "vc_md": moving_cell(**VC_MD),
    "appended_restart": path(twice, control=MD, then=RESTART, keep=True),
    "appended_vc_restart": moving_cell(twice, then=RESTART, keep=True, **VC_MD),
    "appended_bands": path(twice, control="nstep=1", then="calculation='bands'", keep=True),
}
REFUSED = {
    "unconverged": point(electrons="electron_maxstep=2"),
    "never_converged": path(control=MD, electrons="electron_maxstep=1, scf_must_converge=.false."),
    "nscf": path(twice, control="nstep=1", then="calculation='nscf'", keep=False),
    "lone_restart": path(twice, control=MD, then=RESTART, keep=False),
    "external_forces": point(cards=PULLS),
    "pulled_md": path(control=MD, cards=PULLS),
    "sawtooth": point(SHEET, system=f"{SAWTOOTH}0.01", **DIPOLE),
    "berry_field": point(
        control="lelfield=.true.",
        mesh="2 2 2",
        system="occupations='fixed', degauss=0",
        electrons="efield_cart(3)=0.001",
    ),
    "gate": point(SHEET, control="gate=.true.", system="tot_charge=0.1, zgate=0.4"),
    "spin_penalty": point(
        system="nspin=2, starting_magnetization(1)=0.5, constrained_magnetization='atomic'"
    ),
}

if __name__ == "__main__":
    survey(READ | REFUSED, tuple(REFUSED))
