"""CP2K's MD and optimisations: positions, with the forces, cells and output beside them."""

import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.units import Bohr, Hartree

from mpi_train.data.readers import cp2k_files
from mpi_train.data.readers.cp2k_output import (
    CP2K_KEYS,
    UNCONVERGED,
    Evaluation,
    evaluations,
    periodic_directions,
)
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.signatures import CP2K_COMMENT
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import unit_factor
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    count_of,
    element_of_kind,
    number_of,
    numbers_of,
    table_of,
)
from mpi_train.records import Floats, Frame, Origin

_SAME_ENERGY = 1e-9  # Hartree. The trajectory's comment has ten decimals.
_CHANGING_CELL = re.compile(r"(?i)(?:ENSEMBLE\s+(?:NP|MSST)|RUN_TYPE\s+CELL_OPT)")
_PRINT_CELLS = "Put PROJECT-1.cell beside it (MOTION/PRINT/CELL)"


class _Step(NamedTuple):
    number: int
    energy: float  # Hartree
    names: list[str]
    rows: list[str]  # three numbers each
    line: int


class _Box(NamedTuple):
    cell: Floats | None  # [3, 3], Å
    periodicity: str
    is_changing: bool


def read_cp2k_trajectory(path: Path, labeller: Labeller) -> Iterator[Frame]:
    if (content := cp2k_files.content_of(path)) in ("frc", "vel"):
        what = "forces" if content == "frc" else "velocities"
        raise Fault(None, f"these are CP2K's {what}. Put the run's -pos- file beside them.")
    files, report, index = cp2k_files.companions_of(path), labeller.report, 0
    printed = {
        round(number_of(step.energy, f"the energy in {output.name}") / _SAME_ENERGY): step
        for output in files.outputs
        for step in evaluations(output)
    }
    box, cells = _box(files, next(iter(printed.values()), None)), _cells(files.cells)
    with ExitStack() as stack:
        positions = stack.enter_context(closing(_steps(path)))
        forces = stack.enter_context(closing(_steps(files.forces)))
        ahead = None  # of the forces, which may be written more or less often
        try:
            for step in positions:
                origin, index = Origin(str(path), index, step.line), index + 1
                while ahead is None or ahead.number < step.number:
                    if (ahead := next(forces, None)) is None:
                        break
                key = round(step.energy / _SAME_ENERGY)
                output = printed.get(key) or printed.get(key - 1) or printed.get(key + 1)
                try:
                    frame = _structure(step, box, cells, output, origin, labeller)
                    _label(frame, step, ahead, output, files, labeller)
                except Fault as fault:
                    report.reject(origin, fault)
                else:
                    yield frame
                if ahead and ahead.number == step.number:
                    ahead = None
        except Fault as fault:
            report.reject(Origin(str(path), index), fault)


def _steps(path: Path | None) -> Generator[_Step, None, None]:
    if path is None:
        return
    with closing(Lines(path)) as lines:
        for text, line in lines:
            (comment, *rows), numbers = lines.take(
                count_of(text, line) + 1, f"a step of {path.name}"
            )
            if numbers[-1] == lines.unfinished_line:
                raise Fault(CUT_OFF, f"{path.name} ends inside a line. Copy it again.", numbers[-1])
            if not (match := CP2K_COMMENT.fullmatch(comment)):
                problem = f"{quoted(comment)} in {path.name} is not CP2K's 'i = ..., E = ...'."
                raise Fault("bad comment", f"{problem} Correct it.", line + 1)
            parts = [[*row.split(None, 1), ""] for row in rows]
            names, rows = [part[0] for part in parts], [part[1] for part in parts]
            yield _Step(int(match[1]), number_of(match[2], "E", line + 1), names, rows, line)


def _cells(path: Path | None) -> dict[int, str]:
    """By step: nine numbers in Å."""
    if path is None:
        return {}
    with closing(Lines(path)) as lines:
        rows = (text.split()[:11] for text, _ in lines)
        return {int(row[0]): " ".join(row[2:]) for row in rows if re.fullmatch(r"\d{1,12}", row[0])}


def _box(files: cp2k_files.Companions, output: Evaluation | None) -> _Box:
    stated = next(filter(None, map(_input_box, files.inputs)), _Box(None, "XYZ", False))
    if output is None or (cell := output.run.cell()) is None:
        return stated
    # The output has three decimals, and the input may have been edited since.
    if stated.cell is not None and np.abs(stated.cell - cell).max() < 1e-3:
        cell = stated.cell
    is_changing = stated.is_changing or any(map(_has_changing_cell, files.outputs))
    return _Box(cell, output.run.periodicity, is_changing)


