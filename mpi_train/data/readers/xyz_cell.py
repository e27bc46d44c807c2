"""The cell of an XYZ frame: Lattice, its other names, and i-PI's comment."""

import re
from typing import Any

import numpy as np

from mpi_train.data.readers.keys import Choice
from mpi_train.data.readers.notes import Fault, Report, quoted
from mpi_train.data.readers.units import unit_factor
from mpi_train.data.readers.values import numbers_of, parse_flag, words_of
from mpi_train.data.readers.xyz_header import BAD_HEADER
from mpi_train.records import Flags, Floats, Frame

CELL_KEYS = ("lattice", "cell", "box", "lattice_vectors", "cell_vectors", "unit_cell", "unitcell")
_NUMBER = r"[-+]?[0-9]{1,20}\.?[0-9]{0,30}(?:[eE][-+]?[0-9]{1,3})?"
_CELL_IN_WORDS = re.compile(
    rf"(?i)\b(?:lattice|cell|box|abc)[^0-9]{{0,20}}(?:{_NUMBER}[\s,]+){{2}}{_NUMBER}"
    rf"|^(?:{_NUMBER}\s+){{8}}{_NUMBER}$"
)
_IPI_CELL = re.compile(rf"#\s*CELL[({{\[](abcABC|H|GENH)[)}}\]]:((?:\s+{_NUMBER}){{6,9}})")
_IPI_UNIT = re.compile(r"(\w{1,40})\{(\w*)\}")


def parse_cell(info: dict[str, Any], choice: Choice) -> tuple[Floats, Flags, str]:
    """The cell [3, 3], the periodicity [3], and the key of the cell if there is one."""
    numbers, cell_key = [0.0] * 9, ""
    for key in filter(None, map(choice.spelling.get, CELL_KEYS)):
        if key.lower() == "lattice" or len(words_of(str(info[key]))) == 9:
            numbers, cell_key = numbers_of(info[key], key, (9,)), key
            break
    spanned = [any(numbers[:3]), any(numbers[3:6]), any(numbers[6:])]
    pbc = spanned
    if pbc_key := choice.spelling.get("pbc"):
        pbc = _parse_pbc(str(info[pbc_key]))
        if not all(spanned) and any(p and not s for p, s in zip(pbc, spanned, strict=True)):
            problem = (
                f"{pbc_key} is {quoted(info[pbc_key])}, but a periodic direction has no vector."
            )
            raise Fault(BAD_HEADER, f'{problem} Give Lattice="...", or write F for that direction.')
    return np.array(numbers).reshape(3, 3), np.array(pbc), cell_key


def _parse_pbc(text: str) -> list[bool]:
    if text == "T T T":
        return [True, True, True]
    words = list(text) if re.fullmatch("[TF]{3}", text) else words_of(text)
    flags = [parse_flag(word) for word in words]
    if len(flags) not in (1, 3) or None in flags:
        raise Fault(BAD_HEADER, f'pbc is {quoted(text)}. Write three flags, as in pbc="T T F".')
    return [bool(flag) for flag in flags] * (3 // len(flags))


def find_other_cell(frame: Frame, header: str, choice: Choice, report: Report) -> None:
    """For a frame with no key for its cell, which is a molecule unless the comment has one."""
    if match := _IPI_CELL.match(header):
        _set_ipi_cell(frame, match, header)
        frame.remarks += ("i-PI's cell and units are read",)
    elif "pbc" not in choice.spelling and (match := _CELL_IN_WORDS.search(header[:2000])):
        cause = f"the frame is read as a molecule, but {quoted(match[0])} looks like a cell."
        mend = 'Write the cell as Lattice="..." with nine numbers, or add pbc="F F F".'
        report.doubt("periodicity", frame.origin, cause, mend)


def _set_ipi_cell(frame: Frame, match: re.Match[str], header: str) -> None:
    from ase.geometry import cellpar_to_cell

    units = dict(_IPI_UNIT.findall(header[match.end() : 2000]))
    cell_unit = units.pop("cell", None)
    content, unit = next(iter(units.items()), ("positions", None))
    if content not in ("positions", "x_centroid"):
        raise Fault(None, f"this is i-PI's file of {content}. Name its file of positions instead.")
    # In i-PI, a unit that is not stated is the atomic one.
    factors = [unit_factor("length", name or "bohr") or 0.0 for name in (cell_unit, unit)]
    if not all(factors) or unit is None:
        problem = "i-PI's comment lacks a known unit of length."
        raise Fault(None, f"{problem} End it with positions{{angstrom}} cell{{angstrom}}.")
    numbers = numbers_of(match[2], "CELL", (6,) if match[1] == "abcABC" else (9,))
    try:
        with np.errstate(all="raise"):
            cell = cellpar_to_cell(numbers) if len(numbers) == 6 else np.reshape(numbers, (3, 3))
    except (AssertionError, ArithmeticError):
        raise Fault(BAD_HEADER, f"{quoted(match[0])} is no cell. Correct it.") from None
    frame.cell = factors[0] * (cell.T if match[1] == "H" else cell)  # H has a vector per column
    frame.positions, frame.pbc = factors[1] * frame.positions, np.ones(3, dtype=bool)
