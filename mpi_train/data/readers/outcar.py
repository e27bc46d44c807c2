"""VASP's OUTCAR. ASE's reader keeps unconverged steps and fails on on-the-fly ML runs."""

import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import EV_A3_PER_KBAR
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    check_atom_count,
    elements_of,
    number_of,
)
from mpi_train.records import Floats, Frame, Integers, Origin

VASP_KEYS = {"energy": "free_energy", "forces": "forces", "stress": "stress"}
UNCONVERGED = "ionic step whose electronic loop did not converge before NELM"
PREDICTED = "prediction of VASP's own machine-learned force field"
ENDS_EARLY = "The run was stopped or is still going, or the file is cut off."
_MARK = re.compile(
    r"POTCAR:|ions per type|NELM +=(?=.*;)|direct lattice vectors"
    r"|-+ (?:Iteration|aborting loop)|FORCE on cell|ML FORCE on cell|in kB"
    r"|POSITION +TOTAL-FORCE|free  energy (?:  |ML )TOTEN|General timing"
)


@dataclass
class _Step:
    """An ionic step, from its first electronic iteration on. Numbers stay text until it is used."""

    line: int
    iterations: int = 0
    gave_up: bool = False
    stress: tuple[list[str], list[int]] | None = None
    atoms: tuple[list[str], list[int]] | None = None


@dataclass
class _Run:
    potentials: list[str] = field(default_factory=list)
    numbers: Integers | None = None
    max_iterations: float = np.inf  # NELM
    lattice: tuple[list[str], list[int]] | None = None
    step: _Step | None = None
    predicting: bool = False  # the stress that follows is the ML force field's
    finished: bool = False


def read_outcar(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, run, index = str(path), labeller.report, _Run(), 0
    with closing(Lines(path)) as lines:
        try:
            for text, line in lines:
                if not _MARK.match(text):
                    continue
                if text.startswith("free  energy ML"):
                    report.leave_out(name, PREDICTED)
                elif not text.startswith("free  energy"):
                    _note_line(run, text, line, lines)
                elif step := run.step:
                    origin = Origin(name, index, step.line)
                    run.step, index = None, index + 1
                    # VASP 5 says "EDIFF is reached" at NELM too, so iterations are counted.
                    if step.gave_up or step.iterations >= run.max_iterations:
                        report.leave_out(name, UNCONVERGED)
                        continue
                    try:
                        frame = _frame(run, step, text, line, origin)
                    except Fault as fault:
                        report.reject(origin, fault)
                        continue
                    labeller.label_fixed(frame, VASP_KEYS)
                    yield frame
            if run.step and not run.finished:
                problem = "the file ends inside this ionic step."
                raise Fault(CUT_OFF, f"{problem} {ENDS_EARLY}", run.step.line)
            if not index:
                problem = "the file has no ionic step computed by DFT."
                raise Fault("no ionic step", f"{problem} Check that VASP ran, or remove the file.")
        except Fault as fault:
            report.reject(Origin(name, index), fault)
        else:
            if not run.finished:
                report.warn(
                    name, f"every step is whole, but the closing lines are missing. {ENDS_EARLY}"
                )


def _note_line(run: _Run, text: str, line: int, lines: Lines) -> None:
    if text.startswith("POTCAR:"):
        if run.numbers is not None:  # another run has been appended
            run.potentials, run.numbers = [], None
        # As in "POTCAR: PAW_PBE Ca_sv 06Sep2000" or "POTCAR: PAW H1.25".
        symbol = re.match(r"POTCAR:\s*(?:(?:PAW|US|NC)\S*\s+)?([A-Z][a-z]?)", text)
        run.potentials.append(symbol[1] if symbol else text)
    elif text.startswith("ions per type"):
        counts = [int(word) if word.isdecimal() else -1 for word in text[:4000].split()[4:]]
        if not 0 < len(counts) <= len(run.potentials) or min(counts) < 0:
            problem = f"{quoted(text)} does not match the POTCAR lines before it."
            raise Fault("damaged header", f"{problem} Use the run's vasprun.xml.", line)
        check_atom_count(sum(counts), line)
        run.numbers = np.repeat(elements_of(run.potentials[: len(counts)]), counts)
    elif text.startswith("NELM"):
        limit = text.partition("=")[2].partition(";")[0].strip()
        run.max_iterations = np.inf if "*" in limit else number_of(limit, "NELM", line)
    elif text.startswith("direct lattice"):
        run.lattice = lines.peek(3)
    elif text.startswith("General timing"):
        run.finished = True
    elif "FORCE on cell" in text:
        run.predicting = text.startswith("ML")
    elif "Iteration" in text:
        run.step, run.finished = run.step or _Step(line), False
        run.step.iterations += 1
    elif step := run.step:
        if "aborting loop" in text:
            step.gave_up = "EDIFF is reached" not in text
        elif text.startswith("in kB") and not run.predicting:
            step.stress = [text.removeprefix("in kB")], [line]
        elif text.startswith("POSITION") and "(ML)" not in text and run.numbers is not None:
            texts, numbers = lines.peek(len(run.numbers) + 2)
            step.atoms = texts[1:], numbers[1:]  # with the rule that closes the table


def _frame(run: _Run, step: _Step, text: str, line: int, origin: Origin) -> Frame:
    if run.numbers is None or run.lattice is None or step.atoms is None:
        problem = "the step lacks its elements, lattice or forces."
        raise Fault("incomplete step", f"{problem} Use the run's vasprun.xml.")
    texts, lines = step.atoms
    if len(texts) != len(run.numbers) + 1 or texts[-1].strip("-"):
        problem = f"the table of forces does not have the header's {len(run.numbers)} atoms."
        raise Fault(BAD_SHAPE, f"{problem} Use the run's vasprun.xml.")
    table = _table(texts[:-1], lines[:-1], "the table of positions and forces", decimals=6)
    cell = _table(*run.lattice, "the lattice", decimals=9)[:, :3].copy()
    frame = Frame(run.numbers.copy(), table[:, :3].copy(), cell, np.ones(3, dtype=bool), origin)
    frame.energy = number_of(text.partition("=")[2].removesuffix("eV").strip(), "TOTEN", line)
    frame.forces = table[:, 3:].copy()
    if step.stress:
        xx, yy, zz, xy, yz, zx = -EV_A3_PER_KBAR * _table(*step.stress, "the stress", decimals=5)[0]
        frame.stress = np.array([[xx, xy, zx], [xy, yy, yz], [zx, yz, zz]])
    return frame


def _table(texts: list[str], lines: list[int], what: str, decimals: int) -> Floats:
    """[lines, 6]. Wide numbers fill their fixed fields, and run into each other."""
    rows = []
    for text, line in zip(texts, lines, strict=True):
        words = text.split()
        if len(words) != 6:
            words = re.sub(rf"(\.\d{{{decimals}}}|\d(?=-))", r"\1 ", text).split()
        rows.append([number_of(word, what, line) for word in words])
        if len(words) != 6:
            problem = f"{what} needs 6 numbers a line, but has {quoted(text)}."
            raise Fault(BAD_SHAPE, f"{problem} Use the run's vasprun.xml.", line)
    return np.array(rows)
