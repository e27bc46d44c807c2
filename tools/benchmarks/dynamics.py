"""Steps of dynamics, large structures and LAMMPS. MPI_TRAIN_LAMMPS may name its installation."""

import subprocess
from functools import partial
from typing import Any

import numpy as np
from ase.build import bulk
from ase.data import atomic_masses, atomic_numbers, reference_states

from mpi_train.data.synthetic import typical_frames
from mpi_train.records import Floats
from mpi_train.simulation.dynamics import thermal_momenta
from tools.benchmarks.hosts import on, two_hosts
from tools.benchmarks.runs import (
    CPU,
    WALL,
    Benchmark,
    Launch,
    Rows,
    here,
    probe,
    seconds_in,
    timed_command,
)
from tools.dft_oracle.comparing import atoms_of

VERLET_STEPS = "tools.benchmarks.probes:verlet_steps"
WATER_ATOMS, TIMED_STEPS = 192, 6
SAME_FOR_ALL = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
SAME_FOR_ALL["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
# What MatterSim imports. Its own list would bring a CUDA build of torch.
IMPORTS = "ase loguru deprecated e3nn opt_einsum_fx pymatgen requests scikit-learn torch-ema"
IMPORTS += " torch_geometric torch_runstats torchmetrics"
LARGE_SILICON = ((5, 5, 5), (16, 16, 15), (24, 23, 23))  # cubic cells
COPPER_CELLS, SILICON_CELLS, LAMMPS_STEPS = (30, 30, 30), (10, 10, 13), 5
LAMMPS_INPUT = """
units metal
lattice {symmetry} {a}
region box block 0 {cells[0]} 0 {cells[1]} 0 {cells[2]}
create_box 1 box
create_atoms 1 box
mass 1 {mass}
displace_atoms all random {rattle} {rattle} {rattle} 1 units box
pair_style mpi_train
pair_coeff * * {model} {element}
velocity all create 600 1
fix 1 all nve
run {steps}
"""
LAMMPS_PARTS = {
    "model": "mpi_train.inference.pieces:DomainPredictor.__call__",
    "mpi": "mpi_train.parallel.group:Group.communicating",
}


def step(bench: Benchmark) -> Rows:
    """A step of water, beside the installed MatterSim."""
    return _time_steps(bench, here, {"mpi_train": None, "MatterSim": {}})


def newer_stock(bench: Benchmark) -> Rows:
    """The same step with MatterSim 1.2.5, for which micromamba makes a Python 3.12."""
    python = bench.output / "mattersim-1.2.5/bin/python"
    if not python.exists():
        create = ["micromamba", "create", "-qy", "-p", python.parents[1], "--override-channels"]
        packages = ["python=3.12", "pip", "pytorch=*=cpu_mkl*"]
        subprocess.run([*create, "-c", "conda-forge", *packages], check=True)
        for words in (IMPORTS.split(), ["--no-deps", "mattersim==1.2.5"]):
            subprocess.run([python, "-m", "pip", "install", "-q", *words], check=True)
    ways = {"defaults": {}} | {option: {option: True} for option in ("direct_graph", "compile")}
    return _time_steps(bench, partial(here, python=[python]), ways)


def _time_steps(bench: Benchmark, launch: Launch, ways: dict[str, dict[str, bool] | None]) -> Rows:
    atoms = atoms_of(typical_frames("water", 1, WATER_ATOMS)[0])
    atoms.set_momenta(thermal_momenta(atoms, 300, np.random.default_rng(0)))
    atoms.write(file := bench.output / "water.traj")
    for name, options in ways.items():
        task = (VERLET_STEPS, file, bench.model, options, TIMED_STEPS)
        ((seconds, energy),) = probe(*task, launch=partial(launch, **SAME_FOR_ALL))
        yield {"": name, "CPU ms": 1e3 * np.median(seconds), "last energy, eV": f"{energy:.3f}"}


def large_structures(bench: Benchmark) -> Rows:
    """One prediction of silicon. The first size is timed in a warm process."""
    for cells in LARGE_SILICON:
        atoms, repeats = bulk("Si", cubic=True).repeat(cells), 4 if cells == LARGE_SILICON[0] else 1
        atoms.rattle(0.05, seed=0)
        atoms.write(file := bench.output / "silicon.traj")
        ((seconds, peak),) = probe(
            "tools.benchmarks.probes:predictions", file, bench.model, repeats
        )
        yield {"atoms": len(atoms), "peak GB": peak, "CPU ms per atom": 1e3 * seconds / len(atoms)}


def _lammps(bench: Benchmark, element: str, **values: object) -> list[object]:
    """The command for NVE of a cubic crystal."""
    number, file = atomic_numbers[element], bench.output / "in.crystal"
    values |= reference_states[number] | {"mass": atomic_masses[number], "model": bench.model}
    file.write_text(LAMMPS_INPUT.format(element=element, **values))
    return ["lammps", "-in", file, "-log", "none", *bench.flags]


def lammps_memory(bench: Benchmark) -> Rows:
    """One evaluation of rattled copper."""
    (found,) = timed_command(_lammps(bench, "Cu", cells=COPPER_CELLS, rattle=0.1, steps=0), {})
    yield {"atoms": 4 * np.prod(COPPER_CELLS), "peak GB": found["peak GB"]}


def lammps_scaling(bench: Benchmark) -> Rows:
    """A step of silicon at 1 Gbit/s. Added is the CPU time outside the model and MPI."""
    words = _lammps(bench, "Si", cells=SILICON_CELLS, rattle=0, steps=LAMMPS_STEPS)
    with two_hosts() as rig:
        rig.throttle("1gbit")
        for hosts in (rig.hosts[:1], rig.hosts):
            before = rig.tx_bytes(rig.hosts[1])
            by_rank = map(_lammps_step, timed_command(words, LAMMPS_PARTS, on(rig, hosts)))
            wall, work, model = np.max(list(by_rank), axis=0)
            sent = 1e-6 * (rig.tx_bytes(rig.hosts[1]) - before) / (LAMMPS_STEPS + 1)
            yield {"hosts": len(hosts), "s": wall, "added": f"{work / model - 1:.1%}", "MB": sent}


def _lammps_step(found: dict[str, Any]) -> Floats:
    """Seconds per step: by the clock, of the CPU outside MPI, and of those in the model."""
    predictions, waits = np.array(found["model"]), np.array(found["mpi"])

    def work(start: Floats, end: Floats) -> float:
        inside = (waits[:, 0, WALL] >= start[WALL]) & (waits[:, 1, WALL] <= end[WALL])
        return (end - start - seconds_in(waits[inside]))[CPU]

    first, last = predictions[[0, -1], 1]
    totals = (last - first)[WALL], work(first, last), sum(work(*call) for call in predictions[1:])
    return np.divide(totals, LAMMPS_STEPS)


CASES = (step, newer_stock, large_structures, lammps_memory, lammps_scaling)
