"""Dynamics on all ranks. A run goes on from round to round, and starts again if it explodes.

A run is whole on one rank and has random numbers of its own, so the rank count changes nothing.
"""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator as AseCalculator
from ase.constraints import FixCartesian

from mpi_train.calculator import Calculator
from mpi_train.config.accept import Doubts
from mpi_train.config.learn import FEWEST_MD_RUNS, LearnConfig
from mpi_train.errors import InputError
from mpi_train.inference.prediction import NamedModel
from mpi_train.model.files import read_model
from mpi_train.model.potential import Potential, require_known_elements
from mpi_train.progress_bar import ProgressBar
from mpi_train.session import Session
from mpi_train.simulation import dynamics, guards
from mpi_train.simulation.structures import without_false_periods
from mpi_train.tables import Row
from mpi_train.workflows.learn.frames import FREE, for_the_labeller

CANDIDATES_PER_LABEL = 8
LONGEST_SAMPLING_INTERVAL = 20  # steps; a rare event may be over after more
LARGEST_FORCE = 50.0  # eV/Å
LARGEST_RISE = 5000.0  # K; a structure that is not relaxed may heat a cold run many times over


class MdRun(NamedTuple):
    structure: Atoms
    temperature: float  # K
    pressure: float | None  # GPa
    copy: int  # among the runs with the same three

    @property
    def key(self) -> str:
        """By which the next round finds its end, even if the user has added structures."""
        atoms = self.structure
        content = atoms.numbers.tobytes() + atoms.positions.tobytes() + atoms.cell.array.tobytes()
        return "run_" + hashlib.sha256(content + repr(self[1:]).encode()).hexdigest()[:16]

    def described(self) -> Row:
        name = self.structure.info["name"]
        return {"structure": name, "temperature": self.temperature, "pressure": self.pressure}


class Trajectory(NamedTuple):
    frames: list[tuple[int, Atoms]]  # each with its step, and ready for the labeller
    end: Atoms | None  # with momenta
    explosion: str | None


def plan_runs(structures: Sequence[Atoms], config: LearnConfig) -> list[MdRun]:
    """Combines structures, temperatures and pressures. No pressure acts where there is vacuum."""
    is_bulk = [without_false_periods(atoms).pbc.all() for atoms in structures]
    if config.pressures and not any(is_bulk):
        raise InputError("--pressure needs a structure without vacuum. Leave it out.")
    conditions = [
        (atoms, temperature, pressure)
        for atoms, has_pressure in zip(structures, is_bulk, strict=True)
        for temperature in config.temperatures
        for pressure in (config.pressures if has_pressure else []) or [None]  # type: ignore[list-item]
    ]
    count = config.md_runs or max(len(conditions), FEWEST_MD_RUNS)
    if count < len(conditions):
        raise InputError(
            f"--md_runs is {count}, but the structures, temperatures and pressures make "
            f"{len(conditions)} combinations. Raise it, or leave it out."
        )
    repeated = enumerate(itertools.islice(itertools.cycle(conditions), count))
    return [MdRun(*own, copy=index // len(conditions)) for index, own in repeated]


def read_for_learning(path: Path) -> Potential:
    """A model that has forgotten some elements may explore with them, since it learns them anew."""
    model = read_model(path)
    known = model.record.types or model.record.known_elements
    model.record = dataclasses.replace(model.record, known_elements=known, served_elements=())
    return model


def check_elements(
    structures: Sequence[Atoms], models: Iterable[Potential], config: LearnConfig
) -> None:
    doubts = Doubts(config.accept)
    for model, atoms in itertools.product(models, structures):
        require_known_elements(model, atoms.numbers, atoms.info["name"], doubts)


def explore(
    session: Session,
    models: Sequence[NamedModel],
    runs: Sequence[MdRun],
    ends: dict[str, Atoms],
    config: LearnConfig,
    round_number: int,
) -> list[Trajectory]:
    """Gives the root each run's trajectory. Members take turns, to save time. Collective."""
    world, device = session.world, session.device_for(config)
    structures, members = [run.structure for run in runs], [own.model for own in models]
    world.on_root(lambda: check_elements(structures, members, config))
    wanted = CANDIDATES_PER_LABEL * config.labels_per_round
    interval = min(max(len(runs) * config.md_steps // wanted, 1), LONGEST_SAMPLING_INTERVAL)
    interval = min(interval, config.md_steps)

    def after_step() -> None:
        session.stop.raise_if_signalled()
        progress.advance()

    def trajectory_of(index: int) -> Trajectory:
        run, model = runs[index], members[(index + round_number) % len(members)]
        calculator = Calculator.for_models([model], device, config, config.accept)
        random = np.random.RandomState([config.seed, round_number, index, 6])
        atoms = ready_to_move(ends.get(run.key), run, calculator, random)
        return simulate(atoms, run, config, interval, random, after_step)

    total = len(runs[world.rank :: world.size]) * config.md_steps
    with ProgressBar("Dynamics", "steps", is_shown=world.is_root, total=total) as progress:
        return world.map(trajectory_of, range(len(runs)))


def simulate(
    atoms: Atoms,
    run: MdRun,
    config: LearnConfig,
    interval: int,
    random: np.random.RandomState,
    after_step: Callable[[], None] = lambda: None,
) -> Trajectory:
    """Langevin dynamics, which keeps a frame every `interval` steps."""
    time_step, frames = config.time_step or dynamics.time_step_for(atoms), []

    def sample_and_couple(step: int) -> None:
        guards.require_forces_below(atoms, LARGEST_FORCE)
        guards.require_temperature_near(atoms, run.temperature, LARGEST_RISE)
        if run.pressure is not None:
            guards.require_volume_near(atoms, run.structure.cell.volume)
        if step % interval == 0:
            frames.append((step, for_the_labeller(atoms)))
        if run.pressure is not None:
            dynamics.apply_barostat(atoms, run.pressure, time_step)
        dynamics.apply_thermostat(atoms, run.temperature, time_step, random)
        after_step()

    try:
        dynamics.run_dynamics(atoms, time_step, config.md_steps, sample_and_couple)
    except guards.SimulationFailed as failure:
        return Trajectory(frames, None, str(failure))
    end = atoms.copy()
    end.set_constraint()
    end.info = {"md_run": run.key}
    return Trajectory(frames, end, None)


def ready_to_move(
    end: Atoms | None, run: MdRun, calculator: AseCalculator, random: np.random.RandomState
) -> Atoms:
    atoms, is_fixed = run.structure.copy(), ~run.structure.arrays[FREE]
    if end is not None:
        atoms.cell, atoms.positions = end.cell, end.positions
    for axis in np.flatnonzero(is_fixed.any(axis=0)):
        fixed = FixCartesian(np.flatnonzero(is_fixed[:, axis]), np.arange(3) == axis)
        atoms.constraints.append(fixed)
    if end is None:
        dynamics.apply_thermostat(atoms, run.temperature, math.inf, random)
    else:
        atoms.set_momenta(end.get_momenta())
    atoms.calc = calculator
    return atoms
