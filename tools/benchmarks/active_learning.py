"""`learn` with ASE's EMT as the labeller, and a committee's calibrated spread."""

import itertools
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc110
from ase.calculators.calculator import BaseCalculator
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin

from mpi_train.config.learn import LearnConfig
from mpi_train.simulation.dynamics import thermal_momenta
from tools.benchmarks.runs import Benchmark, Rows, force_errors, rms

LABELLER = """\
from ase.calculators.emt import EMT
from ase.io import read, write
atoms = read("structure.xyz")
atoms.calc = EMT()
atoms.get_forces()
write("label.xyz", atoms)
"""
ROUNDS, LABELS_PER_ROUND, SEEDS = 4, 5, (0, 1, 2)  # on the surface


def langevin_steps(
    start: Atoms, calculator: BaseCalculator, kelvin: float, femtoseconds: float, seed: int
) -> Iterator[Atoms]:
    """The same atoms after each step, for ever. ASE's own loop, so that it can judge ours."""
    atoms, random = start.copy(), np.random.default_rng(seed)
    atoms.calc = calculator
    atoms.set_momenta(thermal_momenta(atoms, 2 * kelvin, random))  # the lattice takes half
    thermostat = {"temperature_K": kelvin, "friction": 0.01 / units.fs, "rng": random}
    integrator = Langevin(atoms, femtoseconds * units.fs, fixcm=False, **thermostat)
    while True:
        integrator.step()
        yield atoms


def _emt_frames(start: Atoms, kelvin: float, count: int, every: int, seed: int) -> list[Atoms]:
    steps, frames = langevin_steps(start, EMT(), kelvin, 4, seed), []
    for atoms in itertools.islice(steps, every - 1, count * every, every):
        frame = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
        labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
        frame.calc = SinglePointCalculator(frame, stress=atoms.get_stress(), **labels)
        frames.append(frame)
    return frames


def _written(bench: Benchmark, name: str, frames: list[Atoms]) -> Path:
    ase.io.write(file := bench.output / f"{name}.xyz", frames)
    return file


def _learn(bench: Benchmark, start: Path, kelvin: float, *flags: object) -> Path:
    labeller = ["--label_command", shlex.join([sys.executable, "-c", LABELLER])]
    files = ["--load_model_path", bench.model, "--structure_path", start]
    return bench.run("learn", *files, *labeller, "--temperature", kelvin, *flags).folder


def crystal(bench: Benchmark) -> Rows:
    """Errors on independent dynamics of Cu3Au at 1500 K, in meV/Å and meV/atom."""
    cell = bulk("Cu", a=3.75, cubic=True)
    cell.symbols[0] = "Au"
    test = _written(bench, "crystal_test", _emt_frames(cell * 2, 1500, 40, every=25, seed=1))
    learned = _learn(bench, _written(bench, "crystal", [cell * 2]), 1500)
    for name, model in {"the start": bench.model, "learned": learned}.items():
        yield {"": name} | bench.score(model, test)


def surface(bench: Benchmark) -> Rows:
    """The force RMSE in meV/Å on the worst tenth of the frames of a melting surface."""
    slab, kelvin = fcc110("Cu", (3, 3, 6), a=3.62, vacuum=8, periodic=True), 1000
    test = _written(bench, "slab_test", _emt_frames(slab, kelvin, 200, every=25, seed=100))

    def worst_tenth(model: Path) -> float:
        by_frame = sorted(map(rms, force_errors(bench.predict(model, test))))
        return np.mean(by_frame[-len(by_frame) // 10 :])

    plan = ["--rounds", ROUNDS, "--labels_per_round", LABELS_PER_ROUND, "--target_error", 0]
    epochs = LearnConfig.final_epochs + LearnConfig.epochs * ROUNDS  # all that a member has had
    for seed in SEEDS:
        learned = _learn(bench, _written(bench, "slab", [slab]), kelvin, *plan, "--seed", seed)
        row = {"seed": seed, "learn": worst_tenth(learned / f"rounds/{ROUNDS}/final")}
        pool = _emt_frames(slab, kelvin, 240, every=20, seed=seed)
        for count in (ROUNDS * LABELS_PER_ROUND, 2 * ROUNDS * LABELS_PER_ROUND):
            even = _written(bench, f"slab_{seed}_{count}", pool[:: len(pool) // count])
            data = ["--train_data_path", even, "--valid_fraction", 0.1, "--seed", seed]
            row[f"{count} evenly spaced"] = worst_tenth(bench.tune(epochs, *data).folder)
        yield row


def spread(bench: Benchmark) -> Rows:
    """Medians over held-out frames, and how often the spread is near a frame's error."""
    data = bench.split("acac", np.s_[::5], np.s_[4::25])
    members = bench.tune(10, *data, "--population_mode", "committee").folder
    for name, held_out in {"acac": np.s_[2::5], "acac_600K": np.s_[::3]}.items():
        frames = bench.predict(members, bench.part(name, held_out))
        errors = np.array(list(map(rms, force_errors(frames))))
        ratios = [1e3 * atoms.info["calibrated_force_spread"] for atoms in frames] / errors
        near = {"within a factor of two": f"{np.mean((ratios > 0.5) & (ratios < 2)):.0%}"}
        yield {"": name, "RMSE, meV/Å": np.median(errors), "spread/RMSE": np.median(ratios)} | near


CASES = (crystal, surface, spread)
