"""CPU time of a step of ASE's dynamics on one core: mpi_train beside MatterSim 1.2.3 and 1.2.5.

    python -m tools.dynamics_speed --newer /tmp/mattersim-1.2.5

MatterSim 1.2.5 needs Python 3.12, so micromamba makes it an environment in that folder, which can
be deleted afterwards. Each calculator has a process of its own, with the same allocator settings.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, molecule
from ase.md.verlet import VelocityVerlet

WARM_UP = 6  # steps; torch.compile needs several, since the number of edges changes
SETTINGS = {
    "OMP_NUM_THREADS": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}
# What MatterSim imports. Its own list would bring a CUDA build of torch.
IMPORTS = "ase loguru deprecated e3nn opt_einsum_fx pymatgen requests scikit-learn torch-ema"
IMPORTS += " torch_geometric torch_runstats torchmetrics"
NEWER_OPTIONS = ({}, {"direct_graph": True}, {"compile": True})


def structure(name: str) -> Atoms:
    """216 atoms of silicon, or 192 of water at 1 g/cm³, with velocities of 300 K."""
    random = np.random.default_rng(0)
    atoms = bulk("Si", cubic=True).repeat(3)
    if name == "water":
        sites = 3.104 * np.indices((4, 4, 4)).reshape(3, -1).T
        turns = np.linalg.qr(random.normal(size=(64, 3, 3)))[0]
        positions = sites[:, None] + molecule("H2O").positions @ turns
        atoms = Atoms("OHH" * 64, positions.reshape(-1, 3), cell=[4 * 3.104] * 3, pbc=True)
    atoms.positions += random.normal(scale=0.05, size=(len(atoms), 3))
    spread = np.sqrt(atoms.get_masses() * units.kB * 300)[:, None]
    atoms.set_momenta(spread * random.normal(size=(len(atoms), 3)))
    return atoms


def time_steps(file: str, model: str, options: dict[str, bool] | None, steps: int) -> None:
    """Prints the median CPU seconds and the last energy. `options` are MatterSim's, or None."""
    atoms = ase.io.read(file)
    if options is None:
        from mpi_train import Calculator

        atoms.calc = Calculator(model, "cpu")
    else:
        from mattersim.forcefield import MatterSimCalculator

        potential = MatterSimCalculator.from_checkpoint(model, device="cpu").potential
        atoms.calc = MatterSimCalculator(potential, device="cpu", **options)
    integrator, seconds = VelocityVerlet(atoms, 0.5 * units.fs), []
    for _ in range(WARM_UP + steps):
        start = time.process_time()
        integrator.step()
        seconds.append(time.process_time() - start)
    print(statistics.median(seconds[WARM_UP:]), atoms.get_potential_energy())


def newer_python(folder: Path) -> Path:
    python = folder / "bin/python"
    if not python.exists():
        create = ["micromamba", "create", "-qy", "-p", folder, "--override-channels"]
        packages = ["python=3.12", "pip", "pytorch=*=cpu_mkl*"]
        subprocess.run([*create, "-c", "conda-forge", *packages], check=True)
        for words in (IMPORTS.split(), ["--no-deps", "mattersim==1.2.5"]):
            subprocess.run([python, "-m", "pip", "install", "-q", *words], check=True)
    return python


def main() -> None:
    from mpi_train.model.pretrained import find_model
    from mpi_train.tables import format_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--newer", type=Path, help="the folder of MatterSim 1.2.5's environment")
    parser.add_argument("--structure", choices=["water", "silicon"], default="water")
    parser.add_argument("--model", default="mattersim-v1.0.0-1m")
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args()
    runs = [("mpi_train", sys.executable, None), ("MatterSim 1.2.3", sys.executable, {})]
    for options in NEWER_OPTIONS if given.newer else ():
        runs.append((" ".join(["MatterSim 1.2.5", *options]), newer_python(given.newer), options))
    rows, ours = [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        ase.io.write(file := f"{folder}/start.traj", structure(given.structure))
        for name, python, options in runs:
            task = json.dumps([file, str(find_model(given.model)), options, given.steps])
            command = [python, "-m", "tools.dynamics_speed", "--time", task]
            output = subprocess.check_output(command, env=os.environ | SETTINGS)
            seconds, energy = map(float, output.split()[-2:])
            ours = ours or seconds
            rows.append([name, f"{1e3 * seconds:.0f}", f"{seconds / ours:.2f}", f"{energy:.3f}"])
    print(format_table(["calculator", "CPU ms per step", "relative", "last energy, eV"], rows))


if __name__ == "__main__":
    time_steps(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--time"] else main()
