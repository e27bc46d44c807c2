"""VASP's vasprun.xml. ASE's reader keeps unconverged steps and passes over a cut-off end."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, XMLPullParser

import numpy as np

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.outcar import ENDS_EARLY, PREDICTED, UNCONVERGED, VASP_KEYS
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import EV_A3_PER_KBAR
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    check_atom_count,
    elements_of,
    number_of,
)
from mpi_train.records import Floats, Frame, Integers, Origin

_USE_OUTCAR = "Use the run's OUTCAR."


def read_vasprun(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, report, index = str(path), labeller.report, 0
    settings = {"NELM": np.inf, "PSTRESS": 0.0}
    numbers = None
    try:
        for section, line in _sections(path):
            if section.tag == "parameters":
                for key in settings:
                    # NELM comes again later, for response functions.
                    if text := section.findtext(f".//i[@name='{key}']"):
                        settings[key] = number_of(text.strip(), key, line)
            elif section.tag == "atominfo":
                rows = section.findall("array[@name='atoms']/set/rc")
                check_atom_count(len(rows), line)
                symbols = [row.findtext("c", "").strip() for row in rows]
                # Some versions cut the symbols of xenon and zirconium to one letter.
                numbers = elements_of([{"X": "Xe", "r": "Zr"}.get(s, s) for s in symbols])
            elif section.tag == "varray" and section.get("name") == "forces":
                report.leave_out(name, PREDICTED)
            elif section.tag == "calculation":
                origin, index = Origin(name, index, line), index + 1
                iterations = len(section.findall("scstep"))
                if not iterations:
                    report.leave_out(name, "step with no electronic loop")
                elif iterations >= settings["NELM"]:
                    report.leave_out(name, UNCONVERGED)
                else:
                    try:
                        frame = _frame(section, numbers, settings["PSTRESS"], origin)
                    except Fault as fault:
                        report.reject(origin, fault)
                        continue
                    labeller.label_fixed(frame, VASP_KEYS)
                    yield frame
        if not index:
            raise Fault("no ionic step", "the file has no ionic step. Check that VASP ran.")
    except Fault as fault:
        report.reject(Origin(name, index), fault)


def _sections(path: Path) -> Iterator[tuple[Element, int]]:
    """The root's children with their first lines, each dropped before the next is read."""
    parser: Any = XMLPullParser(("start", "end"))
    parents: list[Element] = []
    first_line, text, line = 0, "", 0
    with closing(Lines(path)) as lines:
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


def _frame(step: Element, numbers: Integers | None, pressure: float, origin: Origin) -> Frame:
    energy = step.findtext("energy/i[@name='e_fr_energy']")
    if numbers is None or energy is None:
        raise Fault("incomplete step", f"the step lacks its elements or energy. {_USE_OUTCAR}")
    cell = _vectors(step, "structure/crystal/", "basis", 3)
    positions = _vectors(step, "structure/", "positions", len(numbers)) @ cell
    frame = Frame(numbers.copy(), positions, cell, np.ones(3, dtype=bool), origin)
    # Under PSTRESS (kbar) this is an enthalpy, where OUTCAR's TOTEN is not.
    work = pressure * EV_A3_PER_KBAR * abs(float(np.linalg.det(cell)))
    frame.energy = number_of(energy.strip(), "e_fr_energy") - work
    frame.forces = _vectors(step, "", "forces", len(numbers))
    if step.find("varray[@name='stress']") is not None:
        kbar = _vectors(step, "", "stress", 3)
        frame.stress = -EV_A3_PER_KBAR * (kbar + kbar.T) / 2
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
