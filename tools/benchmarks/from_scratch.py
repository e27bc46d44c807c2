"""New models with the default settings, and one setting at a time on a small model."""

import numpy as np
from ase import units
from ase.build import bulk
from ase.md.velocitydistribution import MaxwellBoltzmannDistribution, Stationary
from ase.md.verlet import VelocityVerlet

from mpi_train import Calculator
from tests import jobs
from tools.benchmarks.runs import Benchmark, Rows, Run, probe

EPOCHS = {"silicon": 60, "pbte": 20, "water": 30}
STEPS_PER_PICOSECOND, PICOSECONDS = 500, 10
STOCK_EPOCHS = 30
SMALL = ("--units", 64, "--num_blocks", 2)


def _trained(bench: Benchmark, name: str) -> Run:
    return bench.train_anew(EPOCHS[name], "--train_data_path", bench.file(name))


def accuracy(bench: Benchmark) -> Rows:
    """Errors in meV/Å and meV/atom."""
    for name, scored in (("silicon", "silicon_test"), ("pbte", "pbte"), ("water", "water")):
        yield {"scored on": scored} | bench.score(_trained(bench, name).folder, bench.file(scored))


def dynamics(bench: Benchmark) -> Rows:
    """NVE of the silicon model, with energies in meV/atom."""
    atoms, records = bulk("Si", a=5.47, cubic=True).repeat(2), []
    atoms.calc, sites = Calculator(_trained(bench, "silicon").folder), atoms.positions.copy()
    # Half of the first kinetic energy goes into the lattice, so it starts at twice 1000 K.
    random = np.random.RandomState(0)
    MaxwellBoltzmannDistribution(atoms, temperature_K=2000, force_temp=True, rng=random)
    Stationary(atoms)
    integrator = VelocityVerlet(atoms, 1000 * units.fs / STEPS_PER_PICOSECOND)
    for _ in integrator.irun(PICOSECONDS * STEPS_PER_PICOSECOND):
        moved = np.linalg.norm(atoms.positions - sites, axis=1).max()
        records.append((atoms.get_total_energy() / len(atoms), atoms.get_temperature(), moved))
    energy, temperature, moved = np.transpose(records)
    drift = energy[-STEPS_PER_PICOSECOND:].mean() - energy[:STEPS_PER_PICOSECOND].mean()
    yield {"K": temperature.mean(), "drift": 1e3 * drift, "furthest from a site, Å": moved.max()}


def race(bench: Benchmark) -> Rows:
    """The time to MatterSim's best validation error on acac."""
    _, train, _, valid = data = bench.acac()
    (stock,) = probe("tools.benchmarks.stock:from_scratch", train, valid, STOCK_EPOCHS)
    seconds, errors = np.transpose(stock)
    yield {"MatterSim, meV/Å": 1e3 * errors.min(), "seconds": seconds.sum()}
    for epochs in (2, 3):  # the learning rate decays to the last, so each is a run of its own
        run = bench.train_anew(epochs, *data)
        yield {"epochs": epochs} | run.errors("best") | {"seconds": run.seconds}
    yield {"scored on": "acac_600K"} | bench.score(run.folder, bench.file("acac_600K"))


def optimizers(bench: Benchmark) -> Rows:
    """Validation force MAEs in meV/Å."""
    alkali = bench.split("alkali", np.s_[:200], np.s_[200:460], shuffled=True)
    for name, flags in {"acac": (4, *bench.acac()), "alkali": (3, *alkali)}.items():
        rules = ("soap", "muon", "adamw", "adam")
        runs = {rule: bench.train_anew(*flags, *SMALL, "--optimizer", rule) for rule in rules}
        yield {"data": name} | {rule: run.errors()["meV/Å"] for rule, run in runs.items()}


def batches(bench: Benchmark) -> Rows:
    """The default learning rate at larger batches, beside half and twice that."""
    flags = (8, *SMALL, *bench.acac())
    runs = [bench.train_anew(*flags)]
    for growth in (4, 16):
        larger = (*flags, "--batch_size", growth * runs[0].settings["batch_size"])
        runs.append(run := bench.train_anew(*larger))
        runs += [bench.train_anew(*larger, "--lr", own * run.settings["lr"]) for own in (0.5, 2)]
    for run in runs:
        yield {key: run.settings[key] for key in ("batch_size", "lr")} | run.errors()


def seeds(bench: Benchmark) -> Rows:
    """Whether any seed diverges."""
    sets = {"acac": (200, 250, 3), "silicon": (32, 42, 6), "pbte": (6, 8, 8), "water": (4, 5, 8)}
    for name, (trained, used, epochs) in (sets | {"alkali": (150, 200, 3)}).items():
        data = bench.split(name, np.s_[:trained], np.s_[trained:used], shuffled=True)
        for seed in range(3):
            run = bench.train_anew(epochs, *data, "--units", 32, "--num_blocks", 2, "--seed", seed)
            skipped = jobs.summary(run.folder)["skipped_steps"]
            yield {"data": name, "seed": seed, "skipped steps": skipped} | run.errors()


CASES = (accuracy, dynamics, race, optimizers, batches, seeds)
