"""New models with the default settings."""

import ase.io
import numpy as np
from ase import units
from ase.build import bulk
from ase.md.velocitydistribution import MaxwellBoltzmannDistribution, Stationary
from ase.md.verlet import VelocityVerlet

from mpi_train import Calculator
from tests import jobs
from tools.accuracy.runs import Rows, Run, Workshop

SILICON_EPOCHS, LEAD_TELLURIDE_EPOCHS, WATER_EPOCHS = 60, 20, 30
TIME_STEP, DURATION = 2, 10_000  # fs


def _silicon_run(shop: Workshop) -> Run:
    return shop.train("silicon", shop.file("silicon"), SILICON_EPOCHS, "--from_scratch")


def silicon(shop: Workshop) -> Rows:
    errors = shop.errors(_silicon_run(shop), shop.file("silicon_test"))
    yield "test MAE", f"{errors['forces'][0]:.1f} meV/Å, {errors['energy'][0]:.2f} meV/atom"


def lead_telluride(shop: Workshop) -> Rows:
    run = shop.train("pbte", shop.file("pbte"), LEAD_TELLURIDE_EPOCHS, "--from_scratch")
    errors = shop.errors(run, shop.file("pbte"))
    yield "training RMSE", f"{errors['forces'][1]:.1f} meV/Å, {errors['energy'][1]:.2f} meV/atom"


def water(shop: Workshop) -> Rows:
    run = shop.train("water", shop.file("water"), WATER_EPOCHS, "--from_scratch")
    errors = shop.errors(run, shop.file("water"))
    yield "training MAE", f"{errors['forces'][0]:.1f} meV/Å, {errors['energy'][0]:.2f} meV/atom"


def dynamics(shop: Workshop) -> Rows:
    """Half of the first kinetic energy goes into the lattice, so it starts at twice 1000 K."""
    atoms = bulk("Si", a=5.47, cubic=True).repeat(2)
    atoms.calc = Calculator(_silicon_run(shop).folder)
    MaxwellBoltzmannDistribution(
        atoms, temperature_K=2000, force_temp=True, rng=np.random.RandomState(0)
    )
    Stationary(atoms)
    sites, records = atoms.positions.copy(), []
    for _ in VelocityVerlet(atoms, TIME_STEP * units.fs).irun(DURATION // TIME_STEP):
        moved = np.linalg.norm(atoms.positions - sites, axis=1).max()
        records.append(
            (1e3 * atoms.get_total_energy() / len(atoms), atoms.get_temperature(), moved)
        )
    energy, temperature, moved = np.transpose(records)
    picosecond = 1000 // TIME_STEP
    drift = energy[-picosecond:].mean() - energy[:picosecond].mean()
    yield "mean temperature", f"{temperature.mean():.0f} K"
    yield "drift, last ps against the first", f"{drift:+.4f} meV/atom"
    yield "range of the total energy", f"{np.ptp(energy):.3f} meV/atom"
    yield "furthest from a lattice site", f"{moved.max():.2f} Å"
    ase.io.write(shop.output / "after_dynamics.xyz", atoms)


def seeds(shop: Workshop) -> Rows:
    sets = {"acac": (200, 50, 3), "silicon": (32, 10, 6), "pbte": (6, 2, 8), "water": (4, 1, 8)}
    for name, (trained, validated, epochs) in (sets | {"alkali": (150, 50, 3)}).items():
        train = shop.part(name, 0, trained, shuffled=True)
        valid = shop.part(name, trained, trained + validated, shuffled=True)
        flags = ["--from_scratch", "--units", 32, "--num_blocks", 2, "--valid_data_path", valid]
        runs = [
            shop.train(f"seeds/{name}_{seed}", train, epochs, *flags, "--seed", seed)
            for seed in range(3)
        ]
        errors = ", ".join(f"{1e3 * run.history[-1]['valid_mae_f']:.0f}" for run in runs)
        skipped = sum(jobs.summary(run.folder)["skipped_steps"] for run in runs)
        yield f"{name}: validation force MAE", f"{errors} meV/Å; {skipped} steps skipped"
