"""CP2K's main output. dpdata's reader of MD stops at version 7, and keeps unconverged steps."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ase.units import Bohr, Hartree

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, Report
from mpi_train.data.readers.stress import NOT_A_NUMBER, is_filler
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import unit_factor
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    check_atom_count,
    elements_of,
    number_of,
    table_of,
)
from mpi_train.records import Flags, Floats, Frame, Origin

CP2K_KEYS = {"energy": "E", "forces": "forces", "stress": "stress"}
UNCONVERGED = "CP2K step whose SCF run did not converge"
SINGLE_POINTS = ("ENERGY", "ENERGY_FORCE", "NONE", "")
_MARK = re.compile(
    r"(?P<header>CP2K\| version string)"
    r"|GLOBAL\| Run type\s+(?P<run_type>\S+)"
    r"|CELL\| Vector (?P<vector>[abc]) \[angstrom\]:"
    r"|(?:CELL|POISSON)\| Periodicity\s+(?P<periodicity>\w+)"
    r"|DFT\| (?P<state>Charge|Multiplicity)\s"
    r"|FUNCTIONAL\| (?P<functional>[\w-]+):$"
    r"|vdW POTENTIAL\|\s+(?P<dispersion>DFT-?D\d)"
    r"|\d+\. Atomic kind:\s+(?P<kind>[A-Za-z]+)"
    r"|(?:Orbital Basis Set|\w* ?Potential information for)\s+(?P<basis>\S+)$"
    r"|(?P<coordinates>MODULE QUICKSTEP: +ATOMIC COORDINATES IN (?i:angstrom))"
    r"|(?P<converged>(?:\*\*\* |outer )SCF (?:run|loop) converged)"
    r"|(?P<unconverged>.{0,60}SCF run NOT converged|outer SCF loop FAILED|Leaving inner SCF loop)"
    r"|(?P<energy>ENERGY\| Total FORCE_EVAL)"
    r"|(?P<forces>ATOMIC FORCES in \[a\.u\.\]|FORCES\| Atomic forces \[hartree/bohr\])"
    r"|(?P<lengths>(?:MD\| Cell lengths |CELL LNTHS)\[bohr\])"
    r"|(?P<angles>MD\| Cell angles|CELL ANGLS)"
    r"|(?:STRESS TENSOR|STRESS\| \w+ stress tensor) \[(?P<stress>\w+)\]"
)
_ROW = re.compile(r"(?:FORCES\|\s+)?\d+\s")


@dataclass
class Cp2kRun:
    """What the header says."""

    run_type: str = ""
    vectors: dict[str, str] = field(default_factory=dict)  # Å, as text
    periodicity: str = "XYZ"
    states: dict[str, float] = field(default_factory=dict)
    settings: dict[str, set[str]] = field(default_factory=dict)
    kind: str = ""  # the one that is being described
    coordinates: list[str] = field(default_factory=list)  # not yet used by an evaluation

    def cell(self) -> Floats | None:
        rows = [self.vectors.get(name, "") for name in "abc"]
        return table_of(rows, 3, "the cell") if self.vectors else None

    def account_for(self, frame: Frame, labeller: Labeller) -> None:
        level = {name: " and ".join(sorted(values)) for name, values in self.settings.items()}
        labeller.levels.assign(frame, level)
        for quantity, value in self.states.items():
            labeller.levels.note_state(frame, quantity, value)


@dataclass
class Evaluation:
    """One energy with what follows it. Numbers stay text until they are used."""

    run: Cp2kRun
    line: int
    energy: str  # Hartree
    is_converged: bool
    coordinates: list[str]
    forces: list[str] = field(default_factory=list)  # Hartree/Bohr
    stress: list[str] = field(default_factory=list)  # positive when compressed
    stress_unit: str = ""
    cell_lengths: str = ""  # Bohr, of an MD step in which the cell keeps its shape

    def set_forces(self, frame: Frame, report: Report) -> None:
        with report.reading(frame, "forces"):
            if self.forces and len(self.forces) != len(frame.numbers):
                problem = f"the output has forces on {len(self.forces)} of the atoms."
                raise Fault(BAD_SHAPE, f"{problem} It is cut off, or of another run.")
            if self.forces:
                frame.forces = table_of(self.forces, 3, "the forces") * (Hartree / Bohr)

    def set_stress(self, frame: Frame, report: Report) -> None:
        if not self.stress or not frame.pbc.any():
            return
        if is_filler(" ".join(self.stress)):
            return report.drop(frame, "stress", NOT_A_NUMBER)
        with report.reading(frame, "stress"):
            pressure = table_of(self.stress, 3, "the stress")
            if not (factor := unit_factor("stress", self.stress_unit)):
                raise Fault(None, f"the stress is in {self.stress_unit}. Print it in GPa or bar.")
            frame.stress = -factor * (pressure + pressure.T) / 2


def periodic_directions(periodicity: str) -> Flags:
    return np.array([axis in periodicity.upper() for axis in "XYZ"])


def evaluations(path: Path) -> Iterator[Evaluation]:
    run, latest, is_converged = Cp2kRun(), None, True
    with closing(Lines(path)) as lines:
        for text, line in lines:
            if not (mark := _MARK.match(text)):
                continue
            name = str(mark.lastgroup)
            if name == "header":
                run, is_converged = Cp2kRun(), True
            elif name in ("converged", "unconverged"):
                is_converged = name == "converged"
            elif name == "energy":
                if latest:
                    yield latest
                latest = Evaluation(run, line, text.split()[-1], is_converged, run.coordinates)
                run.coordinates = []
            elif name == "coordinates":
                run.coordinates = _rows(lines)
            elif name == "forces" and latest:
                columns = slice(2, 5) if text.startswith("FORCES") else slice(3, 6)
                latest.forces = [" ".join(row.split()[columns]) for row in _rows(lines)]
            elif name == "stress" and latest:
                rows = lines.take(4, "the stress")[0][1:]
                latest.stress = [" ".join(row.split()[-3:]) for row in rows]
                latest.stress_unit = mark[name]
            elif name == "lengths" and latest:
                latest.cell_lengths = " ".join(text.split()[-3:])
            elif name == "angles" and latest:  # a flexible cell turns too, which is not printed
                latest.cell_lengths = ""
            else:
                _note_setting(run, name, mark[name], text)
    if latest:
        yield latest


def _note_setting(run: Cp2kRun, name: str, value: str, text: str) -> None:
    if name == "run_type":
        run.run_type = value
    elif name == "vector":
        run.vectors[value] = text.partition(":")[2].partition("|")[0]
    elif name == "periodicity":
        run.periodicity = value
    elif name == "state":
        run.states[value.lower()] = number_of(text.split()[-1], value)
    elif name == "kind":
        run.kind = value
    elif name == "basis":
        what = "basis set" if text.startswith("Orbital") else "pseudopotential"
        run.settings.setdefault(f"the {what} of {run.kind}", set()).add(value[:60])
    elif name in ("functional", "dispersion"):
        run.settings.setdefault("the functional", set()).add(value[:60])


def _rows(lines: Lines) -> list[str]:
    """The numbered lines under a table's heading."""
    lines.advance(1)
    rows: list[str] = []
    while (ahead := lines.peek(1)[0]) and _ROW.match(ahead[0]):
        rows.append(ahead[0][:400])
        check_atom_count(len(rows))
        lines.advance(1)
    return rows


