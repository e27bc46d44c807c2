"""Parsing CP2K's main output. dpdata's reader of MD stops at version 7, and keeps failed steps."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mpi_train.data.readers.cp2k_header import HEADER_MARKS, Cp2kRun, PrintedCell
from mpi_train.data.readers.cp2k_units import factor_of
from mpi_train.data.readers.notes import CUT_OFF, Fault
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import check_atom_count, number_of

_TABLE_MARKS = (
    r"(?:ATOMIC FORCES in|FORCES\| Atomic forces) \[(?P<forces>[^\]]+)\]",
    r"(?:STRESS TENSOR|STRESS\| \w+ stress tensor) \[(?P<stress>[^\]]+)\]",
)
_STEP_MARKS = (
    r"(?P<header>CP2K\| version string)",
    r"MODULE QUICKSTEP: +ATOMIC COORDINATES IN (?P<atoms>\w+)",
    r"(?P<converged>(?:\*\*\* |outer )SCF (?:run|loop) converged)",
    r"(?P<unconverged>.{0,60}SCF run NOT converged|outer SCF loop FAILED|Leaving inner SCF loop)",
    r"Total energy:\s+(?P<scf_energy>\S+)$",
    r"ENERGY\| Total FORCE_EVAL \( (?P<energy>\S+ \) energy [\[(][^\])]+)",
    r"(?:(?:MD|OPT)\| Step number|STEP NUMBER +=|-+ +Informations at step =)"
    r"\s+(?P<number>\d{1,12})",
    r"(?:(?:MD(?:_INI)?\| Potential|OPT\| Total) energy \[hartree\]"
    r"|(?:(?:INITIAL )?POTENTIAL ENERGY\[hartree\]|Total Energy) +=)\s+(?P<step_energy>\S+)",
    r"(?P<lengths>MD(?:_INI)?\| Cell lengths |(?:INITIAL )?CELL LNTHS)\[bohr\]",
    r"(?P<angles>MD\| Cell angles|CELL ANGLS)",
)
_TABLE_MARK = re.compile("|".join(_TABLE_MARKS))
_MARK = re.compile("|".join(_TABLE_MARKS + _STEP_MARKS + HEADER_MARKS))
_ROW = re.compile(r"(?:FORCES\|\s+)?\d+\s")
_STRAINED_COPIES = (19, 7)  # the energies of a NUMERICAL and of a DIAGONAL_NUMERICAL stress


class Table(NamedTuple):
    """Forces, or a stress that is positive when compressed."""

    rows: list[str]  # three numbers each
    unit: str
    is_numerical: bool = False


@dataclass(eq=False)
class Evaluation:
    """One energy with what follows it. Numbers stay text until they are used."""

    run: Cp2kRun
    line: int
    energy_text: str
    energy_unit: str
    program: str  # QS for Quickstep
    scf_energy: str  # Hartree, before anything that CP2K adds to it
    is_converged: bool
    cell: PrintedCell | None
    index: int = 0  # within its run
    number: int | None = None  # of the step of dynamics or optimization that it ends
    step_energy: str = ""  # Hartree, as that step's summary and the trajectory give it
    tables: dict[str, Table] = field(default_factory=dict)  # forces, stress
    cell_lengths: str = ""  # Bohr, of an MD step
    has_turned_cell: bool = False  # a flexible cell turns too, which is not printed

    @property
    def energy(self) -> float:
        """eV"""
        unit = factor_of("energy", self.energy_unit)
        return number_of(self.energy_text, "the energy", self.line) * unit


@dataclass
class LoggedRun:
    header: Cp2kRun = field(default_factory=Cp2kRun)
    evaluations: list[Evaluation] = field(default_factory=list)
    is_converged: bool = True  # its latest SCF run
    scf_energy: str = ""  # since the latest evaluation

    def add(self, description: str, text: str, line: int) -> None:
        program, _, unit = description.partition(" ) energy ")
        energy, earlier = text.split()[-1], self.evaluations
        if earlier and earlier[-1].energy_text == energy:
            self._drop_strained_copies()
        state = self.scf_energy, self.is_converged, self.header.cell, len(earlier)
        earlier.append(Evaluation(self.header, line, energy, unit[1:], program, *state))
        self.scf_energy = ""

    def _drop_strained_copies(self) -> None:
        """A numerical stress prints their energies first, and the structure's own twice."""
        for count in _STRAINED_COPIES:
            copies = self.evaluations[-count:]
            if len(copies) == count and not any(c.tables or c.step_energy for c in copies):
                self.scf_energy = copies[-1].scf_energy
                del self.evaluations[-count:]
                return


