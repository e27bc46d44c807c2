"""CP2K's single points, from its main output."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpi_train.data.readers import cp2k_files
from mpi_train.data.readers.cp2k_cells import exact_cell
from mpi_train.data.readers.cp2k_header import SINGLE_POINTS, periodic_directions
from mpi_train.data.readers.cp2k_input import Cp2kInput
from mpi_train.data.readers.cp2k_labels import UNCONVERGED, StepLabeller
from mpi_train.data.readers.cp2k_log import LoggedRun, logged_runs, tables_in
from mpi_train.data.readers.cp2k_units import factor_of
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, Report
from mpi_train.records import Frame, Origin

VISIBLE_SHIFT = 2e-4  # Å. A cell that differs by less from release 0.2's is not worth a warning.
_WITH_TRAJECTORY = ("MD", "GEO_OPT", "CELL_OPT")


def read_cp2k_output(path: Path, labeller: Labeller) -> Iterator[Frame]:
    """A run that moves its atoms is read from its trajectory."""
    runs = logged_runs(path)
    for run in runs:
        if (run_type := run.header.run_type[:40]) not in SINGLE_POINTS and (
            run.evaluations or len(runs) == 1
        ):
            problem = f"this is CP2K's output of a run of the type {run_type}"
            if run_type in _WITH_TRAJECTORY:
                mend = "Put that file beside it, in FORMAT XYZ, and the input if that renames it."
                raise Fault(None, f"{problem}, whose positions are in PROJECT-pos-1.xyz. {mend}")
            mend = "Compute the structures with RUN_TYPE ENERGY_FORCE."
            raise Fault(None, f"{problem}, which is not read. {mend}")
    if not any(run.evaluations or not run.is_converged for run in runs):
        raise Fault(CUT_OFF, "CP2K's output has no energy. Check that the run has finished.")
    yield from single_points(path, runs, labeller)


def single_points(
    path: Path, runs: list[LoggedRun], labeller: Labeller, are_new: bool = False
) -> Iterator[Frame]:
    """`are_new` since release 0.2."""
    report, stated, index = labeller.report, cp2k_files.input_of(path), -1
    runs = [run for run in runs if run.header.run_type in SINGLE_POINTS]
    _join_tables(path, runs, stated, report)
    for run in runs:
        has_failed = not run.is_converged and run is runs[-1]  # CP2K aborts by default
        if not run.evaluations and not (has_failed and run.header.rows):
            cause = UNCONVERGED if has_failed else "CP2K run that stopped before its energy"
            report.leave_out(str(path), cause)
            continue
        step = next(iter(run.evaluations), None)
        index += 1
        origin = Origin(str(path), index, step.line if step else 0)
        if len(run.evaluations) > 1:
            reason = "CP2K step whose positions are not printed"
            report.leave_out(origin.path, reason, len(run.evaluations) - 1)
        with report.rejecting(origin):
            own = cp2k_files.input_of(path, run.header.input_name) if index else stated
            frame = _structure(run, origin, own, report)
            if are_new or not step or not _was_read_in_0_2(run):
                report.note_new_frame(frame)
            if step:
                steps = StepLabeller(run.header, own, labeller)
                steps.set_printed(frame, step)
                steps.finish(frame, step)
            else:
                report.discard(frame, UNCONVERGED)
                labeller.label_fixed(frame, {})
            _note_corrections(run, origin, report)
            yield frame


def _structure(run: LoggedRun, origin: Origin, stated: Cp2kInput, report: Report) -> Frame:
    printed, atoms = run.header.cell, run.header.atoms
    if not printed or not atoms:
        raise Fault(
            "incomplete step",
            "CP2K's output lacks the cell or the atomic coordinates. Run it with PRINT_LEVEL"
            " MEDIUM, or convert its input and output to extended XYZ.",
        )
    cell = exact_cell(printed, stated.cell())
    if np.abs(cell - printed.rounded).max() > VISIBLE_SHIFT:
        report.note_correction(origin, "CP2K's cell has more digits")
    pbc = periodic_directions(run.header.periodicity or "XYZ")
    return Frame(atoms.numbers, atoms.positions, cell, pbc, origin)


def _join_tables(path: Path, runs: list[LoggedRun], stated: Cp2kInput, report: Report) -> None:
    """Those that FILENAME sent elsewhere. Each run appends one, as it does to the output."""
    steps = [run.evaluations[0] for run in runs if run.evaluations]
    for label in ("forces", "stress"):
        lacking = [s for s in steps if label not in s.tables and s.run.run_type != "ENERGY"]
        if not lacking or not (file := cp2k_files.table_files(path, stated, label).get(0)):
            continue
        tables = tables_in(file)
        if len(tables) < len(lacking) or cp2k_files.is_shared(file, label, path):
            cause = f"{file.name} has the {label} of CP2K runs, but does not say of which."
            mend = "Give each run its own PROJECT or folder."
            report.doubt_training("unread_labels", path, cause, mend)
            continue
        report.note_correction(path, "CP2K's tables in files of their own are read")
        for step, table in zip(lacking, tables[-len(lacking) :], strict=True):
            step.tables[label] = table


def _was_read_in_0_2(run: LoggedRun) -> bool:
    units = run.header.length_unit.lower(), run.header.cell and run.header.cell.unit
    return units == ("angstrom", "angstrom")


def _note_corrections(run: LoggedRun, origin: Origin, report: Report) -> None:
    for step in run.evaluations[:1]:
        units = {"energy": step.energy_unit}
        if "forces" in step.tables:
            units["forces"] = step.tables["forces"].unit
        if any(factor_of(label, unit) != factor_of(label, "a.u.") for label, unit in units.items()):
            report.note_correction(origin, "CP2K's stated units are applied")
    if run.header.has_numerical_stress:
        report.note_correction(origin, "CP2K's strained copies are passed over")
