"""The wheel, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests import jobs


def test_it_has_every_file_and_writes_templates_that_work(tmp_path):
    source, installed, own = tmp_path / "source", tmp_path / "installed", tmp_path / "my scripts"
    folders = {"launch": "launch", "slurm": "slurm", "labellers": "scripts/labellers"}
    for name in ("mpi_train", *folders.values()):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(jobs.REPOSITORY / name, source / name, symlinks=True, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(jobs.REPOSITORY / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(installed)
    for path in filter(Path.is_file, (source / "mpi_train").rglob("*")):
        assert (installed / path.relative_to(source)).exists()

    jobs.run(tmp_path, ["templates", own], environment={"PYTHONPATH": str(installed)})
    for name, place in folders.items():
        assert {p.name for p in (own / name).iterdir()} == {
            p.name for p in (source / place).iterdir()
        }
    command = [own / "slurm/tcp.sbatch", "--dry-run", "--epochs", "3"]
    environment = jobs.job_environment(VIRTUAL_ENV=sys.prefix)
    printed = subprocess.check_output(command, env=environment, text=True)
    assert printed.endswith("my\\ scripts/launch/rank.sh python -m mpi_train --epochs 3\n")
