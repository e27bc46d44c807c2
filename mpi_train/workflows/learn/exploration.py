"""Dynamics on all ranks. A run goes on from round to round, and starts again if it explodes.

A run is whole on one rank and has random numbers of its own, so the rank count changes nothing.
"""

import hashlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.calculators.calculator import Calculator as AseCalculator
from ase.constraints import FixCartesian
from ase.md.verlet import VelocityVerlet

from mpi_train.calculator import Calculator
from mpi_train.config.accept import Doubts
from mpi_train.config.learn import FEWEST_MD_RUNS, LearnConfig
from mpi_train.errors import InputError
from mpi_train.files import torch_bytes, write_whole
from mpi_train.inference.prediction import NamedModel
from mpi_train.model.potential import Potential
from mpi_train.model.record import require_seen_elements
from mpi_train.progress_bar import ProgressBar
from mpi_train.session import Session
from mpi_train.simulation.relaxation import (
    LARGEST_VOLUME_FACTOR,
    NoValue,
    require_apart,
    require_finite,
)
from mpi_train.tables import Row
from mpi_train.workflows.learn.frames import FREE, for_the_labeller
from mpi_train.workflows.properties.dynamics import time_step_for
from mpi_train.workflows.properties.models import calculator_with, device_name
from mpi_train.workflows.properties.structures import structure_from

CANDIDATES_PER_LABEL = 8
LONGEST_SAMPLING_INTERVAL = 20  # steps; a rare event may be over after more
THERMOSTAT_TIME, BAROSTAT_TIME = 100.0, 200.0  # fs
TYPICAL_BULK_MODULUS = 100 * units.GPa  # it only sets how fast the volume follows
LARGEST_FORCE = 50.0  # eV/Å
LARGEST_HEATING, LARGEST_RISE = 5, 5000.0  # a factor, and K. An explosion exceeds both.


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
    """A pressure acts only on a structure without vacuum."""
    is_bulk = [structure_from("", atoms).kind == "crystal" for atoms in structures]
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


def require_known_elements(
    structures: Sequence[Atoms], models: Iterable[Potential], config: LearnConfig
) -> None:
    doubts = Doubts(config.accept)
    for model in models:
        for atoms in structures:
            if atoms.numbers.max() > model.shape.max_z:
                heaviest = atoms.symbols[int(atoms.numbers.argmax())]
                raise InputError(f"{atoms.info['name']}: {heaviest} is beyond the model's table.")
            require_seen_elements(model.record, atoms.numbers, atoms.info["name"], doubts)


def explore(
    session: Session,
    models: Sequence[NamedModel],
    runs: Sequence[MdRun],
    ends: dict[str, Atoms],
    config: LearnConfig,
    round_number: int,
) -> list[Trajectory]:
    """Collective. One per run, on the root. Members take turns, as all would cost several times."""
    world, device = session.world, device_name(session.device_for(config))
    structures, members = [run.structure for run in runs], [own.model for own in models]
    world.on_root(lambda: require_known_elements(structures, members, config))
    wanted = CANDIDATES_PER_LABEL * config.labels_per_round
    interval = min(max(len(runs) * config.md_steps // wanted, 1), LONGEST_SAMPLING_INTERVAL)
    interval = min(interval, config.md_steps)
    own = range(world.rank, len(runs), world.size)

    def calculator_for(index: int) -> Calculator:
        model = members[(index + round_number) % len(members)]
        with tempfile.TemporaryDirectory(prefix="mpi_train-") as folder:
            write_whole(path := Path(folder, "model.pth"), torch_bytes(model.as_checkpoint()))
            return calculator_with(path, device, config)

    def work() -> dict[int, Trajectory]:
        found, total = {}, len(own) * config.md_steps
        with ProgressBar("Dynamics", "steps", is_shown=world.is_root, total=total) as progress:

            def after_step() -> None:
                session.stop.raise_if_signalled()
                progress.advance()

            for index in own:
                run = runs[index]
                random = np.random.RandomState([config.seed, round_number, index, 6])
                atoms = ready_to_move(ends.get(run.key), run, calculator_for(index), random)
                found[index] = simulate(atoms, run, config, interval, random, after_step)
        return found

    by_run = {index: one for part in world.gather(world.each(work)) for index, one in part.items()}
    return [by_run[index] for index in sorted(by_run)]


def simulate(
    atoms: Atoms,
    run: MdRun,
    config: LearnConfig,
    interval: int,
    random: np.random.RandomState,
    after_step: Callable[[], None] = lambda: None,
) -> Trajectory:
    """ASE's own thermostats draw their numbers over MPI, and would wait for the other ranks."""
    time_step = config.time_step or time_step_for(atoms)
    dynamics, frames = VelocityVerlet(atoms, time_step * units.fs), []
    kept = np.exp(-time_step / THERMOSTAT_TIME)
    for step in range(1, config.md_steps + 1):
        try:
            dynamics.step()
            _require_intact(atoms, run)
            if step % interval == 0:
                frames.append((step, for_the_labeller(atoms)))
            if run.pressure is not None:
                _follow_pressure(atoms, run.pressure, time_step)
            _mix_momenta(atoms, run.temperature, kept, random)
        except (NoValue, InputError) as error:  # the latter from the neighbour search
            reason = error if isinstance(error, NoValue) else "Atoms overlapped or flew apart."
            return Trajectory(frames, None, f"After {step * time_step:g} fs: {reason}")
        after_step()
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
        _mix_momenta(atoms, run.temperature, 0.0, random)
    else:
        atoms.set_momenta(end.get_momenta())
    atoms.calc = calculator
    return atoms


def _mix_momenta(
    atoms: Atoms, temperature: float, kept: float, random: np.random.RandomState
) -> None:
    """Langevin's friction and noise, exactly, over the time in which `kept` of a momentum stays."""
    masses = atoms.get_masses()[:, None]
    noise = np.sqrt((1 - kept**2) * masses * units.kB * temperature)
    momenta = kept * atoms.get_momenta() + noise * random.standard_normal((len(atoms), 3))
    if not atoms.constraints:
        momenta -= masses * momenta.sum(axis=0) / masses.sum()
    atoms.set_momenta(momenta)


def _follow_pressure(atoms: Atoms, pressure: float, time_step: float) -> None:
    """Berendsen's scaling. It is too slight to be worth computing the forces again."""
    excess = -atoms.get_stress(include_ideal_gas=True)[:3].mean() - pressure * units.GPa
    strain = np.clip(excess / TYPICAL_BULK_MODULUS * time_step / BAROSTAT_TIME / 3, -1e-3, 1e-3)
    atoms.set_cell(atoms.cell * (1 + strain), scale_atoms=True)
    atoms.calc.atoms = atoms.copy()


def _require_intact(atoms: Atoms, run: MdRun) -> None:
    require_finite(atoms)
    require_apart(atoms)
    if (force := np.linalg.norm(atoms.get_forces(), axis=1).max()) > LARGEST_FORCE:
        raise NoValue(f"A force had risen to {force:.0f} eV/Å.")
    hottest = max(LARGEST_HEATING * run.temperature, run.temperature + LARGEST_RISE)
    if (temperature := atoms.get_temperature()) > hottest:
        raise NoValue(f"The temperature had risen to {temperature:.0f} K.")
    if run.pressure is not None:
        factor = atoms.cell.volume / run.structure.cell.volume
        if max(factor, 1 / factor) > LARGEST_VOLUME_FACTOR:
            raise NoValue(f"The cell had reached {factor:.2g} times its volume.")
