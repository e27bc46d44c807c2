"""Distils tuned models with the defaults, and measures the students' speed, errors and dynamics.

python -m tools.distillation DATA OUTPUT [molybdenum] [water30] [--ranks N] [-- distill's flags]

Finished runs in OUTPUT are used again. Speeds are in CPU time, on one thread.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import ase.io
import numpy as np
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.md.langevin import Langevin
from ase.md.verlet import VelocityVerlet

from mpi_train import Calculator
from mpi_train.devices.allocator import keeping_freed_memory
from mpi_train.errors import InputError
from mpi_train.simulation.structures import pair_distances
from tests import jobs
from tools.accuracy.runs import FILES

TEACHER_EPOCHS, PICOSECONDS = 20, 5
TURNS, STEPS_PER_TURN = 3, 10
REACH = 3.5  # Å, of the search for the closest pairs


class Case(NamedTuple):
    temperature: float  # K
    time_step: float  # fs


CASES = {"molybdenum": Case(2500, 2.0), "water30": Case(400, 0.5)}


def run_unless_finished(folder: Path, words: list[object], ranks: int | None) -> None:
    if (folder / "summary.json").exists() and jobs.summary(folder)["status"] == "finished":
        return
    program = jobs.command([*words, "--save_path", folder], ranks)[4:]  # without a test's time-out
    start, used = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(program, env=jobs.job_environment(), check=True, stdout=subprocess.DEVNULL)
    cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - sum(used[:2])
    print(f"{folder}: {time.perf_counter() - start:.0f} s on {ranks or 1} ranks, {cpu:.0f} CPU s")


def started(structure: Atoms, model: Path, case: Case) -> Atoms:
    atoms = structure.copy()
    widths = np.sqrt(atoms.get_masses() * units.kB * case.temperature)[:, None]
    atoms.set_momenta(widths * np.random.default_rng(0).standard_normal((len(atoms), 3)))
    atoms.calc = Calculator(model, "cpu")
    return atoms


def seconds_per_step(structure: Atoms, models: list[Path], case: Case) -> list[float]:
    """Of ASE's velocity Verlet, neighbour lists included. The models take turns."""
    runs = [VelocityVerlet(started(structure, m, case), case.time_step * units.fs) for m in models]
    seconds = np.zeros((1 + TURNS, len(runs)))
    for turn, index in np.ndindex(seconds.shape):
        start = time.process_time()
        runs[index].run(STEPS_PER_TURN if turn else 1)
        seconds[turn, index] = time.process_time() - start
    return (np.median(seconds[1:], axis=0) / STEPS_PER_TURN).tolist()


def closest_pairs(atoms: Atoms, closest: dict[str, float]) -> None:
    """Lowers the distances in `closest`, which are by pair of elements."""
    pairs, distances = pair_distances(atoms, REACH)
    names = np.array(atoms.get_chemical_symbols())[pairs]
    for one in np.unique(names):
        for other in np.unique(names[names >= one]):
            own = distances[(names[:, 0] == one) & (names[:, 1] == other)]
            key = f"{one}-{other}"
            closest[key] = min(closest.get(key, REACH), own.min(initial=REACH))


def hot_run(structure: Atoms, model: Path, case: Case) -> tuple[dict[str, float], float]:
    """The closest pairs of all steps, and the second half's mean temperature."""
    atoms, closest, temperatures = started(structure, model, case), dict[str, float](), []
    dynamics = Langevin(
        atoms,
        case.time_step * units.fs,
        temperature_K=case.temperature,
        friction=0.01 / units.fs,
        fixcm=False,
        rng=np.random.default_rng(1),
    )
    for _ in dynamics.irun(round(1000 * PICOSECONDS / case.time_step)):
        closest_pairs(atoms, closest)
        temperatures.append(atoms.get_temperature())
    return closest, float(np.mean(temperatures[len(temperatures) // 2 :]))


def measure(name: str, data: Path, output: Path, ranks: int | None, flags: list[str]) -> None:
    train, case = data / FILES[name], CASES[name]
    teacher, student = (output / name / role for role in ("teacher", "student"))
    files = ["--train_data_path", train, "--test_data_path", data / FILES[f"{name}_test"]]
    run_unless_finished(teacher, [*files, "--epochs", TEACHER_EPOCHS], None)
    run_unless_finished(student, ["distill", "--load_model_path", teacher, *files, *flags], ranks)

    for role, model in jobs.summary(student)["distillation"]["models"].items():
        errors = [1e3 * model["errors"]["test"][key] for key in ("mae_f", "mae_e")]
        print(f"{name}, {role}: test MAE {errors[0]:.1f} meV/Å, {errors[1]:.2f} meV/atom")

    frames, in_data = ase.io.read(train, ":", parallel=False), dict[str, float]()
    if name == "molybdenum":
        cell = bulk("Mo", a=3.167, cubic=True)
        small, large = cell.repeat(4), cell.repeat((5, 5, 10))
    else:
        small, large = frames[0], frames[0].repeat((1, 1, 3))
    slow, fast = seconds_per_step(large, [teacher, student], case)
    print(
        f"{name}: a step of {len(large)} atoms takes {1e3 * slow:.1f} and {1e3 * fast:.1f} ms: "
        f"{slow / fast:.1f} times as fast"
    )
    for atoms in frames:
        closest_pairs(atoms, in_data)
    try:
        closest, temperature = hot_run(small, student, case)
    except InputError as error:
        return print(f"{name}: the student's dynamics failed: {error}")
    print(f"{name}: {PICOSECONDS} ps of {len(small)} atoms, at {temperature:.0f} K on average")
    for pair, distance in closest.items():
        print(f"  {pair}: {distance:.2f} Å, {distance / in_data[pair]:.2f} of the data's shortest")


def main() -> None:
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("names", nargs="*", metavar="|".join(CASES))
    parser.add_argument("--ranks", type=int)
    given = parser.parse_args(words[:end])
    torch.set_num_threads(1)
    with keeping_freed_memory():
        for name in given.names or CASES:
            measure(name, given.data, given.output, given.ranks, words[end + 1 :])


if __name__ == "__main__":
    main()
