"""ABACUS runs. The log in OUT.* stands for the run, and outranks an INPUT or STRU beside it."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpi_train.data import limits
from mpi_train.data.readers import abacus_files as files
from mpi_train.data.readers.abacus_files import LOG_NAME, Snapshot, Structure
from mpi_train.data.readers.abacus_log import Run, Step, read_log
from mpi_train.data.readers.abacus_settings import Settings
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault, Report
from mpi_train.records import Frame, Origin

_CALCULATIONS = ("scf", "relax", "cell-relax", "md")
_SAME_FORCES = 1e-3  # eV/Å, between the log and MD_dump
_UNCONVERGED = "ABACUS step whose SCF loop did not converge"
_NOT_PRINTED = "ABACUS step whose positions were not written; out_stru 1 writes them"
_NOT_DUMPED = "ABACUS step that MD_dump lacks; md_dumpfreq 1 writes every step"
_NOT_LOGGED = "step of MD_dump whose energy is not in the log"
_STALE = "ABACUS step whose STRU_ION file is left from an earlier run, as this one had out_stru 0"
_NO_STRUCTURE = (
    "incomplete run",
    "this ABACUS log does not show its structure, so it needs the INPUT and STRU of its own run in"
    " the folder above. Restore them.",
)


class _Found(NamedTuple):
    """A step, joined with its structure."""

    run: int  # counted from 0
    step: Step
    structure: Structure
    objection: str | None = None  # why it is no label


def read_abacus(log: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, match = str(log), labeller.report, LOG_NAME.fullmatch(log.name)
    # With out_alllog, each process numbers its log.
    calculation, _, process = (match[1] if match else "").partition("_")
    if process.isdigit() and process != "1":
        return report.leave_out(name, "ABACUS log of a further process (out_alllog)")
    if match and calculation not in _CALCULATIONS:
        return report.leave_out(name, f"non-self-consistent ABACUS run (calculation {match[1]})")
    is_named = bool(match) and process in ("", "1")  # else it is a copy, to be read by itself
    calculation = calculation if is_named else ""
    _check_size(files.abacus_files(log) if is_named else [log])
    parameters = files.own_input(log, calculation) if is_named else {}
    stru = files.read_stru(files.stru_of(log)) if is_named else None
    given = stru.structure if stru else None
    runs = read_log(log, given.kinds if given else ())
    if not all(run.is_self_consistent for run in runs):
        return report.leave_out(name, "non-self-consistent ABACUS run (calculation nscf)")
    if not runs:
        problem = "the ABACUS run has no energy. Check that it has finished"
        raise Fault("no ionic step", f"{problem}, and that this is the running_*.log in OUT.*.")
    if not (runs[0].steps[0].structure or (parameters and given)):
        raise Fault(*_NO_STRUCTURE)
    _warn_of_gaps(log, runs[-1], parameters, report)
    settings = [Settings(run, parameters, stru) for run in runs]
    if calculation == "md" and log.with_name("MD_dump").is_file():
        steps = _dynamics(log, runs, report)
    elif calculation == "scf":
        steps = _single_point(runs, given)
    else:
        is_written = settings[0].is_on("out_stru") if parameters else None
        steps = _relaxation(log, runs, calculation, is_written, report)
    if failed := sum(step.energy is None for run in runs for step in run.steps):
        report.leave_out(name, _UNCONVERGED, failed)
    for index, found in enumerate(found for found in steps if found.step.energy is not None):
        frame = _frame(found, settings[found.run], Origin(name, index))
        if fault := found.step.damage:
            report.warn(frame.origin._replace(line=fault.line), f"left out: {fault}", name)
        damage = fault and f"bad frame ({fault.reason})"
        if reason := settings[found.run].why_no_label() or found.objection or damage:
            report.discard(frame, reason)
        settings[found.run].account_for(frame, found.structure.kinds, labeller)
        labeller.levels.note_moments(frame, np.array(found.step.moment))
        yield frame


def _check_size(paths: list[Path]) -> None:
    if sum(path.stat().st_size for path in paths) > limits.MAX_WHOLE_FILE:
        limit = limits.MAX_WHOLE_FILE // limits.MIB
        problem = f"the ABACUS run is larger than the limit of {limit} MiB."
        raise Fault(None, f"{problem} Convert it to deepmd/npy with dpdata.")


def _warn_of_gaps(log: Path, run: Run, parameters: dict[str, list[str]], report: Report) -> None:
    if run.facts["kind"] and not run.has_ended:
        report.warn(log, "the ABACUS run was stopped or is still going, or its log is cut off.")
    if not parameters and report.needs.labels:
        problem = "the INPUT of this ABACUS run is missing, or a later run has replaced it."
        report.warn(log, f"{problem} Its Hubbard U, charge and spin may go unchecked.")


def _single_point(runs: list[Run], given: Structure | None) -> Iterator[_Found]:
    """Each of them, if logs have been joined."""
    for place, run in enumerate(runs):
        shown = run.steps[0].structure
        # STRU has more digits, and atoms that are not wrapped. But it may be a later one.
        if given and given.kinds == run.kinds and (not shown or given.is_close_to(shown)):
            yield _Found(place, run.steps[-1], given)
        elif shown:
            yield _Found(place, run.steps[-1], shown)
        else:
            raise Fault(*_NO_STRUCTURE)


def _relaxation(
    log: Path, runs: list[Run], calculation: str, is_written: bool | None, report: Report
) -> Iterator[_Found]:
    """`is_written` is out_stru, if that is known. Only bfgs_trad does not log its positions."""
    for place, run in enumerate(runs):
        for index, step in enumerate(run.steps):
            structure, objection = step.structure, None
            if not structure and calculation.endswith("relax"):
                stru = files.read_stru(log.with_name(f"STRU_ION{index}_D"))
                if stru and stru.structure.kinds == run.kinds:
                    structure, objection = stru.structure, _STALE if is_written is False else None
            if step.energy is None:
                continue
            if not structure:
                is_md = run.first_number is not None
                report.leave_out(str(log), _NOT_DUMPED if is_md else _NOT_PRINTED)
            elif step is run.steps[-1] and _lacks_labels(step, run.steps[0]):
                report.leave_out(str(log), "last step, inside which the ABACUS log ends")
            else:
                yield _Found(place, step, structure, objection)


def _lacks_labels(step: Step, first: Step) -> bool:
    pairs = ((step.forces, first.forces), (step.stress, first.stress))
    return not step.damage and any(own is None and usual is not None for own, usual in pairs)


def _dynamics(log: Path, runs: list[Run], report: Report) -> Iterator[_Found]:
    """Joins by the step's number and forces. A restart repeats numbers, in both files."""
    steps = [(place, step) for place, run in enumerate(runs) for step in run.steps]
    numbers = ((run.first_number or 0) + index for run in runs for index in range(len(run.steps)))
    by_number = defaultdict(list)
    for position, number in enumerate(numbers):
        by_number[number].append(position)
    latest, unjoined = -1, sum(step.energy is not None for _, step in steps)
    for snapshot in files.read_dump(log.with_name("MD_dump")):
        if isinstance(snapshot, Fault):
            report.warn(log, f"left out: {snapshot}", topic=f"{log} MD_dump")
            continue
        later = (position for position in by_number[snapshot.number] if position > latest)
        position = next((at for at in later if _belong(snapshot, runs, *steps[at])), -1)
        if position < 0:
            if len(snapshot.structure.kinds) >= len(runs[0].kinds):  # else the file is cut off
                yield _Found(0, Step(np.nan, None), snapshot.structure, _NOT_LOGGED)
            continue
        latest, (place, step) = position, steps[position]
        unjoined -= step.energy is not None
        step.forces = snapshot.forces if step.forces is None else step.forces
        step.stress = snapshot.stress if step.stress is None else step.stress
        yield _Found(place, step, snapshot.structure)
    if unjoined:
        report.leave_out(str(log), _NOT_DUMPED, unjoined)


def _belong(snapshot: Snapshot, runs: list[Run], place: int, step: Step) -> bool:
    if runs[place].kinds != snapshot.structure.kinds:
        return False
    if snapshot.forces is None or step.forces is None:
        return True
    return bool(np.allclose(snapshot.forces, step.forces, rtol=1e-5, atol=_SAME_FORCES))


def _frame(found: _Found, settings: Settings, origin: Origin) -> Frame:
    kinds, cell, positions = found.structure
    numbers, step = settings.elements_of(kinds), found.step
    if not (is_real := numbers > 0).any():
        raise Fault("atom count", "the ABACUS run has only empty atoms. Remove it from the data.")
    forces = None if step.forces is None else step.forces[is_real]
    pbc = np.ones(3, dtype=bool)
    return Frame(
        numbers[is_real], positions[is_real], cell, pbc, origin, step.energy, forces, step.stress
    )
