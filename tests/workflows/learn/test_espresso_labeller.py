"""`learn` with the real pw.x as its labeller, from the template."""

import shutil
import subprocess
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk

from tests import jobs
from tests.conftest import require
from tests.workflows.learn import loops

POTENTIAL = Path("/usr/share/espresso/pseudo/Si.pz-vbc.UPF")
INPUT = """\
&control /
&system ecutwfc = 12 /
&electrons conv_thr = 1e-8 /
K_POINTS automatic
2 2 2 1 1 1
"""


@pytest.fixture
def labeller(tmp_path, monkeypatch, cli):
    """The template, beside what it needs. An `mpirun` that fails comes first on the PATH."""
    require(shutil.which("pw.x") and POTENTIAL.exists(), "Debian's quantum-espresso is missing")
    monkeypatch.chdir(tmp_path)
    cli("templates", "own")
    shutil.copy(POTENTIAL, "Si.upf")
    Path("pw.in").write_text(INPUT)
    Path("mpirun").symlink_to(shutil.which("false"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{jobs.job_environment()['PATH']}")
    return tmp_path / "own/labellers/espresso.sh"


def by_ases_files(atoms, folder):
    """The same calculation, with ASE to write its input and to read its output."""
    folder.mkdir()
    settings = {"ecutwfc": 12, "conv_thr": 1e-8, "tprnfor": True, "tstress": True}
    ase.io.write(
        folder / "pw.pwi",
        atoms,
        input_data=settings | {"pseudo_dir": str(POTENTIAL.parent)},
        pseudopotentials={"Si": POTENTIAL.name},
        kpts=(2, 2, 2),
        koffset=(1, 1, 1),
    )
    with (folder / "pw.pwo").open("w") as output:
        subprocess.run(["pw.x", "-in", "pw.pwi"], cwd=folder, stdout=output, check=True)
    return ase.io.read(folder / "pw.pwo")


def test_left_handed_silicon_goes_through_two_rounds(labeller, released_model, tmp_path, cli):
    silicon = bulk("Si", a=5.4)
    silicon.set_cell(silicon.cell[[1, 0, 2]])
    silicon.write("cell.xyz")
    cli(
        *("learn", "--structure_path", "cell.xyz", "--load_model_path", released_model),
        *("--label_command", labeller, "--temperature", 2000, "--md_steps", 60, "--md_runs", 2),
        *("--rounds", 2, "--labels_per_round", 2, "--target_error", 0, "--population", 2),
        *("--epochs", 1, "--final_epochs", 0, "--optimizer", "adam", "--lr", 1e-4),
        "--no-keep_general",
    )
    frames = loops.labelled("results")
    assert [atoms.info["round"] for atoms in frames] == [1, 1, 2, 2]
    assert Path("results/best_model.pth").exists()
    for index, atoms in enumerate(frames):
        right = by_ases_files(atoms.copy(), tmp_path / f"check{index}")
        assert atoms.cell.handedness == -1 and np.abs(right.get_forces()).max() > 0.05
        assert atoms.get_potential_energy() == pytest.approx(right.get_potential_energy(), abs=1e-4)
        np.testing.assert_allclose(atoms.get_forces(), right.get_forces(), atol=2e-3)
        np.testing.assert_allclose(atoms.get_stress(), right.get_stress(), atol=1e-4)


def test_the_template_starts_the_mpirun_that_it_is_given(labeller, tmp_path):
    (tmp_path / "job").mkdir()
    bulk("Si").write("job/structure.xyz")
    launcher = {"ESPRESSO_MPIRUN": shutil.which("echo"), "ESPRESSO_RANKS": "3"}
    environment = jobs.job_environment(LEARN_DIR=str(tmp_path), **launcher)
    subprocess.run([labeller], cwd="job", env=environment, check=True)
    assert Path("job/pw.out").read_text() == "-np 3 pw.x -in pw.in\n"
