"""Extended XYZ, as GPUMD, MACE, ASE and people write it."""

import re
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import check_atom_count
from mpi_train.data.readers.xyz_columns import PLAIN_XYZ, parse_atoms, parse_layout
from mpi_train.data.readers.xyz_header import parse_cell, parse_header, typed
from mpi_train.records import Frame, Origin

# Joining files leaves their byte-order marks between frames.
ATOM_COUNT = re.compile(r"\ufeff?\s*([+-]?[0-9]{1,100})\s*(?:#.*)?")
_GEOMETRY_KEYS = ("lattice", "pbc", "properties")
_OTHER_CELL_KEYS = ("cell", "box", "lattice_vectors")


def read_xyz(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, index = str(path), 0
    lost = False  # after a bad frame, until the next atom count
    with closing(Lines(path)) as lines:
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
                if not count and (lost or texts[0].lstrip("\ufeff")[:1] in ("#", "")):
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
    cell, pbc = parse_cell(info, choice)
    others = [n for n in layout.names if n not in choice.spent] if labeller.keep_extras else []
    table = parse_atoms(texts, numbers, layout, choice.keys["forces"], others)
    if len(after.split(None, layout.width)) == layout.width and after[0] != "#":
        problem = f"the frame has {len(texts)} atoms, but {quoted(after)} follows them."
        raise Fault("atom count", f"{problem} Correct the count.", origin.line)

    frame = Frame(table.numbers, table.floats[0], cell, pbc, origin)
    labeller.label(frame, choice, info, table.floats[1:])
    if "lattice" not in choice.spelling:
        for key in filter(None, map(choice.spelling.get, _OTHER_CELL_KEYS)):
            message = f"the frame is read as a molecule. If {key!r} is its cell, call it Lattice."
            labeller.report.warn(origin, message)
    if labeller.keep_extras:
        frame.info = {
            key: typed(value)
            for key, value in labeller.other_keys(choice, info).items()
            # ASE would write an empty value so that it swallows the next key.
            if key and key.lower() not in _GEOMETRY_KEYS and str(value).strip()
        }
        frame.arrays = dict(zip(others, table.others, strict=True))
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
