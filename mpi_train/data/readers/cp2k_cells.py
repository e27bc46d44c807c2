"""The cell of a CP2K step, from the .cell file, the output and the input together."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from ase.units import Bohr

from mpi_train.data.readers.cp2k_header import Cp2kRun, PrintedCell
from mpi_train.data.readers.cp2k_input import Cp2kInput, has_barostat
from mpi_train.data.readers.cp2k_log import Evaluation
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import numbers_of
from mpi_train.records import Floats

_SAME_LENGTH = 1e-5  # relative. Version 7 prints seven digits.
_MOST_REPEATS = 1000  # of one step's number in a .cell file


def exact_cell(printed: PrintedCell, stated: Floats | None) -> Floats:
    """The input has more digits than the output, but may have been edited since."""
    if stated is None or np.abs(stated - printed.rounded).max() > printed.rounding:
        return printed.refined
    if printed.is_refined and not _has_lengths(stated, np.linalg.norm(printed.refined, axis=1)):
        return printed.refined
    return stated


class StepCells:
    """Asked for each step of a trajectory in turn."""

    def __init__(self, path: Path | None, stated: Cp2kInput) -> None:
        self._rows = _rows_by_step(path) if path else {}
        self._asked: Counter[int] = Counter()
        self._stated_cell, self._is_stated_to_change = stated.cell(), stated.changes_cell
        self._is_replaced = stated.takes_cell_of_restart
        self._is_read_to_change = stated.root.at("MOTION/MD/REFTRAJ").is_on("VARIABLE_VOLUME")

    @property
    def has_file(self) -> bool:
        return bool(self._rows)

    def is_changing(self, run: Cp2kRun | None) -> bool:
        if run and run.ensemble == "REFTRAJ":
            return self._is_read_to_change
        if run and (run.ensemble or run.run_type.endswith("_OPT")):
            return has_barostat(run.ensemble) or run.run_type == "CELL_OPT"
        return self._is_stated_to_change or self._is_read_to_change

    def cell_of(self, number: int, run: Cp2kRun | None, step: Evaluation | None) -> Floats | None:
        """[3, 3], Å. `run` is that of `step`, or else the likeliest."""
        rows = self._written(number)
        printed = step.cell if step else run and run.cell
        known = exact_cell(printed, self._stated_cell) if printed else self._stated_for(run)
        is_changing = self.is_changing(run)
        is_fixed = bool(run and not is_changing and run.ensemble not in ("", "REFTRAJ"))
        if step and (text := step.cell_lengths or step.run.first_lengths * is_fixed):
            lengths = _lengths_of(text)
            # An earlier run in this folder may have left the file, or some of its rows.
            rows = [row for row in rows if _has_lengths(row, lengths)]
            if is_fixed and printed:
                rows = _near(rows, printed)
            if rows or known is None or (step.has_turned_cell and step.index):
                return next(iter(rows), None)
            if _has_lengths(known, lengths):
                return known
            return known * (lengths / np.linalg.norm(known, axis=1))[:, None]
        is_printed = step and (is_fixed or step.run.run_type in ("GEO_OPT", "CELL_OPT"))
        if is_printed and printed and known is not None:
            return next(iter(_near(rows, printed)), known)
        if rows:
            return rows[0]
        return None if is_changing and (number or not printed) else known

    def _stated_for(self, run: Cp2kRun | None) -> Floats | None:
        """EXT_RESTART overrules the input's cell, unless the run is seen to start with it."""
        if self._stated_cell is None or not self._is_replaced:
            return self._stated_cell
        lengths = run.first_lengths if run else ""
        is_kept = lengths and _has_lengths(self._stated_cell, _lengths_of(lengths))
        return self._stated_cell if is_kept else None

    def _written(self, number: int) -> list[Floats]:
        """Likeliest first: a step that the trajectory repeats is repeated in this file too."""
        rows, turn = self._rows.get(number, []), self._asked[number]
        self._asked[number] += 1
        rows = rows[turn:] + rows[:turn][::-1]
        return [np.reshape(numbers_of(row, "the .cell file", (9,)), (3, 3)) for row in rows]


def _lengths_of(text: str) -> Floats:
    return np.array(numbers_of(text, "the cell's lengths", (3,))) * Bohr


def _near(cells: list[Floats], printed: PrintedCell) -> list[Floats]:
    return [cell for cell in cells if np.abs(cell - printed.rounded).max() < printed.rounding]


def _has_lengths(cell: Floats, lengths: Floats) -> bool:
    return bool(np.allclose(np.linalg.norm(cell, axis=1), lengths, rtol=_SAME_LENGTH, atol=0))


def _rows_by_step(path: Path) -> dict[int, list[str]]:
    """Nine numbers each, in Å whatever the units of the other files."""
    rows: dict[int, list[str]] = {}
    with Lines(path) as lines:
        for text, line in lines:
            number, *words = text.split()[:12]
            is_cut = line == lines.unfinished_line and len(words) < 11
            if re.fullmatch(r"\d{1,12}", number) and not is_cut:
                repeats = rows.setdefault(int(number), [])
                if len(repeats) < _MOST_REPEATS:
                    repeats.append(" ".join(words[1:10]))
    return rows
