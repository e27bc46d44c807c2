"""The survey of ABACUS. It needs `abacus` on PATH, and Si.pz-vbc.UPF and H.pz-vbc.UPF in
$PSEUDO_DIR (by default where Debian's quantum-espresso-data puts them). The kinds with numerical
orbitals are run only if $SI_ORBITALS is the path of a file of them.
"""

import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.units import Bohr

from tools.dft_oracle.comparing import Run, by_differences, by_single_point, survey

INPUT = {
    "pseudo_dir": os.environ.get("PSEUDO_DIR", "/usr/share/espresso/pseudo"),
    "ecutwfc": 30,  # the stress is that at a fixed number of plane waves, so it must be converged
    "scf_thr": 1e-9,
    "cal_force": 1,
    "cal_stress": 1,
    "symmetry": 0,
    "nbands": 8,
    "relax_nmax": 3,
    "md_nstep": 4,
    "md_tfirst": 900,
    "md_seed": 1,
}
ORBITALS = os.environ.get("SI_ORBITALS")
LATTICE_CONSTANT = 10.2123456  # Bohr
FCC = LATTICE_CONSTANT * Bohr / 2 * np.array([[-1, 0, 1], [0, 1, 1], [-1, 1, 0]])  # latname's
SILICON = Atoms("Si2", scaled_positions=[[0, 0, 0], [0.28, 0.25, 0.23]], cell=FCC, pbc=True)


def abacus(
    form: str = "Direct",
    kinds: tuple[str, ...] = ("Si", "Si"),
    moves: str = "1 1 1",
    after: dict | str | None = None,
    **keywords: Any,
) -> Run:
    """`after` has the keywords of a second run in the folder, or is "edit" for a later edit."""

    def run(atoms: Atoms, folder: Path) -> Path:
        parameters = INPUT | keywords
        stru = partial(_stru, form=form, kinds=kinds, moves=moves, parameters=parameters)
        (folder / "STRU").write_text(stru(atoms))
        (folder / "KPT").write_text("K_POINTS\n0\nGamma\n1 1 2 0 0 0\n")
        _start(parameters, folder)
        if after == "edit":
            (folder / "STRU").write_text(stru(SILICON))
            (folder / "INPUT").write_text("calculation relax\nsuffix other\n")
        elif after:
            _start(parameters | after, folder)
        output = folder / f"OUT.{parameters.get('suffix', 'ABACUS')}"
        return next(output.glob(f"running_{parameters.get('calculation', 'scf')}*.log"))

    return run


def _start(parameters: dict, folder: Path) -> None:
    rows = "".join(f"{keyword} {value}\n" for keyword, value in parameters.items())
    (folder / "INPUT").write_text(f"INPUT_PARAMETERS\n{rows}")
    with (folder / "screen").open("w") as screen:
        subprocess.run(
            ["abacus"], cwd=folder, stdout=screen, stderr=screen, check=True, timeout=600
        )


def _stru(atoms: Atoms, form: str, kinds: tuple[str, ...], moves: str, parameters: dict) -> str:
    def rows(array: np.ndarray, end: str = "") -> str:
        return "".join(f"{x:.12f} {y:.12f} {z:.12f} {end}\n" for x, y, z in array)

    names, scale = list(dict.fromkeys(kinds)), LATTICE_CONSTANT * Bohr
    text = "ATOMIC_SPECIES\n"
    text += "".join(f"{name} 28 {atoms[kinds.index(name)].symbol}.pz-vbc.UPF\n" for name in names)
    if parameters.get("basis_type") == "lcao":
        text += "NUMERICAL_ORBITAL\n" + f"{ORBITALS}\n" * len(names)
    text += f"LATTICE_CONSTANT\n{LATTICE_CONSTANT}\n"
    if "latname" not in parameters:
        text += f"LATTICE_VECTORS\n{rows(atoms.cell / scale)}"
    sites = atoms.positions / {"Cartesian": scale, "Cartesian_au": Bohr}.get(form, 1.0)
    sites = atoms.get_scaled_positions(wrap=False) if form == "Direct" else sites
    text += f"ATOMIC_POSITIONS\n{form}\n"
    for name in names:
        text += f"{name}\n0\n{kinds.count(name)}\n{rows(sites[np.array(kinds) == name], moves)}"
    return text


