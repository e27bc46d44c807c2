"""CP2K's MD and optimisations: positions, with the forces, cells and output beside them."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.units import Hartree

from mpi_train.data.readers import cp2k_files
from mpi_train.data.readers.cp2k_cells import StepCells
from mpi_train.data.readers.cp2k_header import SINGLE_POINTS, Cp2kRun, periodic_directions
from mpi_train.data.readers.cp2k_labels import StepLabeller
from mpi_train.data.readers.cp2k_log import Evaluation, logged_runs, tables_in
from mpi_train.data.readers.cp2k_output import single_points
from mpi_train.data.readers.cp2k_scales import TrajectoryUnits
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.signatures import CP2K_COMMENT
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import (
    BAD_SHAPE,
    count_of,
    element_of_kind,
    number_of,
    numbers_of,
    table_of,
)
from mpi_train.records import Floats, Frame, Integers, Origin

_SAME_ENERGY = 1e-9  # Hartree. The trajectory's comment has ten decimals,
_SUMMARY_DIGITS = 1e-11  # and an MD step's summary has twelve digits.
_SAME_STRUCTURE = 1e-6  # Hartree between two SCF runs, as at a restart or at a minimum
_PRINT_CELLS = "Put PROJECT-1.cell beside it (MOTION/PRINT/CELL)"


class Step(NamedTuple):
    """Of an XYZ trajectory of positions or forces, which states no units."""

    number: int
    energy: float  # Hartree
    names: list[str]
    rows: list[str]  # three numbers each
    line: int
    lattice: str | None  # Å. This and the next are in FORMAT EXTXYZ only.
    pbc: str | None


def steps_in(path: Path | None) -> Generator[Step, None, None]:
    if path is None:
        return
    with Lines(path) as lines:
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
            number, energy = int(match["step"]), number_of(match["energy"], "E", line + 1)
            yield Step(number, energy, names, rows, line, match["lattice"], match["pbc"])


class WrittenForces:
    """The -frc- file, which may be written more or less often, and may repeat steps' numbers."""

    def __init__(self, path: Path | None) -> None:
        self._places: dict[tuple[int, float], list[int]] = {}
        self._fault: Fault | None = None
        try:
            for place, step in enumerate(steps_in(path)):
                self._places.setdefault((step.number, step.energy), []).append(place)
        except Fault as fault:
            self._fault = fault  # kept until the steps before it have been used
        self.numbers = {number for number, _ in self._places}
        self._highest = max(self.numbers, default=-1)
        for places in self._places.values():
            places.reverse()
        self._steps, self._next = steps_in(path), 0

    def close(self) -> None:
        self._steps.close()

    def of(self, positions: Step) -> Step | None:
        """For the steps of the positions, in their order."""
        places = self._places.get((positions.number, positions.energy), [])
        while places:
            if (ahead := places.pop() - self._next) >= 0:
                self._next += ahead + 1
                return next(islice(self._steps, ahead, None))
        if self._fault and positions.number > self._highest:
            raise self._fault
        return None


def read_cp2k_trajectory(path: Path, labeller: Labeller) -> Iterator[Frame]:
    if (content := cp2k_files.content_of(path)) in ("frc", "vel"):
        what = "forces" if content == "frc" else "velocities"
        raise Fault(None, f"these are CP2K's {what}. Put the run's -pos- file beside them.")
    yield from _Trajectory(path, labeller).frames()


class _PrintedSteps:
    """The outputs' steps by their energy, since each file may hold other steps and runs."""

    def __init__(self, steps: list[Evaluation]) -> None:
        energies = {step: list(_energies_of(step)) for step in steps}
        largest = max((abs(e) for some in energies.values() for e in some), default=0.0)
        self._width = max(_SAME_ENERGY, _SUMMARY_DIGITS * largest)
        self._ranked: dict[tuple[int, int | None], tuple[tuple[int, ...], Evaluation]] = {}
        runs = {run: order for order, run in enumerate(dict.fromkeys(s.run for s in steps))}
        for step, own in energies.items():
            # A repeated run replaces the trajectory, so the later run is the likelier.
            rank = runs[step.run], bool(step.step_energy), len(step.tables), step.index
            for key in ((round(e / self._width), n) for e in own for n in (None, step.number)):
                if key not in self._ranked or self._ranked[key][0] < rank:
                    self._ranked[key] = rank, step

    def find(self, written: Step) -> Evaluation | None:
        key = round(written.energy / self._width)
        for number in (written.number, None):
            near = filter(None, (self._ranked.get((key + d, number)) for d in (0, -1, 1)))
            if best := max(near, key=lambda entry: entry[0], default=None):
                return best[1]
        return None


