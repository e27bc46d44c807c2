"""Running the program as a user does, with and without a real mpirun."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import ase.io
import numpy as np
import torch
from ase.build import bulk, molecule
from ase.calculators.emt import EMT

from tests.conftest import require

REPOSITORY = Path(__file__).resolve().parents[1]
TIMEOUT_SECONDS = 240
# A model and a schedule that train in a moment, with results that repeat to rounding.
TINY = ["--from_scratch", "--units", "8", "--num_blocks", "1", "--batch_size", "4"]
TINY += ["--optimizer", "adam"]
EXACT = [*TINY, "--dtype", "float64", "--balance", "edges"]


def job_environment(**extra):
    """Two cores are enough for any number of ranks, if waiting ranks yield."""
    return {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(REPOSITORY),
        "OMP_NUM_THREADS": "1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_mpi_yield_when_idle": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",
        "OMPI_MCA_btl": "self,vader",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        **extra,
    }


def command(arguments, ranks=None, module="mpi_train", launcher_flags=()):
    """Without `ranks`, there is no launcher."""
    program = [sys.executable, "-m", module, *map(str, arguments)]
    if ranks is not None:
        mpirun = shutil.which("mpirun", path=job_environment()["PATH"])
        require(mpirun, "there is no mpirun")
        program = [mpirun, "-np", str(ranks), *launcher_flags, *program]
    return ["timeout", "-k", "5", str(TIMEOUT_SECONDS), *program]


def start(folder, arguments, environment=None, **launch):
    return subprocess.Popen(
        command(arguments, **launch),
        cwd=folder,
        env=job_environment(**environment or {}),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, status=0):
    """The job's output, once it has ended with `status`; None accepts any but a time-out."""
    output = process.communicate()[0]
    assert process.returncode != 124, f"the job hung:\n{output}"
    assert status is None or process.returncode == status, output
    return output


def run(folder, arguments, status=0, **options):
    return finish(start(folder, arguments, **options), status)


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, f"the job ended first:\n{process.communicate()[0]}"
        time.sleep(0.02)


def write_data(folder, train=14, valid=5):
    """train.xyz and test.xyz: cells of mixed size with stress, and molecules without."""
    random = np.random.RandomState(0)
    for name, count in (("train.xyz", train), ("test.xyz", valid)):
        frames = []
        for index in range(count):
            atoms = bulk("Cu", a=3.6).repeat((1 + index % 3, 1, 2))
            atoms.symbols[0] = "Au" if index % 2 else "Cu"
            if index % 5 == 4:
                atoms = molecule("H2O")
            atoms.rattle(0.08, rng=random)
            atoms.calc = EMT()
            atoms.get_forces()
            kept = ("energy", "forces", "stress")[: 2 + atoms.pbc.all()]
            atoms.calc.results = {key: atoms.calc.results[key] for key in kept}
            frames.append(atoms)
        ase.io.write(Path(folder) / name, frames, parallel=False)
    return Path(folder)


def history(run_folder):
    path = Path(run_folder) / "history.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def summary(run_folder):
    return json.loads((Path(run_folder) / "summary.json").read_text())


def weights(run_folder, name="last_model.pth"):
    return torch.load(Path(run_folder) / name, map_location="cpu", weights_only=True)["model"]


def assert_same_run(run_folder, reference, tolerance=1e-9):
    """With a tolerance of 0, bit for bit."""
    for name in ("last_model.pth", "best_model.pth"):
        actual, expected = weights(run_folder, name), weights(reference, name)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    rows, expected_rows = history(run_folder), history(reference)
    assert [row["epoch"] for row in rows] == list(range(1, len(expected_rows) + 1))
    for row, expected in zip(rows, expected_rows, strict=True):
        del row["train_seconds"], expected["train_seconds"]
        torch.testing.assert_close(row, expected, rtol=tolerance, atol=tolerance)
