"""Which of a .castep file's tables belong together, as the steps of its runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.text import Lines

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
    has_usual_mark: bool = False  # at its start: one of those by which ASE tells steps apart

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
    while (ahead := lines.peek(1)[0]) and is_row(ahead[0]):
        rows.append(ahead[0].split())
        lines.advance(1)
    return Table(rows, "spin" if "Spin" in words else unit, line)