def read_cp2k_output(path: Path, labeller: Labeller) -> Iterator[Frame]:
    """Single points. A run that moves its atoms is read from its trajectory."""
    report, index = labeller.report, -1
    for index, step in enumerate(evaluations(path)):
        origin = Origin(str(path), index, step.line)
        if step.run.run_type not in SINGLE_POINTS:
            raise Fault(
                None,
                f"this is CP2K's output of a run of the type {step.run.run_type[:40]}, whose"
                " positions are in PROJECT-pos-1.xyz. Put that file beside it.",
            )
        if index and not step.coordinates:
            report.leave_out(origin.path, "CP2K step whose positions are not printed")
            continue
        try:
            frame = _frame(step, origin, report)
        except Fault as fault:
            report.reject(origin, fault)
            continue
        if not step.is_converged:
            report.discard(frame, UNCONVERGED)
        labeller.label_fixed(frame, CP2K_KEYS)
        step.run.account_for(frame, labeller)
        yield frame
    if index < 0:
        raise Fault(CUT_OFF, "CP2K's output has no energy. Check that the run has finished.")


def _frame(step: Evaluation, origin: Origin, report: Report) -> Frame:
    cell, rows = step.run.cell(), [row.split() for row in step.coordinates]
    if cell is None or not rows or min(map(len, rows)) < 7:
        raise Fault(
            "incomplete step",
            "CP2K's output lacks the cell or the atomic coordinates. Run it with PRINT_LEVEL"
            " MEDIUM, or convert its input and output to extended XYZ.",
        )
    positions = table_of([" ".join(row[4:7]) for row in rows], 3, "the coordinates")
    pbc = periodic_directions(step.run.periodicity)
    frame = Frame(elements_of([row[3] for row in rows]), positions, cell, pbc, origin)
    with report.reading(frame, "energy"):
        frame.energy = number_of(step.energy, "the energy") * Hartree
    step.set_forces(frame, report)
    step.set_stress(frame, report)
    return frame
