"""Teacher and student side by side: their speed, their errors, and the student's hot run."""

import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from ase import Atoms

from mpi_train.calculator import Calculator
from mpi_train.config.distill import DistillConfig
from mpi_train.data.dataset import Subset
from mpi_train.inference.prediction import NamedModel, predict
from mpi_train.liveness import note_advance
from mpi_train.model.potential import parameters_of
from mpi_train.records import Frame
from mpi_train.report.figures import SET_NAMES
from mpi_train.session import Session
from mpi_train.simulation.dynamics import (
    apply_thermostat,
    run_dynamics,
    thermal_momenta,
    time_step_for,
)
from mpi_train.simulation.guards import SimulationFailed, require_temperature_near
from mpi_train.tables import ERROR_UNITS, Row, format_table
from mpi_train.workflows.distill.folder import Record
from mpi_train.workflows.distill.given_data import GivenData, frames_of, repeated

TIMED_ATOMS, TIMED_CALLS = 400, 5  # the fewest atoms, where the structure can be repeated
HOT_ATOMS, MOST_HOT_STEPS = 100, 1000
HOT_RISE = 5000.0  # K; a molecule's temperature swings widely
LARGEST_EXCESS = 1.25  # of the student's force error over the teacher's, without a warning
LARGEST_DEVIATION = 0.25  # likewise, of its force RMSE against the teacher over the forces' RMS
Models = dict[str, Sequence[NamedModel]]  # "teacher" and "student"


def compare(
    session: Session, models: Models, data: GivenData, config: DistillConfig, record: Record
) -> Row:
    """Each model's errors by set, in eV/atom, eV/Å and GPa, and seconds per call. Collective."""
    world, device = session.world, session.device_for(config)

    def until_a_signal(subset: Subset) -> Iterator[Frame]:
        for frame in frames_of(subset):
            session.stop.raise_if_signalled()
            yield frame

    def errors(own: Sequence[NamedModel], subset: Subset) -> dict[str, float]:
        frames = until_a_signal(subset)
        return predict(world, device, own, frames, config, lambda _: None, lambda _: None).errors()

    rows = {
        role: {
            "parameters": sum(part.numel() for _, model in own for part in parameters_of(model)),
            "errors": {name: errors(own, subset) for name, subset in data.labelled.items()},
        }
        for role, own in models.items()
    }
    # Other work on the host does not count in CPU time. Threads and cards have no such clock.
    uses_cpu_time = not device.is_accelerator and torch.get_num_threads() == 1
    typical = _typical_structure(data.varied)
    atoms = repeated(typical, TIMED_ATOMS)

    def run_on_root() -> tuple[dict[str, float], Row]:
        calculators = {
            role: Calculator.for_models([model for _, model in own], device, config, config.accept)
            for role, own in models.items()
        }
        seconds = _time_calls(session, calculators, atoms, uses_cpu_time)
        return seconds, _hot_run(session, calculators["student"], typical, record)

    seconds, hot_run = world.from_root(run_on_root)
    return {
        "models": {role: row | {"seconds": seconds[role]} for role, row in rows.items()},
        "speed_up": seconds["teacher"] / seconds["student"],
        "hot_run": hot_run,
        "atoms": len(atoms),
        "device": device.describe(),
        "clock": "CPU time" if uses_cpu_time else "wall time",
    }


def comparison_text(comparison: Row) -> str:
    models = comparison["models"].values()
    rows = [
        [f"ms for {comparison['atoms']:,} atoms", *(f"{1e3 * m['seconds']:.1f}" for m in models)]
    ]
    for name, metrics in comparison["models"]["teacher"]["errors"].items():
        for letter, (label, factor) in ERROR_UNITS.items():
            if (key := f"mae_{letter}") in metrics:
                cells = (f"{factor * model['errors'][name][key]:.3f}" for model in models)
                rows.append([f"MAE on your {SET_NAMES[name]} labels: {label}", *cells])
    table = format_table(["", *comparison["models"]], rows)
    return f"The student is {comparison['speed_up']:.1f} times as fast as the teacher:\n{table}"


def against_teacher(findings: Row) -> Row:
    """The student's force error in eV/Å on held-out generated frames, from report.json."""
    found = findings.get("sets", {}).get("valid", {})
    if not found.get("force_rms"):
        return {}
    return {"rmse_f": found["errors"]["rmse_f"], "force_rms": found["force_rms"]}


