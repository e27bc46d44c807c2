"""The commands of docs/walkthrough.md, as they stand there, on generated VASP runs."""

import json
import shlex

import ase.io
import numpy as np
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT

from tests import jobs
from tests.data.vasp_samples import RULE
from tests.test_docs import blocks

PAGE = jobs.REPOSITORY / "docs" / "walkthrough.md"
# The labels differ from EMT's as those of another functional would, so there is something to learn.
STIFFNESS, ATOM_ENERGY = 1.3, -3.7  # a factor, and eV


def labels_of(atoms):
    """Energy, forces and stress, in ASE's units."""
    potential = EMT()
    energy = STIFFNESS * potential.get_potential_energy(atoms) + ATOM_ENERGY * len(atoms)
    return energy, STIFFNESS * potential.get_forces(atoms), STIFFNESS * potential.get_stress(atoms)


def outcar_step(number, atoms):
    def rows(*arrays):
        return "".join("".join(f"{x:14.6f}" for x in row) + "\n" for row in np.hstack(arrays))

    energy, forces, stress = labels_of(atoms)
    kbar = -10 * stress[[0, 1, 2, 5, 3, 4]] / units.GPa
    return (
        f"---------- Iteration {number:6}(   1)  ----------\n"
        "------------ aborting loop because EDIFF is reached ------------\n"
        f"  FORCE on cell =-STRESS in cart. coord.  units (eV):\n  in kB {rows([kbar])}"
        "      direct lattice vectors                 reciprocal lattice vectors\n"
        f"{rows(atoms.cell, atoms.cell.reciprocal())}"
        f" POSITION                                       TOTAL-FORCE (eV/Angst)\n{RULE}"
        f"{rows(atoms.positions, forces)}{RULE}  free  energy   TOTEN  = {energy:18.8f} eV\n\n"
    )


def write_vasp_runs(folder):
    """The page's layout, with 8 steps of a 4-atom cell of CuNi in each run."""
    random = np.random.RandomState(0)
    names = ("dft/run_1", "dft/run_2", "dft/run_3", "dft/run_4", "dft_test/run_5")
    for name, constant in zip(names, (3.50, 3.53, 3.57, 3.60, 3.55), strict=True):
        text = " vasp.6.4.2\n" + " POTCAR:    PAW_PBE Cu\n POTCAR:    PAW_PBE Ni\n" * 2
        text += "   ions per type =    2   2\n   NELM   =     60;   NELMIN=  2\n"
        for step in range(1, 9):
            atoms = bulk("Cu", a=constant, cubic=True)
            atoms.symbols[2:] = "Ni"
            atoms.rattle(0.08, rng=random)
            text += outcar_step(step, atoms)
        text += " General timing and accounting informations for this job:\n"
        (folder / name).mkdir(parents=True)
        (folder / name / "OUTCAR").write_text(text)
        (folder / name / "INCAR").write_text("IBRION = 0\nNSW = 8\n")
        for file in ("POSCAR", "CONTCAR"):
            ase.io.write(folder / name / file, atoms, format="vasp", parallel=False)


def test_the_walkthrough_leads_from_vasp_runs_to_dynamics(
    cli, trained_example, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write_vasp_runs(tmp_path)
    # For speed, a small model takes the release's place.
    start = json.dumps(str(trained_example / "results"))
    (tmp_path / "mpi_train.toml").write_text(f"load_model_path = {start}\n")
    commands = [shlex.split(block) for block in blocks(PAGE, "bash")]
    assert all(words[:3] == ["python", "-m", "mpi_train"] for words in commands)
    checked, trained, predicted = (cli(*words[3:]) for words in commands)
    assert "Training data: 29 frames" in checked and "Validation data: 3 frames" in checked

    summary = jobs.summary(tmp_path / "results")
    assert summary["test"]["mae_f"] < 0.3 * summary["start"]["test_mae_f"]
    assert f"{1e3 * summary['test']['mae_f']:.3f}" in predicted
    assert "Verdict: The training has worked" in trained
    assert (tmp_path / "results" / "report.html").exists()

    (script,) = blocks(PAGE, "python")
    exec(script, {})
    frames = ase.io.read("md.traj", "10:", parallel=False)
    assert 150 < np.mean([atoms.get_temperature() for atoms in frames]) < 600
    forces = np.array([atoms.get_forces() for atoms in frames])
    expected = np.array([labels_of(atoms)[1] for atoms in frames])
    assert np.linalg.norm(forces - expected) < 0.1 * np.linalg.norm(expected)
