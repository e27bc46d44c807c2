"""CP2K judges its reader. It needs cp2k.ssmp on PATH, and its data in $CP2K_DATA_DIR."""

import subprocess
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ase import Atoms

from tools.dft_oracle.comparing import Gap, by_differences, by_single_point, survey

Check = Callable[[Path], list[Gap]]

INPUT = """{top}
&GLOBAL; PROJECT run; RUN_TYPE {run_type}; PRINT_LEVEL {level}; &END
&FORCE_EVAL; STRESS_TENSOR {stress}; {force_eval}
  &DFT; BASIS_SET_FILE_NAME BASIS_SET; POTENTIAL_FILE_NAME GTH_POTENTIALS; {dft}
    &MGRID; CUTOFF 150; NGRIDS 2; &END
    &SCF; EPS_SCF 1e-6; {scf}; &END
    &XC; &XC_FUNCTIONAL PADE; &END; {xc}; &END
  &END
  &SUBSYS; &CELL; {vectors}; {cell}; &END; &COORD; {coordinates}; &END; {subsys}
    &KIND {name}; ELEMENT H; BASIS_SET SZV-GTH-PADE; POTENTIAL GTH-PADE-q1; {kind}; &END
  &END
  &PRINT; &FORCES ON; {forces}; &END; &STRESS_TENSOR ON; &END; &END
&END
&MOTION; {motion}
  &MD; STEPS 3; TEMPERATURE 300; {md}; &END
  &GEO_OPT; MAX_ITER 2; {geo_opt}; &END; &CELL_OPT; MAX_ITER 2; &END
  &PRINT; &FORCES; {frc}; &END; &TRAJECTORY; {pos}; &END; {printed}; &END
&END
"""
DEFAULTS = {"run_type": "ENERGY_FORCE", "level": "MEDIUM", "stress": "ANALYTICAL", "name": "H"}
SITES = [(0.1, 0, 0), (0.9, 0.1, 0.2), (2.1, 2, 2), (2.2, 2.55, 2.1)]  # one bond is squeezed
H4 = Atoms("H4", SITES, cell=[4, 4.1, 4.2], pbc=True)
LEFT = Atoms("H4", SITES, cell=[(0, 4.01234, 0.2), (4.1, 0, 0), (0.3, 0.2, 4.2)], pbc=True)
BOND = "&COLVAR; &DISTANCE; ATOMS 1 2; &END; &END"
HELD = "&CONSTRAINT; &COLLECTIVE; COLVAR 1; INTERMOLECULAR; TARGET [angstrom] 0.83; {}; &END; &END"
BIAS = "&FREE_ENERGY; &METADYN; {}; &METAVAR; COLVAR 1; SCALE 0.05; {}; &END; &END; &END"
WALL = "&WALL; TYPE QUADRATIC; POSITION 1; &QUADRATIC; DIRECTION WALL_PLUS; K 0.1; &END; &END"
D3 = (
    "&VDW_POTENTIAL; POTENTIAL_TYPE PAIR_POTENTIAL; &PAIR_POTENTIAL; TYPE DFTD3(BJ); R_CUTOFF 6;"
    " REFERENCE_FUNCTIONAL PBE; PARAMETER_FILE_NAME dftd3.dat; &END; &END"
)
NPT = "ENSEMBLE NPT_{}; &BAROSTAT; TIMECON 100; &END; &THERMOSTAT; TYPE CSVR; &END"
POTENTIAL = "&EXTERNAL_POTENTIAL; FUNCTION 0.01*X; &END"


def run(atoms: Atoms, folder: Path, /, **parts: str) -> Path:
    parts = DEFAULTS | parts
    rows = "; ".join("{} {:.10f} {:.10f} {:.10f}" for _ in range(len(atoms)))
    parts["coordinates"] = rows.format(*(x for a in atoms for x in (parts["name"], *a.position)))
    parts["coordinates"] += f"; {parts.get('more_atoms', '')}"
    vectors = zip("ABC", atoms.cell, strict=True)
    parts["vectors"] = "; ".join(
        f"{name} {x:.10f} {y:.10f} {z:.10f}" for name, (x, y, z) in vectors
    )
    (folder / "run.inp").write_text(INPUT.format_map(defaultdict(str, parts)).replace(";", "\n"))
    command = ["cp2k.ssmp", "-i", "run.inp", "-o", "run.out"]
    subprocess.run(command, cwd=folder, capture_output=True, timeout=600, check=False)
    return folder


