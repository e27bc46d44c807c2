"""Extended XYZ, as GPUMD, MACE, ASE and people write it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpi_train.data.readers.keys import Choice
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.levels import moment_column
from mpi_train.data.readers.notes import CUT_OFF, Fault, Report, quoted
from mpi_train.data.readers.sanity import check_open_faces, mask_fixed_atoms
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import unit_factor
from mpi_train.data.readers.values import check_atom_count, numbers_of, parse_flag, words_of
from mpi_train.data.readers.xyz_columns import PLAIN_XYZ, parse_atoms, parse_layout
from mpi_train.data.readers.xyz_header import BAD_HEADER, parse_header, typed
from mpi_train.records import Flags, Floats, Frame, Origin

ATOM_COUNT = re.compile(r"\s*([+-]?[0-9]{1,100})\s*(?:#.*)?")
_GEOMETRY_KEYS = ("lattice", "pbc", "properties")
_FREEDOM_COLUMNS = ("move_mask", "selective_dynamics")  # true where an atom may move
CELL_KEYS = ("lattice", "cell", "box", "lattice_vectors", "cell_vectors", "unit_cell", "unitcell")
_NUMBER = r"[-+]?[0-9]{1,20}\.?[0-9]{0,30}(?:[eE][-+]?[0-9]{1,3})?"
_CELL_IN_WORDS = re.compile(
    rf"(?i)\b(?:lattice|cell|box|abc)[^0-9]{{0,20}}(?:{_NUMBER}[\s,]+){{2}}{_NUMBER}"
    rf"|^(?:{_NUMBER}\s+){{8}}{_NUMBER}$"
)
_IPI_CELL = re.compile(rf"#\s*CELL[({{\[](abcABC|H|GENH)[)}}\]]:((?:\s+{_NUMBER}){{6,9}})")
_IPI_UNIT = re.compile(r"(\w{1,40})\{(\w*)\}")


def read_xyz(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, index = str(path), 0
    lost = False  # after a bad frame, until the next atom count
    with Lines(path) as lines:
        while True:
            origin = Origin(name, index)
            try:
                texts, numbers = lines.peek(1)
                if not texts and index:
                    return
                if not texts:
                    raise Fault("empty file", "the file has no frames. Remove it from the data.")
                lines.advance(1)
                count = ATOM_COUNT.fullmatch(texts[0])
                if not count and (lost or texts[0].startswith("#")):
                    continue
                origin, lost = Origin(name, index, numbers[0]), False
                if not count:
                    raise Fault(
                        "atom count",
                        f"a frame starts with its atom count, but this line is {quoted(texts[0])}."
                        " Remove the line, or correct the count of the frame before it.",
                    )
                frame = _read_frame(lines, int(count[1]), origin, labeller)
            except Fault as fault:
                labeller.report.reject(origin, fault)
                lost = True
            else:
                yield frame
            index += 1


def _read_frame(lines: Lines, atoms: int, origin: Origin, labeller: Labeller) -> Frame:
    """Reads on from the atom count, and advances only over a sound frame."""
    check_atom_count(atoms)
    texts, numbers = lines.peek(atoms, spare=2)
    # Blank lines are not seen here, so a gap in the line numbers may be an empty comment.
    start = int(bool(texts) and (numbers[0] == origin.line + 1 or "=" in texts[0]))
    stop = start + atoms
    if len(texts) < stop:
        raise Fault(
            CUT_OFF,
            f"the frame has {atoms} atoms, but the file ends after {len(texts) - start} more"
            f" line(s), at {quoted(texts[-1] if texts else atoms)}. It is cut off, or the count is"
            " wrong. Copy the file again, or remove this frame.",
        )
    header, rows, row_numbers = texts[0] if start else "", texts[start:stop], numbers[start:stop]
    if row_numbers[-1] == lines.unfinished_line:
        _check_last_number(rows, row_numbers[-1])
    try:
        following = texts[stop] if len(texts) > stop else ""
        frame = _parse_frame(header, rows, row_numbers, following, origin, labeller)
    except Fault as fault:
        fault.line = fault.line or numbers[0]  # a fault that names no line is in the keys
        raise
    lines.advance(stop)
    return frame


def _parse_frame(
    header: str,
    texts: list[str],
    numbers: list[int],
    after: str,
    origin: Origin,
    labeller: Labeller,
) -> Frame:
    info = parse_header(header)
    properties = info.get("Properties")
    if properties is None:
        properties = next((v for k, v in info.items() if k.lower() == "properties"), PLAIN_XYZ)
    layout = parse_layout(properties)
    choice = labeller.keys.choose(info, layout.names)
    cell, pbc, cell_key = parse_cell(info, choice)
    try:
        table = parse_atoms(texts, numbers, layout, choice.keys["forces"], [])
    except Fault:  # it comes again below, as a fault of the structure or of the label alone
        table = parse_atoms(texts, numbers, layout, [], [])
    if after[:4].upper() in ("VEC1", "VEC2", "VEC3"):
        problem = f"the cell follows the atoms, in lines such as {quoted(after)}."
        raise Fault("VEC lines", f'{problem} Write those VEC vectors as Lattice="..." in line 2.')
    if len(after.split(None, layout.width)) == layout.width and after[0] != "#":
        problem = f"the frame has {len(texts)} atoms, but {quoted(after)} follows them."
        raise Fault("atom count", f"{problem} Correct the count.", origin.line)
    parsed = dict(zip(choice.keys["forces"], table.floats[1:], strict=False))

    def column(key: str) -> Floats:
        if key in parsed:
            return parsed[key]
        return parse_atoms(texts, numbers, layout, [key], []).floats[1]

    frame, report = Frame(table.numbers, table.floats[0], cell, pbc, origin), labeller.report
    if not cell_key:
        find_other_cell(frame, header, choice, report)
    elif cell_key.lower() != "lattice":
        frame.remarks += (f"{cell_key!r} is read as the cell",)
    is_ipi = not cell_key and bool(frame.pbc.any())  # its comment has given the units
    labeller.label(frame, choice, info, column, is_ipi)
    check_open_faces(frame, report)
    if len(layout.names) > 1 and report.needs.labels and (key := moment_column(layout.names)):
        (moments,) = parse_atoms(texts, numbers, layout, [], [key]).others
        if moments.dtype.kind in "fi":
            labeller.levels.note_moments(frame, moments)
    for name in layout.names:
        if name.lower() in _FREEDOM_COLUMNS:
            (is_free,) = parse_atoms(texts, numbers, layout, [], [name]).others
            if is_free.dtype.kind in "bi":
                mask_fixed_atoms(frame, is_free.astype(bool))
    if labeller.keep_extras:
        frame.info = {
            key: typed(value)
            for key, value in labeller.other_keys(frame, choice, info).items()
            # ASE would write an empty value so that it swallows the next key.
            if key not in ("", cell_key)
            and key.lower() not in _GEOMETRY_KEYS
            and str(value).strip()
        }
        spent = labeller.spent_keys(frame, choice)
        others = [name for name in layout.names if name not in spent]
        arrays = parse_atoms(texts, numbers, layout, [], others).others if others else []
        frame.arrays = dict(zip(others, arrays, strict=True))
    return frame


def _check_last_number(texts: list[str], line: int) -> None:
    """A file cut inside its last number still parses, but that number is the only short one."""
    last = texts[-1].split()[-1]
    # The same column of the lines above or, for a lone atom, the two numbers before.
    before = [text.split()[-1] for text in texts[-10:-1]] or texts[-1].split()[-3:-1]
    tails = {len(word.partition(".")[2]) for word in [*before, *texts[-1].split()[-2:-1]]}
    is_number = last[0] in "+-." or "." in last or (len(texts) > 1 and last.isdigit())
    if is_number and len(tails) == 1 and tails.pop() > max(3, len(last.partition(".")[2])):
        raise Fault(
            CUT_OFF,
            f"the file seems cut off inside its last number, {quoted(last)}. Copy it again or, if"
            " it is whole, end it with a line break.",
            line,
        )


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
