"""VASP's OUTCAR. ASE's reader keeps unconverged steps and fails on on-the-fly ML runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, ENDS_EARLY, Fault, Report, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import stress_of_kbar
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    check_atom_count,
    elements_of,
    number_of,
    tensor_of,
)
from mpi_train.data.readers.vasp_settings import PREDICTED, TAGS, UNCONVERGED, VaspSettings
from mpi_train.records import Floats, Frame, Integers, Origin

_TAG = re.compile(rf"(?:.{{0,40}}for each species +)?({'|'.join(TAGS)}) *=(.*)")
_MARK = re.compile(
    r"POTCAR:|ions per type|direct lattice vectors"
    r"|[Ii]nterpolating k-points|Automatic generation of k-mesh|KPOINTS_OPT"
    rf"|(?:{'|'.join(TAGS)}) *=|angular momentum for each|[UJ] \(eV\) +for each"
    r"|-+ (?:Iteration|aborting loop)|FORCE on cell|ML FORCE on cell|in kB"
    r"|POSITION +TOTAL-FORCE|free  energy (?:  |ML )TOTEN|General timing"
)
_NOT_WRITTEN = "step whose positions and forces are not written (NWRITE = 0)"
_UNDER_A_FIELD = "step under the electric field of LCALCEPS"


@dataclass
class _Step:
    """An ionic step, from its first electronic iteration on. Numbers stay text until it is used."""

    line: int
    iterations: int = 0
    gave_up: bool = False
    stress: tuple[list[str], list[int]] | None = None
    atoms: tuple[list[str], list[int]] | None = None
    columns: int = 6  # of `atoms`. Some builds add the forces without dispersion.


@dataclass
class _Run:
    potentials: list[str] = field(default_factory=list)
    settings: VaspSettings = field(default_factory=VaspSettings)
    numbers: Integers | None = None
    max_iterations: float = np.inf  # NELM
    steps: int = 0
    lattice: tuple[list[str], list[int]] | None = None
    step: _Step | None = None
    has_mesh: bool = False  # of k-points. A path beside it is that of KPOINTS_OPT.
    predicting: bool = False  # the stress that follows is the ML force field's
    finished: bool = False


def read_outcar(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, run, index = str(path), labeller.report, _Run(), 0
    with Lines(path) as lines:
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
                    run.steps += 1
                    # VASP 5 says "EDIFF is reached" at NELM too, so iterations are counted.
                    is_converged = not step.gave_up and step.iterations < run.max_iterations
                    if not is_converged and report.needs.labels:
                        report.leave_out(name, run.settings.why_no_label() or UNCONVERGED)
                        continue
                    if step.atoms is None and run.settings.number("NWRITE", 2) == 0:
                        report.leave_out(name, run.settings.why_no_label() or _NOT_WRITTEN)
                        continue
                    try:
                        frame = _frame(run, step, text, line, origin, report)
                    except Fault as fault:
                        run.settings.reject(origin, fault, report)
                        continue
                    if run.steps > 1 and run.settings.is_on("LCALCEPS"):
                        report.discard(frame, _UNDER_A_FIELD)
                    run.settings.account_for(frame, labeller, is_converged)
                    yield frame
            if reason := run.settings.why_no_label():
                if not index:
                    report.leave_out(name, reason)
                return
            if run.finished and not index:
                return report.leave_out(name, "run with no DFT forces, as for GW or BSE (ALGO)")
            if run.step and not run.finished and not (run.steps and run.settings.is_response):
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
            run.potentials, run.numbers, run.settings, run.steps = [], None, VaspSettings(), 0
            run.has_mesh = False
        run.potentials.append(" ".join(text.split()[1:4]))
    elif text.startswith("ions per type"):
        counts = [int(word) if word.isdecimal() else -1 for word in text[:4000].split()[4:]]
        if not 0 < len(counts) <= len(run.potentials) or min(counts) < 0:
            problem = f"{quoted(text)} does not match the POTCAR lines before it."
            raise Fault("damaged header", f"{problem} Use the run's vasprun.xml.", line)
        check_atom_count(sum(counts), line)
        _note_species(run, counts, line)
    elif tag := _TAG.match(text):
        if tag[1] == "NELM" and ";" in text:  # and not its echo from INCAR
            limit = tag[2].partition(";")[0].strip()
            run.max_iterations = np.inf if "*" in limit else number_of(limit, "NELM", line)
        if "non-selfconsistent" not in text:  # an older switch, which is called METAGGA too
            run.settings.tags[tag[1]] = tag[2]
    elif text.startswith(("Automatic generation", "KPOINTS_OPT")):
        run.has_mesh, run.settings.has_band_path = True, False
    elif text.lower().startswith("interpolating"):
        run.settings.has_band_path |= run.numbers is None and not run.has_mesh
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
            step.columns = 3 + 3 * text.count("FORCE")


def _note_species(run: _Run, counts: list[int], line: int) -> None:
    titles, half = run.potentials, len(run.potentials) // 2
    # VASP lists its POTCARs twice.
    if len(counts) < half and titles[:half] == titles[half:] and not _repeats(titles, len(counts)):
        raise Fault(
            "damaged header",
            f"the line 'ions per type' counts only {len(counts)} of the {half} species. Some"
            " versions of VASP stop it at ten. Use the run's vasprun.xml.",
            line,
        )
    # As in "PAW_PBE Ca_sv 06Sep2000" or "PAW H1.25".
    matches = [re.match(r"(?:(?:PAW|US|NC)\S*\s+)?([A-Z][a-z]?)", title) for title in titles]
    symbols = [match[1] if match else title for match, title in zip(matches, titles, strict=True)]
    run.numbers = np.repeat(elements_of(symbols[: len(counts)]), counts)
    run.settings.species = list(zip(symbols, titles, counts, strict=False))


def _repeats(titles: list[str], period: int) -> bool:
    return titles == titles[:period] * (len(titles) // period)


def _frame(run: _Run, step: _Step, text: str, line: int, origin: Origin, report: Report) -> Frame:
    if run.numbers is None or run.lattice is None or step.atoms is None:
        problem = "the step lacks its elements, lattice or forces, or has VASP 4's layout."
        raise Fault("incomplete step", f"{problem} Use the run's vasprun.xml.")
    texts, lines = step.atoms
    if len(run.lattice[0]) < 3 or len(texts) != len(run.numbers) + 1 or texts[-1].strip("-"):
        problem = f"the table of forces does not have the header's {len(run.numbers)} atoms."
        raise Fault(BAD_SHAPE, f"{problem} Use the run's vasprun.xml.")
    what, lines = "the table of positions and forces", lines[:-1]
    rows = _rows(texts[:-1], lines, what, decimals=6, columns=step.columns)
    lattice = _rows(*run.lattice, "the lattice", decimals=9)
    cell = _numbers(lattice, run.lattice[1], "the lattice", slice(3))
    positions = _numbers(rows, lines, what, slice(3))
    frame = Frame(run.numbers.copy(), positions, cell, np.ones(3, dtype=bool), origin)
    with report.reading(frame, "energy"):
        frame.energy = number_of(text.partition("=")[2].partition("eV")[0].strip(), "TOTEN", line)
    with report.reading(frame, "forces"):
        frame.forces = _numbers(rows, lines, what, slice(3, 6))
    if step.stress:
        with report.reading(frame, "stress"):
            words = _rows(*step.stress, "the stress", decimals=5)
            (kbar,) = _numbers(words, step.stress[1], "the stress", slice(6))
            frame.stress = stress_of_kbar(tensor_of(kbar, "vasp"))
    return frame


def _rows(
    texts: list[str], lines: list[int], what: str, decimals: int, columns: int = 6
) -> list[list[str]]:
    """Wide numbers fill their fixed fields, and run into each other."""
    rows = []
    for text, line in zip(texts, lines, strict=True):
        words = text.split()
        if len(words) != columns:
            words = re.sub(rf"(\.\d{{{decimals}}}|\d(?=-))", r"\1 ", text).split()
        if len(words) != columns:
            _numbers([words], [line], what, slice(None))  # an overflow is the likelier cause
            problem = f"{what} needs {columns} numbers a line, but has {quoted(text)}."
            raise Fault(BAD_SHAPE, f"{problem} Use the run's vasprun.xml.", line)
        rows.append(words)
    return rows


def _numbers(rows: list[list[str]], lines: list[int], what: str, columns: slice) -> Floats:
    pairs = zip(rows, lines, strict=True)
    return np.array([[number_of(word, what, line) for word in row[columns]] for row, line in pairs])