def accuracy_warning(comparison: Row, are_drawn: bool) -> str | None:
    """Says so if the student is far off. `are_drawn` if it was judged on the training files."""
    finding = _excess_on_labels(comparison, are_drawn) or _deviation(comparison["against_teacher"])
    return finding and (
        f"{finding} For a closer student, raise --epochs, or start a new run with more "
        "--structures, --units or, for an M3GNet, --num_blocks."
    )


def _excess_on_labels(comparison: Row, are_drawn: bool) -> str | None:
    """By held-out labels, or else by the others: the student has seen only their variations."""
    teacher, student = (comparison["models"][role]["errors"] for role in ("teacher", "student"))
    scored = [name for name in ("test", "valid", "train") if "mae_f" in teacher.get(name, {})]
    for name in [name for name in scored if name != "train"] or scored:
        before, after = teacher[name]["mae_f"], student[name]["mae_f"]
        if not after <= LARGEST_EXCESS * before:
            finding = (
                f"On your {SET_NAMES[name]} labels, the student's force MAE is {1e3 * after:.1f} "
                f"meV/Å, and the teacher's {1e3 * before:.1f}."
            )
            if name == "train" or (name == "valid" and are_drawn):
                finding += (
                    " They are from --train_data_path, which flatters a teacher that was fitted "
                    "to it: --test_data_path gives a fairer figure."
                )
            return finding
    return None


def _deviation(found: Row) -> str | None:
    if not found or found["rmse_f"] <= LARGEST_DEVIATION * found["force_rms"]:
        return None
    return (
        f"On held-out generated structures, the student's forces are {1e3 * found['rmse_f']:.1f} "
        f"meV/Å off the teacher's, which is {found['rmse_f'] / found['force_rms']:.0%} of their "
        "RMS."
    )


def _typical_structure(varied: Subset) -> Atoms:
    """With the median number of neighbours, and periodic if any is."""
    data, rows = varied
    is_periodic = data.pbc[rows].any(axis=1)
    rows = rows[is_periodic] if is_periodic.any() else rows
    order = np.argsort(data.edge_count[rows] / data.atom_count[rows], kind="stable")
    (frame,) = frames_of(Subset(data, rows[order[[len(rows) // 2]]]))
    return Atoms(frame.numbers, frame.positions, cell=frame.cell, pbc=frame.pbc)


def _hot_run(session: Session, student: Calculator, typical: Atoms, record: Record) -> Row:
    """Langevin dynamics at the highest temperature of the generated structures."""
    atoms, random = repeated(typical, HOT_ATOMS), np.random.RandomState(record.seed)
    atoms.calc, kelvin, time_step = student, record.temperature, time_step_for(atoms)
    atoms.set_momenta(thermal_momenta(atoms, kelvin, random))
    steps = min(record.structures, MOST_HOT_STEPS)  # so that it stays a small part of the job

    def after_step(_: int) -> None:
        session.stop.raise_if_signalled()
        note_advance()
        require_temperature_near(atoms, kelvin, allowed_rise=HOT_RISE)
        apply_thermostat(atoms, kelvin, time_step, random)

    words = f"{1e-3 * steps * time_step:g} ps of {len(atoms)} atoms at {kelvin:g} K"
    try:
        run_dynamics(atoms, time_step, steps, after_step)
    except SimulationFailed as failure:
        advice = "Do not use it for dynamics as hot. Add such structures, or raise --structures."
        return {
            "passed": False,
            "message": f"The student failed a hot run, {words}. {failure} {advice}",
        }
    return {"passed": True, "message": f"The student passed a hot run, {words}."}


def _time_calls(
    session: Session, calculators: dict[str, Calculator], atoms: Atoms, uses_cpu_time: bool
) -> dict[str, float]:
    """The median of each model's calls from ASE. The models take turns, after a warm-up."""
    clock = time.process_time if uses_cpu_time else time.perf_counter
    seconds: dict[str, list[float]] = {role: [] for role in calculators}
    random = np.random.RandomState(0)
    for _ in range(1 + TIMED_CALLS):
        atoms.rattle(0.005, rng=random)
        for role, calculator in calculators.items():
            session.stop.raise_if_signalled()
            note_advance()
            start = clock()
            calculator.get_forces(atoms)
            seconds[role].append(clock() - start)
    resolution = 1e-6  # s; some hosts count CPU time in coarse ticks
    return {role: max(float(np.median(own[1:])), resolution) for role, own in seconds.items()}
