"""CP2K's single points, from its main output."""

from collections.abc import Iterator
from pathlib import Path

from mpi_train.data.readers import cp2k_files
from mpi_train.data.readers.cp2k_cells import exact_cell
from mpi_train.data.readers.cp2k_header import SINGLE_POINTS, periodic_directions
from mpi_train.data.readers.cp2k_input import Cp2kInput
from mpi_train.data.readers.cp2k_labels import UNCONVERGED, StepLabeller
from mpi_train.data.readers.cp2k_log import LoggedRun, logged_runs, tables_in
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, Report
from mpi_train.records import Frame, Origin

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


def single_points(path: Path, runs: list[LoggedRun], labeller: Labeller) -> Iterator[Frame]:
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
            frame = _structure(run, origin, own)
            if step:
                steps = StepLabeller(run.header, own, labeller)
                steps.set_printed(frame, step)
                steps.finish(frame, step)
            else:
                report.discard(frame, UNCONVERGED)
                labeller.label_fixed(frame, {})
            yield frame


def _structure(run: LoggedRun, origin: Origin, stated: Cp2kInput) -> Frame:
    printed, atoms = run.header.cell, run.header.atoms
    if not printed or not atoms:
        raise Fault(
            "incomplete step",
            "CP2K's output lacks the cell or the atomic coordinates. Run it with PRINT_LEVEL"
            " MEDIUM, or convert its input and output to extended XYZ.",
        )
    pbc = periodic_directions(run.header.periodicity or "XYZ")
    return Frame(atoms.numbers, atoms.positions, exact_cell(printed, stated.cell()), pbc, origin)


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
        for step, table in zip(lacking, tables[-len(lacking) :], strict=True):
            step.tables[label] = table
