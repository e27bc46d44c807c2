"""CASTEP's .castep files. ASE's reader takes only the last run, and omits dispersion's energy."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from mpi_train.data.readers.labels import PLAIN_KEYS, Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, Report, quoted
from mpi_train.data.readers.sanity import mask_fixed_atoms
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import unit_factor
from mpi_train.data.readers.values import check_row_count, element_of_kind, number_of, table_of
from mpi_train.records import Floats, Frame, Origin

_LINE = re.compile(
    r"(?P<banner>\|.*(?:Welcome|Materials Studio).*CASTEP)"
    r"|(?P<end>Finalisation time)"
    r"|(?P<iteration>\w+: (?:starting|improving) iteration|Starting (?:MD|DMD|FIRE) iteration)"
    r"|(?P<summary>\w+ ?: Final Configuration)"
    r"|(?P<cutoff>Calculating total energy with cut-off)"
    r"|(?P<failure>.*SCF cycles performed but|.*electronic minimisation did not converge)"
    r"|(?P<mixture>x +Mixture )"
    r"|(?P<sites>x +Element +Atom +Fractional coordinates)"
    r"|Real Lattice ?\((?P<cell>.*?)\)"
    r"|(?:Final|Dispersion corrected final) (?:free )?energy[^=]*= *(?P<energy>.+)"
    r"|\*+ (?P<forces>(?:\w+ ){0,2}Forces) \*+$"
    r"|\*+ (?P<stress>(?:Symmetrised )?Stress Tensor) \*+$"
    r"|(?P<populations>Atomic Populations)"
    r"|(?P<potentials>Files used for pseudopotentials)"
    r"|(?P<setting>(?:type of calculation|using functional|SEDC with|net charge of system) +:.*)"
)
_SETTINGS = {"using functional": "the functional", "SEDC with": "the dispersion correction"}
_ROWS = {
    "cell": r"(?: *-?\d+\.\d+){6}$",
    "sites": r"x +\S+ +\d+ +\S+ +\S+ +\S+",
    "forces": r"\* +[A-Z]\S* +\d+ ",
    "stress": r"\* +[xyz] +-?\d",
    "populations": r"(?:[A-Z]\S* +\d+|\d* *dn:) ",
    "potentials": r"[A-Z][a-z]?(?::\S+)? +\S+$",
}
_LONGEST_HEADING = 6  # lines
_FIXED = "(cons'd)"
_UNCONVERGED = "step whose SCF did not converge (raise max_scf_cycles)"
_UNPLACED = "step whose geometry or energy CASTEP does not print (give its .md or .geom file)"


class Table(NamedTuple):
    rows: list[list[str]]
    unit: str
    line: int


@dataclass
class Run:
    settings: dict[str, str] = field(default_factory=lambda: {"the dispersion correction": "none"})
    potentials: dict[str, str] = field(default_factory=dict)  # by species
    charge: str = "0"
    prints_its_geometry: bool = True
    is_done: bool = False


@dataclass
class Step:
    run: Run
    line: int
    cell: Table | None = None
    sites: Table | None = None
    energy: Table | None = None
    forces: Table | None = None
    stress: Table | None = None
    populations: Table | None = None
    is_placed: bool = False  # whether `cell` and `sites` are its own
    has_failed: bool = False
    has_usual_mark: bool = False  # at its start: that of BFGS or of dynamics

    def following(self, line: int) -> "Step":
        """A cell or sites that do not change are not printed again."""
        return Step(self.run, line, self.cell, self.sites)


def steps_of(lines: Lines) -> Iterator[Step]:
    """Also those of which CASTEP prints too little, so that they can be counted."""
    step, is_begun, repeats_scf = Step(Run(), 1), False, False
    summary: Step | None = None  # what an optimization prints of its result
    for text, line in lines:
        if not (match := _LINE.match(text)):
            continue
        kind = match.lastgroup or ""
        is_another_scf = text.startswith("Final energy") and step.energy and not repeats_scf
        is_moved = kind in ("cell", "sites") and step.energy and not summary
        if kind in ("banner", "iteration") or is_another_scf or is_moved:
            if is_begun or step.energy:
                yield _completed(step, summary)
            step, summary = Step(Run(), line) if kind == "banner" else step.following(line), None
            step.has_usual_mark = "BFGS" in text or "Starting MD" in text
            is_begun = kind == "iteration"
        target = summary or step
        if kind == "energy":
            # The last is the one whose gradient the forces are: the free energy, with dispersion.
            value, unit = re.findall(r"^(.*?) *([A-Za-z][A-Za-z/]*)?$", match[kind])[0]
            step.energy, repeats_scf = Table([[value]], unit, line), False
        elif kind in ("cell", "sites"):
            setattr(target, kind, _table(lines, kind, line, match["cell"] or ""))
            target.is_placed = step.run.prints_its_geometry
        elif kind in ("forces", "stress", "populations"):
            first, table = getattr(target, kind), _table(lines, kind, line)
            # What is printed again at the end may be constrained or, after dynamics, negated.
            if first is None or (match["forces"] or "").startswith("Unconstrained"):
                setattr(target, kind, table)
        elif kind == "summary":
            summary = step.following(line)
        elif kind == "cutoff":  # a finite basis correction tries smaller ones first
            repeats_scf, step.has_failed = True, False
        elif kind == "failure":
            step.has_failed = True
        elif kind == "mixture":
            problem = "a site is shared by several elements (MIXTURE)."
            raise Fault("disordered", f"{problem} Give an ordered structure.", line)
        else:
            _describe(step.run, kind, text, lines)
    if is_begun or step.energy:
        yield _completed(step, summary)


def _describe(run: Run, kind: str, text: str, lines: Lines) -> None:
    name, _, value = (part.strip() for part in text.partition(":"))
    if kind == "end":
        run.is_done = True
    elif kind == "potentials":
        run.potentials = {row[0]: row[1] for row in _table(lines, kind, 0).rows}
    elif name == "type of calculation":
        run.prints_its_geometry = value != "transition state search"
    elif name == "net charge of system":
        run.charge = value
    elif name in _SETTINGS:
        # Newer versions name the authors of the same LDA.
        run.settings[_SETTINGS[name]] = value.removeprefix("Perdew-Zunger ")[:60]


def _completed(step: Step, summary: Step | None) -> Step:
    """An optimization may end at an earlier step than its last."""
    if summary is None:
        return step
    pairs = ((step.cell, summary.cell), (step.sites, summary.sites))
    if all(own and final and own.rows == final.rows for own, final in pairs):
        step.forces, step.stress = summary.forces or step.forces, summary.stress or step.stress
        step.populations = summary.populations
    return step


def _table(lines: Lines, kind: str, line: int, unit: str = "") -> Table:
    is_row, rows = re.compile(_ROWS[kind]).match, list[list[str]]()
    heading = lines.peek(1 if kind == "potentials" else _LONGEST_HEADING)[0]
    start = next((index for index, text in enumerate(heading) if is_row(text)), 0)
    words = " ".join(heading[:start])
    if stated := re.search(r"components \((.*?)\)", words):
        unit = stated[1]
    lines.advance(start)
    while is_row(text := lines.ahead):
        rows.append(text.split())
        lines.advance(1)
    return Table(rows, "spin" if "Spin" in words else unit, line)


def read_castep(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, steps, index = str(path), labeller.report, list[Step](), 0
    try:
        with Lines(path) as lines:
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
    labeller.label_fixed(frame, PLAIN_KEYS)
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