def _energies_of(step: Evaluation) -> Iterable[float]:
    """Hartree. The summary's has the bias of metadynamics, or the lowest of a line search."""
    with suppress(Fault):  # a number that has overflowed its field matches none
        if step.step_energy:
            yield number_of(step.step_energy, "the energy")
    try:
        yield step.energy / Hartree
    except Fault as fault:
        if fault.reason is None:
            raise


class _Trajectory:
    def __init__(self, path: Path, labeller: Labeller) -> None:
        self._path, self._labeller, self._report = path, labeller, labeller.report
        self._files, self._stated = cp2k_files.run_of(path)
        self._logs = {output: logged_runs(output) for output in self._files.outputs}
        self._moving = [
            run
            for runs in self._logs.values()
            for run in runs
            if run.header.run_type not in SINGLE_POINTS[:2]
        ]
        self._steps = [step for run in self._moving for step in run.evaluations]
        self._printed = _PrintedSteps(self._steps)
        self._used: set[Evaluation] = set()
        # For a step that no output has: the run of the step before it, or else the last.
        self._run: Cp2kRun | None = self._moving[-1].header if self._moving else None
        self._labellers: dict[Cp2kRun | None, StepLabeller] = {}
        self._cells = StepCells(self._files.cells, self._stated)
        self._units = TrajectoryUnits(self._stated)
        self._tables = {
            label: cp2k_files.table_files(output, self._stated, label)
            for output in self._files.outputs[:1]
            for label in ("forces", "stress")
        }
        self._forces = WrittenForces(self._files.forces)

    def frames(self) -> Iterator[Frame]:
        report, index = self._report, 0
        try:
            with closing(steps_in(self._path)) as positions, closing(self._forces):
                for written in positions:
                    origin, index = Origin(str(self._path), index, written.line), index + 1
                    forces = self._forces.of(written)
                    with report.rejecting(origin):
                        if frame := self._frame(written, forces, origin):
                            yield frame
        except Fault as fault:
            report.reject(Origin(str(self._path), index), fault)
        self._units.check_work(self._path, report)
        yield from self._rest_of_outputs()

    def _rest_of_outputs(self) -> Iterator[Frame]:
        """Single points that were appended to them, and a count of the steps without positions."""
        for output, runs in self._logs.items():
            if cp2k_files.trajectories_of(output) != [self._path]:
                continue
            yield from single_points(output, runs, self._labeller)
            moving = (run for run in runs if run.header.run_type not in SINGLE_POINTS)
            steps = [step for run in moving for step in run.evaluations]
            energies = [np.inf, *(next(iter(_energies_of(step)), np.nan) for step in steps)]
            repeats = np.abs(np.diff(energies)) < _SAME_STRUCTURE
            pairs = zip(steps, repeats.tolist(), strict=True)
            if count := sum(not (is_repeat or step in self._used) for step, is_repeat in pairs):
                reason = "CP2K step whose positions are not in the trajectory"
                self._report.leave_out(str(output), reason, count)

    def _frame(self, written: Step, forces: Step | None, origin: Origin) -> Frame | None:
        if step := self._printed.find(written):
            self._used.add(step)
            self._run = step.run
        run = self._run
        if run not in self._labellers:
            self._labellers[run] = StepLabeller(run, self._stated, self._labeller)
        if not (frame := self._structure(written, step, origin)):
            return None
        frame.energy = written.energy * Hartree
        if step:
            self._join_tables(step)
            self._labellers[run].set_printed(frame, step)

        with self._report.reading(frame, "forces"):
            self._set_forces(frame, written, forces)
        if not step and not self._cells.has_file and origin.frame < self._start_of_last_run:
            reason = "CP2K step of an earlier run in the folder, whose output and cell are gone"
            self._report.discard(frame, reason)
        self._labellers[run].finish(frame, step)
        self._units.follow(frame)
        return frame

    @cached_property
    def _start_of_last_run(self) -> int:
        """A repeated optimization appends to the trajectory, whereas dynamics replaces it."""
        start = 0
        if (self._run.run_type if self._run else self._stated.run_type).endswith("_OPT"):
            with suppress(Fault), closing(steps_in(self._path)) as steps:
                for index, step in enumerate(steps):
                    if not index:
                        first = step.number
                    elif step.number <= min(first, 1) and not step.lattice:
                        start = index
        return start

    def _structure(self, written: Step, step: Evaluation | None, origin: Origin) -> Frame | None:
        positions, run = table_of(written.rows, 3, "CP2K's positions"), self._run
        if step:
            self._units.compare_positions(positions, step)
        cell = self._cells.cell_of(written.number, run, step)
        pbc = periodic_directions((run and run.periodicity) or self._stated.periodicity)
        if written.lattice and written.pbc:
            cell = np.reshape(numbers_of(written.lattice, "Lattice", (9,)), (3, 3))
            pbc &= np.array(written.pbc.split()) == "T"
        if cell is None and self._cells.has_file:
            self._report.leave_out(origin.path, "CP2K step whose cell the .cell file lacks")
            return None
        if cell is None and self._cells.is_changing(run):
            problem = f"CP2K's cell at step {written.number} is not known."
            raise Fault("no cell", f"{problem} {_PRINT_CELLS}.")
        if cell is None:
            cell, pbc = np.zeros((3, 3)), np.zeros(3, dtype=bool)
            cause = "CP2K's trajectory has no cell, so it is read as a molecule."
            mend = f"{_PRINT_CELLS}, or the run's input or output."
            self._report.doubt_training("periodicity", origin.path, cause, mend)
        return Frame(self._elements(written), positions * self._units.length, cell, pbc, origin)

    def _elements(self, written: Step) -> Integers:
        """With PRINT_ATOM_KIND the names are those of kinds, which ELEMENT may give any element."""
        listed = self._run.atoms if self._run and self._used else None
        if listed and len(listed.numbers) == len(written.names):
            return listed.numbers
        is_by_kind = self._stated.root.at("MOTION/PRINT/TRAJECTORY").is_on("PRINT_ATOM_KIND")
        kinds = self._stated.kinds() if is_by_kind else {}
        stated = {name: kind.text("ELEMENT") for name, kind in kinds.items()}  # in capitals
        names = set(written.names)
        known = {n: element_of_kind(stated.get(n.upper()) or n, "the trajectory") for n in names}
        return np.array([known[name] for name in written.names])

    def _join_tables(self, step: Evaluation) -> None:
        """Dynamics writes a file for each step. It has several tables if runs were repeated."""
        number = step.number or (None if step.index else 0)
        for label, files in self._tables.items():
            file = None if number is None or step.run.run_type != "MD" else files.get(number)
            if file and label not in step.tables and len(tables := tables_in(file)) == 1:
                step.tables[label] = tables[0]

    def _set_forces(self, frame: Frame, written: Step, forces: Step | None) -> None:
        """The output's come first, since they state their unit and have no hills."""
        printed: Floats | None = frame.forces
        if forces and forces.names == written.names:
            values = table_of(forces.rows, 3, "CP2K's forces")
            if printed is None:
                frame.forces = values * self._units.force
            else:
                self._units.compare_forces(values, printed)
        elif printed is None and written.number in self._forces.numbers:
            place = f"step {written.number} of {self._files.forces}"
            problem = f"{place} has other atoms or another energy."
            raise Fault(BAD_SHAPE, f"{problem} Use the two files of one CP2K run.")
        elif printed is None and self._files.forces:
            self._report.leave_out(
                frame.origin.path, "only the forces, which CP2K's -frc- file lacks"
            )
