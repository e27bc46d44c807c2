"""What an ABACUS log says, in the layouts from version 2.2 to those after 3.10."""

import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase.units import Bohr, Rydberg

from mpi_train.data.readers.abacus_files import Structure, vectors_of
from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import stress_of_kbar
from mpi_train.data.readers.values import check_atom_count, count_of, number_of, numbers_of
from mpi_train.records import Floats

# How a line starts that states something of the whole run. The value follows.
_FACTS = {
    "kind": r"atom label *=",
    "count": r"number of atoms? for this type *=",
    "lattice_constant": r"lattice constant \(Bohr\) *=",
    "pseudopotential": r"(?:read in )?pseudopotential file (?:is|=)",
    "valence": r"valence electrons *=",
    "functional": r"exchange-correlation functional *=",
    "chosen_functional": r"XC functional updated to *:",
    "solver": r"The esolver type has been set to *:|#ENERGY SOLVER#",
    "electrons": r"(?:autoset (?:the )?number of electrons|nelec now):? *=",
}
_EVENTS = {
    "start": r"READING UNITCELL INFORMATION",
    "coordinates": r"(?:DIRECT|CARTESIAN) COORDINATES(?: \( UNIT = *(?P<unit>\S+) Bohr|$)",
    "cell": r"(?-i:Lattice vectors: \(Cartesian)",
    "cell_step": r"Lattice relaxation is not converged",
    "md_step": r"STEP OF MOLECULAR DYNAMICS(?P<space> ?): *(?P<number>\d{1,12})",
    "term": r"E_(?:entropy|vdwD\d|efield|gatefield|sol_el|DeePKS)\b",
    "moment": r"total magnetism \(Bohr mag/cell\)\s*=?",
    "energy": r"final etot is|#TOTAL ENERGY#",
    "failure": r"(?:!+ ?)?(?:convergence has not been achieved|SCF IS NOT CONVERGED)",
    "forces": r"#?TOTAL-FORCE \((?P<force_unit>eV/Angstrom|Ry/Bohr)\)",
    "stress": r"#?TOTAL-STRESS \(kbar\)",
    "bands": r"NONSELF-CONSISTENT",
    "end": r"!FINAL_ETOT_IS|Finish Time",
}
_LINE = re.compile("|".join(f"(?P<{name}>{s})" for name, s in (_FACTS | _EVENTS).items()), re.I)
_DECORATION = re.compile(r"[-><]{10}|[Aa]toms? +(?:x|Force_x) ")
_MOST_DECORATION = 4  # lines between a table's title and its rows


@dataclass
class Step:
    energy: float | None  # eV, the free energy. None if the SCF loop did not converge.
    structure: Structure | None  # None if the log has not printed it anew
    moment: float = 0.0  # μB, the size of the cell's total
    forces: Floats | None = None  # [atoms, 3], eV/Å
    stress: Floats | None = None  # [3, 3], eV/Å³
    damage: Fault | None = None


@dataclass
class Run:
    """One start of ABACUS. A restarted MD appends another to the log."""

    facts: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # of _FACTS
    terms: set[str] = field(default_factory=set)  # of the energy, such as E_vdwD2
    kinds: tuple[str, ...] = ()  # [atoms]
    steps: list[Step] = field(default_factory=list)
    first_number: int | None = None  # of an MD's first step, as MD_dump counts
    is_self_consistent: bool = True
    has_ended: bool = False


def read_log(log: Path, kinds: tuple[str, ...]) -> list[Run]:
    """`kinds` are those of STRU, for a log that has been trimmed of its header."""
    with Lines(log) as lines:
        parser = _Parser(lines, kinds)
        for text, line in lines:
            if (match := _LINE.match(text)) and line != lines.unfinished_line:
                try:
                    parser.note(match, line)
                except Fault as fault:
                    if fault.reason != CUT_OFF:  # what came before a kill is sound
                        raise
    return [run for run in parser.runs if run.steps or not run.is_self_consistent]