def _has_changing_cell(output: Path) -> bool:
    mark = re.compile(r"(?i)GLOBAL\| Run type +CELL_OPT|MD\w*\| Ensemble type +(?:NP|MSST)")
    with closing(Lines(output)) as lines:
        return any(mark.match(text) for text, _ in lines)


def _input_box(path: Path) -> _Box | None:
    """From a plain &CELL section. Variables and included files are not followed."""
    from ase.geometry import cellpar_to_cell

    values: dict[str, list[str]] = {}
    section, is_changing = "", False
    with closing(Lines(path)) as lines:
        for text, _ in lines:
            keyword, *words = re.split("[#!]", text[:400])[0].upper().split() or [""]
            is_changing |= bool(_CHANGING_CELL.match(text))
            if keyword.startswith("&"):
                section = keyword
            elif section == "&CELL" and words:
                values.setdefault(keyword, words)

    def lengths(keyword: str) -> Floats:
        *unit, x, y, z = values[keyword]
        factor = unit_factor("length", "".join(unit).strip("[]") or "A") or np.nan
        return factor * np.array([x, y, z], dtype=float)

    try:
        if "ABC" in values:
            angles = np.array(values.get("ALPHA_BETA_GAMMA", [90] * 3), dtype=float)
            cell = cellpar_to_cell([*lengths("ABC"), *angles])
        else:
            cell = np.array([lengths(keyword) for keyword in "ABC"])
        cell *= np.array(values.get("MULTIPLE_UNIT_CELL", [1] * 3), dtype=float).reshape(3, 1)
    except (KeyError, ValueError, AssertionError):
        return _Box(None, "XYZ", is_changing) if is_changing else None
    periodicity = values.get("PERIODIC", ["XYZ"])[0]
    return _Box(cell, periodicity, is_changing) if np.isfinite(cell).all() else None


def _structure(
    step: _Step,
    box: _Box,
    cells: dict[int, str],
    output: Evaluation | None,
    origin: Origin,
    labeller: Labeller,
) -> Frame:
    elements = {name: element_of_kind(name, "the trajectory") for name in set(step.names)}
    numbers = np.array([elements[name] for name in step.names])
    cell, pbc = box.cell, periodic_directions(box.periodicity)
    if step.number in cells:
        cell = np.reshape(numbers_of(cells[step.number], "the .cell file", (9,)), (3, 3))
    elif output and output.cell_lengths and cell is not None:
        lengths = np.array(numbers_of(output.cell_lengths, "the cell's lengths", (3,))) * Bohr
        cell = cell * (lengths / np.linalg.norm(cell, axis=1))[:, None]
    elif (box.is_changing and step.number) or (cells and cell is None):
        raise Fault("no cell", f"CP2K's cell at step {step.number} is not known. {_PRINT_CELLS}.")
    if cell is None:
        cell, pbc = np.zeros((3, 3)), np.zeros(3, dtype=bool)
        cause = "CP2K's trajectory has no cell, so it is read as a molecule."
        mend = f"{_PRINT_CELLS}, or the run's input or output."
        labeller.report.doubt_training("periodicity", origin.path, cause, mend)
    return Frame(numbers, table_of(step.rows, 3, "CP2K's positions"), cell, pbc, origin)


def _label(
    frame: Frame,
    step: _Step,
    forces: _Step | None,
    output: Evaluation | None,
    files: cp2k_files.Companions,
    labeller: Labeller,
) -> None:
    report = labeller.report
    frame.energy = step.energy * Hartree
    if forces and forces.number == step.number:
        with report.reading(frame, "forces"):
            if forces.names != step.names or abs(forces.energy - step.energy) > _SAME_ENERGY:
                problem = f"step {step.number} of {files.forces} has other atoms or another energy."
                raise Fault(BAD_SHAPE, f"{problem} Use the two files of one CP2K run.")
            frame.forces = table_of(forces.rows, 3, "CP2K's forces") * (Hartree / Bohr)
    elif output and output.forces:
        output.set_forces(frame, report)
    elif files.forces:
        report.leave_out(frame.origin.path, "only the forces, which CP2K's -frc- file lacks")
    if output:
        output.set_stress(frame, report)
        if not output.is_converged:
            report.discard(frame, UNCONVERGED)
        output.run.account_for(frame, labeller)
    labeller.label_fixed(frame, CP2K_KEYS)
