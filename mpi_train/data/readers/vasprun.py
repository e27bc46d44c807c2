"""VASP's vasprun.xml. ASE's reader keeps unconverged steps and passes over a cut-off end."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

import numpy as np

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, ENDS_EARLY, Fault, Report, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import EV_A3_PER_KBAR, stress_of_kbar
from mpi_train.data.readers.values import BAD_SHAPE, check_atom_count, elements_of, number_of
from mpi_train.data.readers.vasp_settings import PREDICTED, TAGS, UNCONVERGED, VaspSettings
from mpi_train.records import Floats, Frame, Integers, Origin

_LINE_MODE = "generation[@param='listgenerated']"
_ENERGY_PART = "energy/i[@name='alphaZ']"
RESPONSE_ITERATIONS = "the iterations of a response do not count towards NELM"
_USE_OUTCAR = "Use the run's OUTCAR."


def read_vasprun(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, index = str(path), labeller.report, 0
    settings, numbers = VaspSettings(), None
    try:
        for section, line in _sections(path):
            if section.tag in ("incar", "parameters"):
                _note_tags(section, settings, line)
            elif section.tag == "kpoints" and not index:
                settings.has_band_path = section.find(_LINE_MODE) is not None
            elif section.tag == "atominfo":
                numbers = _atoms(section, settings, line)
            elif section.tag == "varray" and section.get("name") == "forces":
                report.leave_out(name, PREDICTED)
            elif section.tag == "calculation":
                origin, index = Origin(name, index, line), index + 1
                iterations, reason = _iterations(section, settings), settings.why_no_label()
                is_converged = iterations < settings.number("NELM", np.inf)
                if not iterations:
                    report.leave_out(name, reason or "step with no electronic loop")
                    continue
                if not is_converged and report.needs.labels:
                    report.leave_out(name, reason or UNCONVERGED)
                    continue
                try:
                    frame = _frame(section, numbers, settings.number("PSTRESS"), origin, report)
                except Fault as fault:
                    settings.reject(origin, fault, report)
                    continue
                if len(section.findall("scstep")) >= settings.number("NELM", np.inf) > iterations:
                    frame.remarks += (RESPONSE_ITERATIONS,)
                settings.account_for(frame, labeller, is_converged)
                yield frame
        if not index:
            raise Fault("no ionic step", "the file has no ionic step. Check that VASP ran.")
    except Fault as fault:
        if not (index and settings.why_no_label()):  # else its steps have been counted
            settings.reject(Origin(name, index), fault, report)


def _note_tags(section: Element, settings: VaspSettings, line: int) -> None:
    """The first of each counts: NELM comes again later, for response functions."""
    found: dict[str, str] = {}
    for item in section.iter():
        if (tag := item.get("name", "")) in TAGS and (text := (item.text or "").strip()):
            found.setdefault(tag, text)
    for tag in ("NELM", "PSTRESS"):
        if tag in found and section.tag == "parameters":
            found[tag] = f"{number_of(found[tag], tag, line):f}"
    # Some versions cut these lists short among the parameters, but not in INCAR's echo.
    settings.tags |= found | {k: v for k, v in settings.tags.items() if k.startswith("LDAU")}


def _atoms(section: Element, settings: VaspSettings, line: int) -> Integers:
    def symbol(text: str) -> str:
        # Some versions cut the symbols of xenon and zirconium to one letter.
        return {"X": "Xe", "r": "Zr"}.get(text.strip(), text.strip())

    rows = section.findall("array[@name='atoms']/set/rc")
    check_atom_count(len(rows), line)
    kinds = section.findall("array[@name='atomtypes']/set/rc")
    table = [[cell.text or "" for cell in kind] for kind in kinds if len(kind) == 5]
    settings.species = [
        (symbol(element), " ".join(title.split()[:3]), int(number_of(count.strip(), "atomtypes")))
        for count, element, _, _, title in table
    ]
    settings.tags["ZVAL"] = " ".join(row[3] for row in table)
    return elements_of([symbol(row.findtext("c", "")) for row in rows])


def _iterations(step: Element, settings: VaspSettings) -> int:
    """Of the ground state's loop, whose first and last iteration list the energy's parts."""
    loops = step.findall("scstep")
    if not settings.is_response:
        return len(loops)
    ends = [at for at, loop in enumerate(loops) if loop.find(_ENERGY_PART) is not None]
    return ends[1] + 1 if len(ends) > 1 else len(loops)


def _sections(path: Path) -> Iterator[tuple[Element, int]]:
    """The root's children with their first lines, each dropped before the next is read."""
    parser: Any = XMLPullParser(("start", "end"))
    parents: list[Element] = []
    first_line, text, line = 0, "", 0
    with Lines(path) as lines:
        for text, line in lines:
            try:
                if "<!" in text and ("<!DOCTYPE" in text or "<!ENTITY" in text):
                    raise ParseError  # entities can expand without bound, and VASP writes none
                # Comments that VASP copies from INCAR may be in any encoding.
                parser.feed(text.encode("ascii", "replace") + b"\n")
                events = list(parser.read_events())
            except (ParseError, LookupError, ValueError):
                problem = f"{quoted(text)} is cut off or is not VASP's XML."
                raise Fault("damaged XML", f"{problem} {_USE_OUTCAR}", line) from None
            for event, element in events:
                if event == "start":
                    parents.append(element)
                    first_line = line if len(parents) == 2 else first_line
                    continue
                parents.pop()
                if len(parents) == 1:
                    yield element, first_line
                # Rows of eigenvalues and projections make up most of a file.
                if len(parents) == 1 or (parents and element.tag == "r"):
                    parents[-1].remove(element)
    if parents:
        raise Fault(CUT_OFF, f"the file ends early, at {quoted(text)}. {ENDS_EARLY}", line)


def _frame(
    step: Element, numbers: Integers | None, pressure: float, origin: Origin, report: Report
) -> Frame:
    energy = step.findtext("energy/i[@name='e_fr_energy']")
    if numbers is None or energy is None:
        raise Fault("incomplete step", f"the step lacks its elements or energy. {_USE_OUTCAR}")
    cell = _vectors(step, "structure/crystal/", "basis", 3)
    positions = _vectors(step, "structure/", "positions", len(numbers)) @ cell
    frame = Frame(numbers.copy(), positions, cell, np.ones(3, dtype=bool), origin)
    # Under PSTRESS (kbar) this is an enthalpy, where OUTCAR's TOTEN is not.
    work = pressure * EV_A3_PER_KBAR * abs(float(np.linalg.det(cell)))
    with report.reading(frame, "energy"):
        frame.energy = number_of(energy.strip(), "e_fr_energy") - work
    with report.reading(frame, "forces"):
        frame.forces = _vectors(step, "", "forces", len(numbers))
    if step.find("varray[@name='stress']") is not None:
        with report.reading(frame, "stress"):
            frame.stress = stress_of_kbar(_vectors(step, "", "stress", 3))
    return frame


def _vectors(step: Element, parent: str, name: str, count: int) -> Floats:
    """[count, 3]"""
    rows = [
        [number_of(word, f"the array {name}") for word in (row.text or "").split()]
        for row in step.findall(f"{parent}varray[@name='{name}']/v")
    ]
    if [len(row) for row in rows] != [3] * count:
        raise Fault(BAD_SHAPE, f"the array {name} is not {count} rows of 3 numbers. {_USE_OUTCAR}")
    return np.array(rows)
