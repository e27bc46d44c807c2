"""Students of tuned models, with the defaults of `distill`: errors, speed and stability."""

import dataclasses
import itertools
from collections.abc import Iterable
from functools import partial

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk

from mpi_train import Calculator
from mpi_train.simulation.dynamics import thermal_momenta
from mpi_train.simulation.structures import pair_distances
from tests import jobs
from tools.benchmarks.active_learning import langevin_steps
from tools.benchmarks.dynamics import SAME_FOR_ALL, VERLET_STEPS
from tools.benchmarks.runs import Benchmark, Rows, errors_in, here, probe

TIMED_STEPS, STRETCHES = 30, 3
REACH = 3.5  # Å, of the search for the closest pairs


def molybdenum(bench: Benchmark) -> Rows:
    """Test MAEs, a step of 500 atoms, and 128 atoms at 2500 K."""
    cell = bulk("Mo", a=3.167, cubic=True)
    return _measure(bench, "molybdenum", cell.repeat((5, 5, 10)), cell.repeat(4), 2500, 2.0)


def molybdenum_nep(bench: Benchmark) -> Rows:
    """The same with a NEP as the student, and a NEP of the DFT frames alone."""
    cell, nep = bulk("Mo", a=3.167, cubic=True), ("--model", "nep")
    alone = jobs.summary(bench.run(*nep, *_data(bench, "molybdenum")).folder)
    yield {"": "without a teacher"} | errors_in(alone["test"])
    cells = cell.repeat((5, 5, 10)), cell.repeat(4)
    yield from _measure(
        dataclasses.replace(bench, flags=(*nep, *bench.flags)), "molybdenum", *cells, 2500, 2.0, 20
    )


def water(bench: Benchmark) -> Rows:
    """Test MAEs, a step of 576 atoms, and 192 atoms at 400 K."""
    cell = ase.io.read(bench.file("water30"), 0)
    return _measure(bench, "water30", cell.repeat((1, 1, 3)), cell, 400, 0.5)


def _data(bench: Benchmark, name: str) -> list[object]:
    return ["--train_data_path", bench.file(name), "--test_data_path", bench.file(f"{name}_test")]


def _measure(
    bench: Benchmark,
    name: str,
    large: Atoms,
    small: Atoms,
    kelvin: float,
    femtoseconds: float,
    picoseconds: float = 5,
) -> Rows:
    data = _data(bench, name)
    teacher = dataclasses.replace(bench, flags=()).run("--load_model_path", bench.model, *data)
    student = bench.run("distill", "--load_model_path", teacher.folder, *data)
    large.set_momenta(thermal_momenta(large, kelvin, np.random.default_rng(0)))
    large.write(file := bench.output / "large.traj")
    timed = [("teacher", teacher, False), ("student", student, False)]
    timed += [("student", student, True)] * (student.folder / "nep.txt").exists()
    for role, run, in_nep_cpu in timed:
        task = (VERLET_STEPS, file, run.folder, None, TIMED_STEPS, in_nep_cpu)
        ((seconds, _),) = probe(*task, launch=partial(here, **SAME_FOR_ALL))
        test = jobs.summary(student.folder)["distillation"]["models"][role]["errors"]["test"]
        step = np.median(np.reshape(seconds, (STRETCHES, -1)).mean(axis=1))
        times = {"CPU ms per step": 1e3 * step, "CPU s to make": run.cpu_seconds}
        yield (
            {"": role + ", in nep-adapters" * in_nep_cpu}
            | errors_in(test)
            | {"GPa": test.get("mae_s", "-")}
            | times
        )

    yield {"verdict": " ".join(jobs.summary(student.folder)["verdict"]["problems"]) or "no problem"}
    hot = langevin_steps(small, Calculator(student.folder, "cpu"), kelvin, femtoseconds, seed=0)
    steps = itertools.islice(hot, round(1000 * picoseconds / femtoseconds))
    in_data = _closest_pairs(ase.io.iread(bench.file(name)))
    for pair, distance in _closest_pairs(steps).items():
        yield {"closest pair": pair, "in dynamics, Å": distance, "in the data": in_data[pair]}


def _closest_pairs(frames: Iterable[Atoms]) -> dict[str, float]:
    """Å, by pair of elements."""
    closest: dict[str, float] = {}
    for atoms in frames:
        pairs, distances = pair_distances(atoms, REACH)
        names = np.sort(np.array(atoms.get_chemical_symbols())[pairs], axis=1)
        for own in np.unique(names, axis=0):
            key, least = "-".join(own), distances[(names == own).all(axis=1)].min()
            closest[key] = min(closest.get(key, REACH), least)
    return closest


CASES = (molybdenum, molybdenum_nep, water)