def point(atoms: Atoms = SILICON, stress: bool = True, **keywords: Any) -> partial:
    return partial(by_differences, abacus(**keywords), atoms, stress=stress)


def path(calculation: str, atoms: Atoms = SILICON, **keywords: Any) -> partial:
    return partial(by_single_point, abacus(calculation=calculation, **keywords), abacus(), atoms)


LEFT, TURNED, BOX = SILICON.copy(), SILICON.copy(), SILICON.copy()
LEFT.set_cell(FCC[[1, 0, 2]])
TURNED.rotate(40, (1, 2, 3), rotate_cell=True)
BOX.set_cell(TURNED.cell.standard_form()[0], scale_atoms=True)  # npt needs a triangular cell
WITH_GHOST = SILICON + Atoms("H", [FCC.sum(axis=0) / 2])
SLAB = Atoms("SiH", [[0, 0, 2], [0.3, 0.2, 3.6]], cell=[3, 3, 9], pbc=True)
FIELD = {"kinds": ("Si", "H"), "efield_flag": 1, "efield_pos_max": 0.75}
OLD_RELAX = {"relax_new": 0, "force_thr_ev": 5, "stress_thr": 0.1}  # so that the cell moves

KINDS = {
    "plain": point(),
    "left_handed": point(LEFT),
    "rotated": point(TURNED, form="Cartesian"),
    "angstrom": point(LEFT, form="Cartesian_angstrom"),
    "bohr": point(form="Cartesian_au"),
    "centred": point(form="Cartesian_angstrom_center_xyz"),
    "latname": point(stress=False, latname="fcc"),
    "kind_names": point(kinds=("Si_up", "Si1")),
    "ghost": point(WITH_GHOST, kinds=("Si", "Si", "H_empty")),
    "fixed_atoms": point(moves="0 0 1"),
    "edited_afterwards": point(after="edit", suffix="own", out_alllog=1),
    "charged": point(nelec=7),
    "triplet": point(nspin=2, nupdown=2),
    "d2": point(LEFT, vdw_method="d2"),
    "d3": point(LEFT, dft_functional="pbe", vdw_method="d3_bj"),
    "hot_electrons": point(smearing_method="fd", smearing_sigma=0.06, nbands=16),
    "dipole_correction": point(SLAB, dip_cor_flag=1, **FIELD),
    "relax_cg": path("relax", LEFT),
    "relax_bfgs": path("relax", relax_method="bfgs", relax_new=0),
    "relax_bfgs_trad": path("relax", LEFT, relax_method="bfgs_trad", relax_new=0, out_stru=1),
    "cell_relax": path("cell-relax", form="Cartesian", relax_scale_force=0.02),
    "cell_relax_in_turns": path("cell-relax", form="Cartesian", **OLD_RELAX),
    "cell_relax_bfgs_trad": path("cell-relax", relax_method="bfgs_trad", out_stru=1, **OLD_RELAX),
    "nvt": path("md", LEFT, md_dumpfreq=2, dump_force=0, dump_virial=0),
    "langevin": path("md", md_type="langevin", md_damp=10),
    "npt": path("md", BOX, md_type="npt", md_pmode="tri", md_pfirst=0),
    "restart": path("md", md_dumpfreq=2, md_restartfreq=3, after={"md_restart": 1, "md_nstep": 6}),
}
if ORBITALS:
    LCAO = {"basis_type": "lcao", "orbital_dir": "/", "scf_thr": 1e-6}
    KINDS["lcao"] = point(LEFT, **LCAO)
    KINDS["hubbard"] = point(dft_plus_u=1, orbital_corr=1, hubbard_u=2, smearing_sigma=0.04, **LCAO)
REFUSED = {
    "unconverged": point(scf_nmax=2),
    "field": point(SLAB, efield_amp=0.01, **FIELD),
    "gate": point(SLAB, gate_flag=1, zgate=0.7, nelec=4.9, dip_cor_flag=1, **FIELD),
    "solvent": point(SLAB, kinds=("Si", "H"), imp_sol=1, ecutwfc=15, scf_thr=1e-7),
    "lennard_jones": point(esolver_type="lj", lj_rcut=5, lj_epsilon=0.01, lj_sigma=2),
}

if __name__ == "__main__":
    survey(KINDS | REFUSED, tuple(REFUSED))
