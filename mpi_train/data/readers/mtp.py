"""The .cfg files of MLIP's moment tensor potentials. ASE's cfg is another format, AtomEye's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import BAD_SHAPE, count_of, table_of
from mpi_train.records import Floats, Frame, Origin

_VOIGT = ("xx", "yy", "zz", "yz", "xz", "xy")
_BAD_BLOCK = "bad block"


def read_mtp(path: Path, labeller: Labeller) -> Iterator[Frame]:
    index, is_lost = 0, False  # after a bad frame, until the next one begins
    with Lines(path) as lines:
        for text, line in lines:
            origin = Origin(str(path), index, line)
            if text != "BEGIN_CFG" and (is_lost or text.startswith("#")):
                continue
            index += 1
            try:
                if text != "BEGIN_CFG":
                    raise Fault(_BAD_BLOCK, f"{quoted(text)} is not BEGIN_CFG. Correct it.")
                frame, is_lost = _frame(_blocks(lines), origin, labeller), False
            except Fault as fault:
                labeller.report.reject(origin, fault)
                is_lost = True
            else:
                yield frame


def _blocks(lines: Lines) -> dict[str, list[str]]:
    """By keyword in lower case: the rest of its line, and the lines under it."""
    blocks: dict[str, list[str]] = {}
    while (line := lines.ahead) and line != "BEGIN_CFG":
        lines.advance(1)
        word, *rest = line.split(None, 1)
        keyword, text = word.rstrip(":").lower(), "".join(rest)
        if keyword == "end_cfg":
            return blocks
        if keyword == "feature" or keyword.startswith("#"):
            continue
        if keyword in ("size", "energy"):
            rows = [text] if text else lines.take(1, word)[0]
        elif keyword == "supercell":
            rows = [row for row in lines.peek(1, spare=2)[0] if row[0] in "+-.0123456789"]
            lines.advance(len(rows))
        elif keyword == "atomdata" and "size" in blocks:
            rows = lines.take(count_of(blocks["size"][1]), word)[0]
        elif keyword in ("plusstress", "stress"):
            rows = lines.take(1, word)[0]
        else:
            raise Fault(_BAD_BLOCK, f"{quoted(line)} is out of place. Check it, and Size.")
        if blocks.setdefault(keyword, [text, *rows]) != [text, *rows]:
            raise Fault(_BAD_BLOCK, f"{word} is given twice. Remove one.")
    raise Fault(CUT_OFF, "the configuration has no END_CFG. It is cut off: copy the file again.")


def _frame(blocks: dict[str, list[str]], origin: Origin, labeller: Labeller) -> Frame:
    if "atomdata" not in blocks:
        raise Fault(_BAD_BLOCK, "the configuration has no AtomData. Remove it.")
    names, *rows = (text.split() for text in blocks["atomdata"])

    def columns(*wanted: str) -> Floats:
        if not set(wanted) <= set(names) or any(len(row) != len(names) for row in rows):
            problem = f"AtomData needs {' '.join(wanted)}, and {len(names)} numbers a line."
            raise Fault(BAD_SHAPE, f"{problem} Correct it.")
        places = [names.index(name) for name in wanted]
        texts = [" ".join(row[place] for place in places) for row in rows]
        return table_of(texts, len(wanted), "AtomData")

    vectors = table_of(blocks.get("supercell", [""])[1:], 3, "Supercell")
    cell = np.vstack([vectors, np.zeros((3 - len(vectors), 3))])
    if "direct_x" in names:
        positions = columns("direct_x", "direct_y", "direct_z") @ cell
    else:
        positions = columns("cartes_x", "cartes_y", "cartes_z")
    numbers = labeller.elements_of_types(columns("type")[:, 0].astype(np.int64), first=0)
    frame = Frame(numbers, positions, cell, np.any(cell, axis=1), origin)
    info = {"energy": blocks["energy"][1]} if "energy" in blocks else {}
    if "plusstress" in blocks:  # the virial, in eV
        order, values = (text.split() for text in blocks["plusstress"])
        if sorted(order) != sorted(_VOIGT) or len(values) != 6:
            raise Fault(BAD_SHAPE, f"PlusStress needs {' '.join(_VOIGT)}. Correct it.")
        components = dict(zip(order, values, strict=True))
        info["virial"] = " ".join(components["".join(sorted(a + b))] for a in "xyz" for b in "xyz")
    choice = labeller.keys.choose_fixed(info, ("forces",) if "fx" in names else ())
    labeller.label(frame, choice, info, lambda _: columns("fx", "fy", "fz"))
    if "stress" in blocks and "plusstress" not in blocks:
        with labeller.report.reading(frame, "stress"):
            raise Fault(
                None,
                "MLIP-1's Stress has had both signs. If it is the virial in eV, positive when"
                " compressed, rename it PlusStress. Otherwise pass --no-include_stresses.",
            )
    if labeller.keep_extras:
        frame.info, frame.arrays = {}, {}
    return frame
