"""Whether the OUTCAR and the vasprun.xml in one folder hold the same frames."""

from pathlib import Path

from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.text import read_blocks

# What each ionic step writes once: its end, and its stress.
OUTCAR_MARKS = (b"free  energy   TOTEN", b"  in kB")
XML_MARKS = (b"</calculation>", b'<varray name="stress"')
XML_END = b"</modeling>"


def xml_replaces_outcar(xml: Path, outcar: Path) -> bool:
    """Only if it is whole and has every step and stress. Either file may be stale or cut off."""
    *in_xml, endings = _counts(xml, (*XML_MARKS, XML_END))
    in_outcar = _counts(outcar, OUTCAR_MARKS)
    return endings > 0 and all(
        ours >= theirs for ours, theirs in zip(in_xml, in_outcar, strict=True)
    )


def _counts(path: Path, marks: tuple[bytes, ...]) -> list[int]:
    counts, tail = [0] * len(marks), b""
    try:
        for block in read_blocks(path):
            text = tail + block
            for index, mark in enumerate(marks):
                counts[index] += text.count(mark) - tail.count(mark)
            tail = text[-max(map(len, marks)) :]
    except (Fault, OSError):
        pass  # the reader explains it, if this file is the one to be read
    return counts