def logged_runs(path: Path) -> list[LoggedRun]:
    runs = [LoggedRun()]
    with Lines(path) as lines:
        for text, line in lines:
            if not (mark := _MARK.match(text)):
                continue
            name, run = str(mark.lastgroup), runs[-1]
            if name == "header":
                runs.append(LoggedRun())
            elif name in ("converged", "unconverged"):
                run.is_converged = name == "converged"
                if text.startswith("*** SCF run converged"):
                    run.scf_energy = ""
            elif name == "scf_energy":
                run.scf_energy = mark[name]
            elif name == "energy":
                if line == lines.unfinished_line:
                    raise Fault(CUT_OFF, f"{path.name} ends inside a line. Copy it again.", line)
                run.add(mark[name], text, line)
            elif name == "atoms":
                run.header.rows, run.header.length_unit = _rows(lines), mark[name]
            elif name not in ("forces", "stress", "number", "step_energy", "lengths", "angles"):
                run.header.note(name, mark[name], text)
            elif run.evaluations:
                _extend(run.evaluations[-1], mark, lines)
    return [run for run in runs if run.evaluations or run.header.run_type]


def tables_in(path: Path) -> list[Table]:
    """Of a file that FILENAME has sent the forces or the stress to."""
    with Lines(path) as lines:
        marks = (_TABLE_MARK.match(text) for text, _ in lines)
        return [_table(mark, lines) for mark in marks if mark]


def _extend(evaluation: Evaluation, mark: re.Match[str], lines: Lines) -> None:
    name = str(mark.lastgroup)
    if name in ("forces", "stress"):
        evaluation.tables[name] = _table(mark, lines)
    elif name == "number":
        evaluation.number = int(mark[name])
    elif name == "step_energy":
        evaluation.step_energy = mark[name]
    elif name == "lengths":
        evaluation.cell_lengths = " ".join(mark.string.split()[-3:])
        if "INI" in mark[name]:
            evaluation.run.first_lengths = evaluation.cell_lengths
    else:
        evaluation.has_turned_cell = True


def _table(mark: re.Match[str], lines: Lines) -> Table:
    if mark["stress"]:
        rows, numbers = lines.take(4, "the stress")
        if numbers[-1] == lines.unfinished_line and _is_cut(rows[-1], rows[-2]):
            raise Fault(CUT_OFF, "the file ends inside the stress. It is cut off: copy it again.")
        rows = [" ".join(row.split()[-3:]) for row in rows[1:]]
        return Table(rows, mark["stress"], "Numerical" in mark.string)
    columns = slice(2, 5) if mark.string.startswith("FORCES") else slice(3, 6)
    return Table([" ".join(row.split()[columns]) for row in _rows(lines)], mark["forces"])


def _is_cut(row: str, previous: str) -> bool:
    """For a last line without a line end. A column has as many decimals in each row."""
    own, whole = ((len(text.split()), len(text.rpartition(".")[2])) for text in (row, previous))
    return own != whole


def _rows(lines: Lines) -> list[str]:
    """The whole numbered lines under a table's heading."""
    lines.take(1, "a table")  # the names of the columns
    rows: list[str] = []
    while True:
        texts, numbers = lines.peek(1)
        if not texts or not _ROW.match(texts[0]):
            return rows
        if numbers[0] == lines.unfinished_line and (not rows or _is_cut(texts[0], rows[-1])):
            return rows
        rows.append(texts[0][:400])
        check_atom_count(len(rows))
        lines.advance(1)
