"""The output of Quantum ESPRESSO's pw.x. ASE's reader fails on ordinary files."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from ase.units import create_units

from mpi_train.data.readers.espresso_settings import PULLED
from mpi_train.data.readers.espresso_steps import Step, Table, steps_of
from mpi_train.data.readers.labels import PLAIN_KEYS, Labeller
from mpi_train.data.readers.notes import CUT_OFF, ENDS_EARLY, Fault, Report, quoted
from mpi_train.data.readers.values import BAD_SHAPE, check_row_count, number_of, table_of
from mpi_train.records import Floats, Frame, Origin

_UNITS = create_units("2006")  # those of pw.x
_BOHR, _RYDBERG = _UNITS["Bohr"], _UNITS["Ry"]
_UNCONVERGED = "step whose SCF did not converge (raise electron_maxstep, or lower mixing_beta)"
_UNFINISHED = "step at which the run was stopped or the file is cut off"
_UNPLACED = (
    "step whose geometry pw.x does not print, as after restart_mode = 'restart' (append the output"
    " to that of the run before)"
)
_AXIS = re.compile(r"a\(\d\) = \((?P<xyz>.*)\)")
_SITE = re.compile(r"\S+ +(?P<name>\S+?) *tau\(.*?\) = \((?P<xyz>.*)\)")
_VECTOR = re.compile(r"(?P<xyz>.*)")
_POSITION = re.compile(r"(?P<name>\S+) +(?P<xyz>.*?)(?P<free>(?: +[01]){3})?$")
_FORCE = re.compile(r"atom *\S+ type *\d+ +force =(?P<xyz>.*(?:\.\d{8}|NaN|Infinity|\*))$")
_STRESS = re.compile(r"(?P<xyz>(?: *(?:-?\d+\.\d{8}|NaN|\*{13})){3})")
_MOMENT = re.compile(r"atom.* magn[:=] *(?P<moment>-?\d+\.\d+)")


def read_espresso_output(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, index = str(path), labeller.report, 0
    for step in steps_of(path):
        if not (step.is_solved or step.energy or step.forces):
            if step.is_begun:
                report.leave_out(name, _UNFINISHED)
            continue
        origin, index = Origin(name, index, step.line), index + 1
        with report.rejecting(origin):
            yield _frame(step, origin, labeller)
    if step.is_cut:
        why = f"pw.x failed with {quoted(step.run.error)}." if step.run.error else ENDS_EARLY
        if not index:
            raise Fault(CUT_OFF, f"the file has no whole step. {why} Repeat the run, or remove it.")
        report.warn(name, f"the closing lines are missing. {why}", topic="pw.x ends early")
    elif not index and not step.is_begun:
        report.leave_out(name, "run that computed nothing, as with nstep = 0")


def _frame(step: Step, origin: Origin, labeller: Labeller) -> Frame:
    report, settings = labeller.report, step.run.settings
    placed = _geometry_source(step)
    cell, positions, rows = _geometry(placed or step)
    kinds = settings.kinds_of([row["name"] for row in rows])
    numbers = np.array([kind.number for kind in kinds])
    frame = Frame(numbers, positions, cell, np.ones(3, dtype=bool), origin)
    _read_labels(frame, step, report)
    if reason := _why_no_label(frame, step) or (None if placed else _UNPLACED):
        report.discard(frame, reason)
    elif step.run.is_slab and frame.stress is not None:
        report.drop(frame, "stress", "which pw.x gives only in the plane (assume_isolated = 'esm')")
    labeller.label_fixed(frame, PLAIN_KEYS)
    moments = _moments(step)
    settings.account_for(frame, kinds, moments, labeller)
    if labeller.keep_extras:
        frame.arrays = _extras(moments, rows)
    return frame


def _geometry_source(step: Step) -> Step | None:
    """The step itself, or the end of the run that it continues, if the count of steps goes on."""
    if step.is_placed:
        return step
    last = step.previous
    if not last or last.forces or (last.is_cut and not last.is_begun):
        return None  # the geometry that it ended with is not printed, or not whole
    if last.positions and step.count == last.count + 1 > 1:
        runs = (last.run, step.run)
        before, now = ((r.alat, r.axes and r.axes[0], r.atoms, r.settings.species) for r in runs)
        return last if before == now else None
    return None


def _geometry(step: Step) -> tuple[Floats, Floats, list[re.Match[str]]]:
    """The cell [3, 3] and the positions [atoms, 3] in Å, and the rows of the positions."""
    run = step.run
    if not (run.atoms and run.alat and run.axes and run.sites):
        problem = "the run's header lacks its cell or its atoms."
        raise Fault("damaged header", f"{problem} Give the whole output of pw.x.")
    alat = number_of(run.alat, "celldm(1)") * _BOHR
    if step.cell and (stated := re.search(r"alat= *([^\s)]+)", step.cell[0][0])):
        alat = number_of(stated[1], "alat", step.cell[1][0]) * _BOHR

    def unit_of(table: Table | None) -> float:
        title = table[0][0].lower() if table else ""
        return _BOHR if "bohr" in title else 1.0 if "angstrom" in title else alat

    rows = _rows(step.cell or run.axes, _VECTOR if step.cell else _AXIS, 3, "the cell")
    cell = _vectors(rows, "the cell", step.line) * unit_of(step.cell)
    pattern, what = _POSITION if step.positions else _SITE, "the table of positions"
    rows = _rows(step.positions or run.sites, pattern, run.atoms, what)
    positions = _vectors(rows, what, step.line)
    if step.positions and "crystal" in step.positions[0][0]:
        return cell, positions @ cell, rows
    return cell, positions * unit_of(step.positions), rows


def _rows(table: Table, pattern: re.Pattern[str], count: int, what: str) -> list[re.Match[str]]:
    texts, numbers = table
    rows = [row for text in texts[1:] if (row := pattern.match(text))]
    check_row_count(rows, count, what, numbers[0])
    return rows


def _vectors(rows: list[re.Match[str]], what: str, line: int) -> Floats:
    """[rows, 3]. A wide negative number runs into the one before it."""
    return table_of([re.sub(r"(?<=\d)-", " -", row["xyz"]) for row in rows], 3, what, line)


def _read_labels(frame: Frame, step: Step, report: Report) -> None:
    if step.energy:
        with report.reading(frame, "energy"):
            # With smearing this is the free energy, whose gradient the forces are.
            frame.energy = number_of(step.energy, "the total energy", step.line) * _RYDBERG
    for label, table, pattern, count, factor in (
        ("forces", step.forces, _FORCE, step.run.atoms, _RYDBERG / _BOHR),
        ("stress", step.stress, _STRESS, 3, -_RYDBERG / _BOHR**3),
    ):
        if not table:
            continue
        with report.reading(frame, label):
            try:
                rows = _rows(table, pattern, count, f"the table of the {label}")
                setattr(frame, label, _vectors(rows, f"the {label}", table[1][0]) * factor)
            except Fault as fault:
                if not step.is_cut or fault.reason != BAD_SHAPE:
                    raise
                report.drop(frame, label, "whose table is cut off")


def _why_no_label(frame: Frame, step: Step) -> str | None:
    run, settings = step.run, step.run.settings
    if settings.bias:
        return settings.bias
    if step.has_failed or (step.energy and _misses_threshold(step)):
        return _UNCONVERGED
    if not step.energy or ((settings.is_hybrid or step.is_refining) and not step.is_refined):
        return _UNFINISHED
    if run.moves_atoms or settings.is_hybrid:
        # These runs do not list the terms of their energy. pw.x removes the net force of its own.
        net = np.zeros(3) if frame.forces is None else frame.forces.sum(axis=0)
        if settings.has_pulls or np.abs(net[: 2 if run.is_slab else 3]).max() > 1e-4 * run.atoms:
            return PULLED
    return None


def _misses_threshold(step: Step) -> bool:
    """With scf_must_converge = .false., pw.x reports convergence whatever it has reached."""
    if not step.accuracy or not step.threshold:
        return False
    rounding = 0.0 if "E" in step.accuracy else 5e-9  # and the threshold has only two digits
    limit = 1.1 * number_of(step.threshold, "conv_thr") + rounding
    return "*" in step.accuracy or number_of(step.accuracy, "the SCF's accuracy") > limit


def _moments(step: Step) -> Floats | None:
    """[atoms], μB, of a collinear run."""
    rows = list(filter(None, map(_MOMENT.match, step.moments[0] if step.moments else ())))
    return np.array([float(row["moment"]) for row in rows]) if len(rows) == step.run.atoms else None


def _extras(moments: Floats | None, rows: list[re.Match[str]]) -> dict[str, Floats]:
    """Columns that a prediction passes on."""
    extras = {} if moments is None else {"magmoms": moments}
    free = np.array([(row.groupdict().get("free") or "1 1 1").split() for row in rows]) == "1"
    if not free.all():
        extras["move_mask"] = free[:, 0] if (free == free[:, :1]).all() else free
    return extras
