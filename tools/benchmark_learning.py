"""Measures `learn` with ASE's EMT as the labeller: python -m tools.benchmark_learning CASE FOLDER

crystal  The force error on independent dynamics of Cu3Au at 1500 K, before and after 40 labels.
surface  The error on the worst tenth of the frames of a melting surface, after --labels labels,
         against as many and twice as many evenly spaced frames of EMT's own dynamics.
spread   How often a committee's calibrated spread is within a factor of two of a frame's error.
         It needs --data, the folder with acetylacetone's files.

Other flags go to `learn`, or for `spread` to `train`. The same command continues.
"""

import argparse
import json
import shlex
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc110
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator
from ase.md.langevin import Langevin

from mpi_train import Calculator
from mpi_train.config.learn import LearnConfig
from mpi_train.config.train import DEFAULT_MODEL

LABELLER = """\
from ase.calculators.emt import EMT
from ase.io import read, write
atoms = read("structure.xyz")
atoms.calc = EMT()
atoms.get_forces()
write("label.xyz", atoms)
"""
SURFACE_TEMPERATURE = 1000  # K


def run(*words: object) -> None:
    subprocess.run([sys.executable, "-m", "mpi_train", *map(str, words)], check=True)


def learn(structure: Atoms, temperature: float, folder: Path, *flags: object) -> None:
    structure.write(path := folder.with_suffix(".xyz"))
    labeller = ["--label_command", shlex.join([sys.executable, "-c", LABELLER])]
    files = ["--structure_path", path, "--save_path", folder]
    run("learn", *files, *labeller, "--temperature", temperature, *flags)


def emt_dynamics(
    start: Atoms, temperature: float, count: int, every: int, seed: int
) -> list[Atoms]:
    """Labelled frames, `every` steps of 4 fs apart."""
    atoms, random = start.copy(), np.random.default_rng(seed)
    widths = np.sqrt(2 * atoms.get_masses() * units.kB * temperature)[:, None]
    atoms.set_momenta(widths * random.standard_normal((len(atoms), 3)))
    atoms.calc, frames = EMT(), []
    dynamics = Langevin(
        atoms,
        4 * units.fs,
        temperature_K=temperature,
        friction=0.01 / units.fs,
        rng=random,
        fixcm=False,
    )
    for _ in range(count):
        dynamics.run(every)
        frame = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
        labels = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces()}
        frame.calc = SinglePointCalculator(frame, stress=atoms.get_stress(), **labels)
        frames.append(frame)
    return frames


def force_errors(model: Path | str, frames: list[Atoms]) -> np.ndarray:
    """[frames, atoms, 3], meV/Å."""
    calculator = Calculator(model)
    return 1e3 * np.array([calculator.get_forces(own) - own.get_forces() for own in frames])


def crystal(folder: Path, flags: list[str]) -> None:
    cell = bulk("Cu", a=3.75, cubic=True)
    cell.symbols[0] = "Au"
    learn(cell * 2, 1500, folder / "crystal", *flags)
    frames = emt_dynamics(cell * 2, 1500, count=40, every=25, seed=1)
    for model in (DEFAULT_MODEL, folder / "crystal" / "committee", folder / "crystal"):
        errors = force_errors(model, frames)
        print(f"{model}: MAE {np.abs(errors).mean():.2f}, RMSE {errors.std():.2f} meV/Å")


def surface(folder: Path, labels: int, seeds: list[int], flags: list[str]) -> None:
    slab = fcc110("Cu", (3, 3, 6), a=3.62, vacuum=8, periodic=True)
    test = emt_dynamics(slab, SURFACE_TEMPERATURE, count=200, every=25, seed=100)

    def worst_tenth(model: Path) -> float:
        by_frame = np.sqrt(np.square(force_errors(model, test)).mean(axis=(1, 2)))
        return round(float(np.sort(by_frame)[-len(test) // 10 :].mean()), 2)

    for seed in seeds:
        pool = emt_dynamics(slab, SURFACE_TEMPERATURE, count=240, every=20, seed=seed)
        active, rounds = folder / f"learned_{seed}", labels // 5
        plan = ["--rounds", rounds, "--labels_per_round", 5, "--target_error", 0]
        learn(slab, SURFACE_TEMPERATURE, active, *plan, "--seed", seed, *flags)
        row = {"seed": seed, "learn": worst_tenth(active / "rounds" / str(rounds) / "final")}
        for count in (labels, 2 * labels):
            even = folder / f"even_{seed}_{count}"
            ase.io.write(even.with_suffix(".xyz"), pool[:: len(pool) // count])
            # As many epochs as a member of the loop has had in all.
            epochs = LearnConfig.final_epochs + LearnConfig.epochs * rounds
            data = ["--train_data_path", even.with_suffix(".xyz"), "--valid_fraction", 0.1]
            run(*data, "--save_path", even, "--epochs", epochs, "--seed", seed)
            row[f"{count} evenly"] = worst_tenth(even)
        print(json.dumps(row), flush=True)


def spread(folder: Path, data: Path, flags: list[str]) -> None:
    cold = ase.io.read(data / "train_300K.xyz", ":")
    sets = {"300 K": cold[2::5], "600 K": ase.io.read(data / "test_MD_600K.xyz", "::3")}
    ase.io.write(folder / "train.xyz", cold[::5])
    ase.io.write(folder / "valid.xyz", cold[4::25])
    files = ["--train_data_path", folder / "train.xyz", "--valid_data_path", folder / "valid.xyz"]
    committee = ["--population_mode", "committee", "--epochs", 10]
    run(*files, *committee, "--save_path", folder / "committee", *flags)
    calculator = Calculator(folder / "committee")
    for name, frames in sets.items():
        errors, spreads = [], []
        for atoms in frames:
            errors.append(
                np.square(calculator.get_forces(atoms) - atoms.get_forces()).mean() ** 0.5
            )
            spreads.append(calculator.get_property("calibrated_force_spread", atoms))
        ratios = np.divide(spreads, errors)
        print(
            f"{name}: {np.mean((ratios > 0.5) & (ratios < 2)):.0%} of {len(frames)} frames. Median "
            f"RMSE {1e3 * np.median(errors):.1f} meV/Å, spread over error {np.median(ratios):.2f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("case", choices=("crystal", "surface", "spread"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--labels", type=int, choices=(10, 15, 20, 30), default=20)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments, others = parser.parse_known_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    if arguments.case == "crystal":
        crystal(arguments.folder, others)
    elif arguments.case == "surface":
        surface(arguments.folder, arguments.labels, arguments.seeds, others)
    elif arguments.data is None:
        parser.error("spread needs --data")
    else:
        spread(arguments.folder, arguments.data, others)