class _Parser:
    def __init__(self, lines: Lines, kinds: tuple[str, ...]) -> None:
        self.runs = [Run(kinds=kinds)]
        self._lines = lines
        self._scale = Bohr  # Å, the lattice constant
        self._cell: Floats | None = None  # in lattice constants
        self._sites: Floats | None = None  # of the coming step: fractions, or in lattice constants
        self._is_direct = False
        self._moment = ""  # one number or three, of the latest SCF iteration

    def note(self, match: re.Match[str], line: int) -> None:
        name, run = match.lastgroup or "", self.runs[-1]
        value = next(iter(match.string[match.end() :].split()), "")
        if name in _FACTS:
            run.facts[name].append(value)
        if name == "start":
            self.runs.append(Run())
            self._cell = self._sites = None
        elif name == "lattice_constant":
            self._scale = Bohr * number_of(value, "the lattice constant", line)
        elif name == "count":
            self._add_atoms(0 if value == "0" else count_of(value, line), run, line)
        elif name == "coordinates" and run.kinds:
            self._read_sites(match["unit"], len(run.kinds), line)
        elif name == "cell":
            self._cell = vectors_of(self._rows(3), "the cell", line=line)
        elif name == "cell_step":
            self._carry_sites()
        elif name == "md_step" and run.first_number is None:
            # Version 2 numbers a step after its energy. Versions without the space count from 1.
            number = int(match["number"]) - max(0, len(run.steps) - 1)
            run.first_number = max(0, number - (not match["space"]))
        elif name == "term":
            run.terms.add(match[0])
        elif name == "moment":
            self._moment = match.string[match.end() :]
        elif name in ("energy", "failure"):
            self._add_step(value if name == "energy" else None, line)
        elif name in ("forces", "stress") and run.steps:
            self._read_label(match["force_unit"], run, line)
        elif name == "bands":
            run.is_self_consistent = False
        elif name == "end":
            run.has_ended = True

    def _add_atoms(self, atoms: int, run: Run, line: int) -> None:
        if run.steps or self._sites is not None:
            problem = "the log counts its atoms again after their positions."
            raise Fault("atom count", f"{problem} It is damaged: copy it again.", line)
        earlier = run.kinds if len(run.facts["count"]) > 1 else ()
        check_atom_count(max(1, len(earlier) + atoms), line)
        run.kinds = earlier + tuple(run.facts["kind"][-1:]) * atoms

    def _read_sites(self, unit: str | None, atoms: int, line: int) -> None:
        self._sites = vectors_of(self._rows(atoms), "the positions", 1, line)
        self._is_direct = unit is None
        if unit and not self.runs[-1].steps:  # it has more digits than the header's
            self._scale = Bohr * number_of(unit, "the lattice constant", line)

    def _carry_sites(self) -> None:
        """With relax_new 0, the cell changes after the positions are printed, and moves them."""
        if self._sites is not None and self._cell is not None and not self._is_direct:
            self._sites = self._sites @ np.linalg.pinv(self._cell)
            self._is_direct = True

    def _add_step(self, energy: str | None, line: int) -> None:
        run, step = self.runs[-1], Step(None, None)
        if self._sites is not None and self._cell is not None:
            sites = self._sites @ self._cell if self._is_direct else self._sites
            step.structure = Structure(run.kinds, self._scale * self._cell, self._scale * sites)
        with suppress(Fault):  # a run without spin has none
            step.moment = math.hypot(*numbers_of(self._moment, "the moment", (1, 3)))
        self._sites, self._moment = None, ""
        run.steps.append(step)
        try:
            step.energy = None if energy is None else number_of(energy, "the energy", line)
        except Fault as fault:
            step.energy, step.damage = np.nan, fault

    def _read_label(self, force_unit: str | None, run: Run, line: int) -> None:
        step = run.steps[-1]
        try:
            if not force_unit:
                step.stress = stress_of_kbar(vectors_of(self._rows(3), "the stress", line=line))
            elif run.kinds:
                rows = self._rows(len(run.kinds))
                for row, kind in zip(rows, run.kinds, strict=True):
                    if not row[0].startswith(kind):
                        problem = f"the forces have {quoted(' '.join(row))} for an atom of {kind}."
                        raise Fault("incomplete step", f"{problem} Copy the log again.", line)
                factor = Rydberg / Bohr if force_unit.lower() == "ry/bohr" else 1.0
                step.forces = factor * vectors_of(rows, "the forces", 1, line)
        except Fault as fault:
            if fault.reason != CUT_OFF:
                step.damage = fault

    def _rows(self, count: int) -> list[list[str]]:
        """The words of the table that follows."""
        texts, numbers = self._lines.peek(_MOST_DECORATION + count)
        first = 0
        while first < min(_MOST_DECORATION, len(texts)) and _DECORATION.match(texts[first]):
            first += 1
        if len(texts) < first + count or numbers[first + count - 1] == self._lines.unfinished_line:
            raise Fault(CUT_OFF, "the log ends inside a table.")
        return [text.split() for text in texts[first : first + count]]
