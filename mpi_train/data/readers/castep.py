"""CASTEP's .castep files. ASE's reader takes only the last run, and omits dispersion's energy."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols

from mpi_train.data.readers.castep_steps import Step, Table, steps_of
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, Report, quoted
from mpi_train.data.readers.sanity import mask_fixed_atoms
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import unit_factor
from mpi_train.data.readers.values import check_row_count, element_of_kind, number_of, table_of
from mpi_train.records import LABELS, Floats, Frame, Origin

_FIXED = "(cons'd)"
_UNCONVERGED = "step whose SCF did not converge (raise max_scf_cycles)"
_UNPLACED = "step whose geometry or energy CASTEP does not print (give its .md or .geom file)"


def read_castep(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, steps, index = str(path), labeller.report, list[Step](), 0
    try:
        with closing(Lines(path)) as lines:
            steps.extend(steps_of(lines))
    except Fault as fault:
        report.reject(Origin(name, len(steps)), fault)
    for step, following in zip(steps, [*steps[1:], None], strict=False):
        # A finished run's result is given without labels, if its geometry is in doubt.
        is_result = step.run is steps[-1].run and step.run.is_done
        is_result &= following is None or following.has_usual_mark
        if not (step.energy and step.cell and step.sites and (step.is_placed or is_result)):
            report.leave_out(name, _UNPLACED)
            continue
        origin, index = Origin(name, index, step.line), index + 1
        with report.rejecting(origin):
            yield _frame(step, origin, labeller)
    if not any(step.energy for step in steps):
        raise Fault(CUT_OFF, "the file has no energy. Check that CASTEP has finished.")
    if not steps[-1].run.is_done:
        report.warn(name, "the last run was stopped or is still going, or the file is cut off.")


def _frame(step: Step, origin: Origin, labeller: Labeller) -> Frame:
    assert step.cell and step.sites
    report, run = labeller.report, step.run
    cell = _numbers(step.cell, slice(0, 3), 3, "length")
    numbers = np.array([_element(row[1]) for row in step.sites.rows])
    positions = _numbers(step.sites, slice(3, 6), len(numbers), None) @ cell
    frame = Frame(numbers, positions, cell, np.ones(3, dtype=bool), origin)
    _read_labels(frame, step, report)
    if step.has_failed or not step.is_placed:
        report.discard(frame, _UNCONVERGED if step.has_failed else _UNPLACED)
    labeller.label_fixed(frame, {label: label for label in LABELS})
    potentials = {
        f"the pseudopotential of {chemical_symbols[number]}": potential
        for kind, potential in run.potentials.items()
        if (number := _element(kind)) in numbers
    }
    labeller.levels.assign(frame, run.settings | potentials)
    labeller.levels.note_state(frame, "charge", number_of(run.charge, "the net charge"))
    columns = _populations(step.populations, len(numbers))
    if "magmoms" in columns:
        labeller.levels.note_moments(frame, columns["magmoms"])
    if labeller.keep_extras:
        frame.arrays = columns
    return frame


def _read_labels(frame: Frame, step: Step, report: Report) -> None:
    assert step.energy
    with report.reading(frame, "energy"):
        frame.energy = float(_numbers(step.energy, slice(0, 1), 1, "energy")[0, 0])
    if forces := step.forces:
        with report.reading(frame, "forces"):
            rows = [[word.removesuffix(_FIXED) for word in row] for row in forces.rows]
            frame.forces = _numbers(
                forces._replace(rows=rows), slice(-4, -1), len(frame.numbers), "forces"
            )
            is_free = [[_FIXED not in word for word in row[-4:-1]] for row in forces.rows]
            mask_fixed_atoms(frame, np.array(is_free))
    if step.stress:
        with report.reading(frame, "stress"):
            frame.stress = _numbers(step.stress, slice(2, 5), 3, "stress")


def _numbers(table: Table, columns: slice, count: int, quantity: str | None) -> Floats:
    """[count, columns], in our units."""
    what = f"the table of the {quantity or 'positions'}"
    check_row_count(table.rows, count, what, table.line)
    factor = unit_factor(quantity, table.unit) if quantity else 1.0
    if factor is None:
        mend = "Leave CASTEP's output units at their defaults."
        raise Fault(None, f"{what} has the unknown unit {quoted(table.unit)}. {mend}", table.line)
    texts = [" ".join(row[columns]) for row in table.rows]
    return table_of(texts, columns.stop - columns.start, what, table.line) * factor


def _element(kind: str) -> int:
    return element_of_kind(kind.partition(":")[0], "the .cell file")


def _populations(table: Table | None, atoms: int) -> dict[str, Floats]:
    """Mulliken's charges and moments, as the columns that a prediction passes on."""
    if table is None:
        return {}
    names = ["charges", "magmoms"] if table.unit == "spin" else ["charges"]
    rows = [row[-len(names) :] for row in table.rows if row[1].isdigit()]
    is_whole = len(rows) == atoms and all(re.fullmatch(r"-?\d+\.\d+", w) for r in rows for w in r)
    return dict(zip(names, np.array(rows, float).T, strict=True)) if is_whole else {}