def repeated(atoms: Atoms, folder: Path, **parts: str) -> Path:
    """After a run in a smaller cell, which leaves its .cell file behind."""
    run(Atoms("H4", SITES, cell=[3.6] * 3, pbc=True), folder, printed="&CELL; &END", **parts)
    return run(atoms, folder, **parts)


def restarted(atoms: Atoms, folder: Path, **parts: str) -> Path:
    run(atoms, folder, **parts)
    return run(atoms, folder, top="&EXT_RESTART; RESTART_FILE_NAME run-1.restart; &END", **parts)


def point(atoms: Atoms = H4, has_stress: bool = True, **parts: str) -> Check:
    return partial(by_differences, partial(run, **parts), atoms, stress=has_stress)


def moving(
    run_type: str = "MD", start: Callable[..., Path] = run, atoms: Atoms = H4, **parts: str
) -> Check:
    return partial(by_single_point, partial(start, run_type=run_type, **parts), run, atoms)


KINDS = {
    "plain": point(),
    "left_handed": point(LEFT),
    "printed_in_bohr": point(
        subsys="&PRINT; &CELL; UNIT bohr; &END; &ATOMIC_COORDINATES; UNIT bohr; &END; &END"
    ),
    "forces_file": point(forces="FILENAME forces"),
    "numerical_stress": point(has_stress=False, stress="DIAGONAL_NUMERICAL"),
    "kind_named_Ho": point(name="Ho"),
    "ghost": point(
        has_stress=False,
        more_atoms="H_ghost 3 1 3.3",
        subsys="&KIND H_ghost; GHOST; BASIS_SET SZV-GTH-PADE; &END",
    ),
    "charged": point(has_stress=False, dft="CHARGE 1; UKS"),
    "triplet": point(dft="MULTIPLICITY 3; UKS", scf="MAX_SCF 200; &OT; &END"),
    "dispersion": point(xc=D3),
    "hubbard_u": point(has_stress=False, kind="&DFT_PLUS_U; L 0; U_MINUS_J [eV] 2; &END"),
    "smearing": point(
        scf="ADDED_MOS 2; &SMEAR; METHOD FERMI_DIRAC; ELECTRONIC_TEMPERATURE 20000; &END"
    ),
    "centred_molecule": point(
        Atoms("H4", SITES, cell=[7] * 3),
        has_stress=False,
        stress="NONE",
        cell="PERIODIC NONE",
        dft="&POISSON; PERIODIC NONE; POISSON_SOLVER MT; &END",
        subsys="&TOPOLOGY; &CENTER_COORDINATES; &END; &END",
    ),
    "md_units": moving(pos="UNIT bohr", frc="UNIT eV/angstrom", forces="&EACH; MD 0; &END"),
    "md_low": moving(level="LOW", pos="UNIT nm; PRINT_ATOM_KIND", name="Ho"),
    "md_left_handed": moving(atoms=LEFT),
    "md_repeated": moving(start=repeated),
    "md_supercell": moving(
        cell="MULTIPLE_UNIT_CELL 2 1 1", subsys="&TOPOLOGY; MULTIPLE_UNIT_CELL 2 1 1; &END"
    ),
    "npt_restarted": moving(start=restarted, md=NPT.format("I")),
    "npt_flexible": moving(md=NPT.format("F"), printed="&CELL; &EACH; MD 2; &END; &END"),
    "constraint": moving(subsys=BOND, motion=HELD.format("")),
    "metadynamics": moving(subsys=BOND, motion=BIAS.format("DO_HILLS; NT_HILLS 1; WW 0.02", "")),
    "wall": moving(subsys=BOND, motion=BIAS.format("DO_HILLS F", WALL)),
    "geo_opt_cg": moving("GEO_OPT", geo_opt="OPTIMIZER CG"),
    "cell_opt_repeated": moving("CELL_OPT", start=repeated),
}
REFUSED = {
    "restraint": moving(subsys=BOND, motion=HELD.format("&RESTRAINT; K 0.1; &END")),
    "potential_on_atoms": point(force_eval=POTENTIAL),
    "potential_on_electrons": point(stress="NONE", dft=POTENTIAL),
    "field": point(stress="NONE", dft="&PERIODIC_EFIELD; INTENSITY 0.005; &END", scf="&OT; &END"),
    "rescaled_forces": point(force_eval="&RESCALE_FORCES; MAX_FORCE 0.05; &END"),
    "unconverged": point(scf="MAX_SCF 2"),
    "unconverged_md": moving(scf="MAX_SCF 2; IGNORE_CONVERGENCE_FAILURE"),
}

if __name__ == "__main__":
    survey(KINDS | REFUSED, tuple(REFUSED))
