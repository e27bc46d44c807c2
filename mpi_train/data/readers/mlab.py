"""VASP's ML_AB, the DFT steps of its on-the-fly training. No library reads it."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, Report, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import stress_of_kbar
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    check_atom_count,
    count_of,
    element_of_kind,
    table_of,
    tensor_of,
    volume_of,
)
from mpi_train.data.readers.vasp_settings import VASP_KEYS
from mpi_train.records import Floats, Frame, Origin

_START = "Configuration num."
_RULE = re.compile(r"\*{30,}|={30,}|-{30,}")
_TOLERANCE = 5e-5  # eV/Å, Å and keV/atom. An OUTCAR's positions have five decimals.


def read_mlab(path: Path, labeller: Labeller) -> Iterator[Frame]:
    name, index, declared = str(path), 0, 1
    with Lines(path) as lines:
        for text, line in lines:
            if text == "The number of configurations":
                count = lines.take(2, "its header")[0][1]
                declared = int(count) if re.fullmatch("[0-9]{1,12}", count) else 1
            elif text.startswith(_START):
                origin, index = Origin(name, index, line), index + 1
                with labeller.report.rejecting(origin):
                    frame = _frame(lines, origin, labeller.report)
                    labeller.label_fixed(frame, VASP_KEYS)
                    yield frame
    if index < declared:
        problem = f"the file has {index} of its {declared} configurations."
        message = f"{problem} It is cut off: copy it again, or correct the number."
        labeller.report.reject(Origin(name, index), Fault(CUT_OFF, message))


def _frame(lines: Lines, origin: Origin, report: Report) -> Frame:
    kinds = count_of(_section(lines, "The number of atom types", 1)[0])
    atoms = count_of(_section(lines, "The number of atoms", 1)[0])
    species = [text.partition(" ") for text in _section(lines, "Atom types and atom", kinds)]
    counts = [count_of(count.strip()) for _, _, count in species]
    check_atom_count(sum(counts))
    if sum(counts) != atoms:
        raise Fault("atom count", f"the types have {sum(counts)} atoms, not {atoms}. Correct it.")
    numbers = np.repeat([element_of_kind(symbol, "ML_AB") for symbol, _, _ in species], counts)
    cell = _table(lines, "Primitive lattice vectors", 3)
    frame = Frame(numbers, _table(lines, "Atomic positions", atoms), cell, np.ones(3, bool), origin)
    with report.reading(frame, "energy"):
        frame.energy = _table(lines, "Total energy", 1, columns=1).item()
    with report.reading(frame, "forces"):
        frame.forces = _table(lines, "Forces", atoms)
    with report.reading(frame, "stress"):
        kbar = np.ravel([_table(lines, title, 1) for title in ("XX YY ZZ", "XY YZ ZX")])
        frame.stress = stress_of_kbar(tensor_of(kbar, "vasp"))
    return frame


def _table(lines: Lines, title: str, rows: int, columns: int = 3) -> Floats:
    return table_of(_section(lines, title, rows), columns, f"the section {title!r}")


def _section(lines: Lines, title: str, rows: int) -> list[str]:
    """The lines under the next such title of this configuration."""
    while (text := lines.ahead) and not text.startswith(_START):
        lines.advance(1)
        if not " ".join(text.split()).startswith(title):
            continue
        texts, numbers = lines.peek(rows + 1, spare=1)
        if len(texts) <= rows:
            break
        if not _RULE.fullmatch(texts[0]) or not all(map(_RULE.fullmatch, texts[rows + 1 :])):
            problem = f"the section {title!r} does not have {rows} line(s), at {quoted(texts[-1])}."
            raise Fault(BAD_SHAPE, f"{problem} Correct it.", numbers[-1])
        lines.advance(rows + 1)
        return texts[1 : rows + 1]
    if text.startswith(_START):
        problem = f"the configuration lacks the section {title!r}."
        raise Fault("incomplete step", f"{problem} Add it, or mend the script that wrote it.")
    problem = f"the file ends before the section {title!r} does."
    raise Fault(CUT_OFF, f"{problem} It is cut off: copy the file again.")


class SeenSteps:
    """Recognises in an ML_AB the DFT steps that an OUTCAR, or an earlier ML_AB, has given."""

    def __init__(self) -> None:
        self._steps: dict[tuple[int, int], list[Floats]] = {}

    def is_repeated(self, frame: Frame) -> bool:
        """Remembers the frame if it is not. The files differ in digits and in wrapping."""
        if frame.forces is None or frame.energy is None or not volume_of(frame.cell):
            return False
        atoms, size = len(frame.numbers), float(np.sqrt(np.square(frame.forces).mean()))
        timer = 2 * np.pi * np.linalg.solve(frame.cell.T, frame.positions.T)
        geometry = [*np.sin(timer + 1).mean(axis=1), *np.linalg.norm(frame.cell, axis=1)]
        traits = np.array([size, np.abs(frame.forces).max(), *geometry, frame.energy / atoms / 1e3])
        protons, bin_number = int(frame.numbers.sum()), round(size / _TOLERANCE)
        for near in (bin_number - 1, bin_number, bin_number + 1):
            for other in self._steps.get((protons, near), ()):
                if np.abs(other - traits).max() < _TOLERANCE:
                    return True
        self._steps.setdefault((protons, bin_number), []).append(traits)
        return False
