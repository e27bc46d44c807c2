"""The units of CP2K's trajectories. Only the input states them, and it may be edited or lost."""

import numpy as np
from ase.units import Hartree

from mpi_train.data.readers.cp2k_input import Cp2kInput
from mpi_train.data.readers.cp2k_log import Evaluation
from mpi_train.data.readers.cp2k_units import factor_of
from mpi_train.data.readers.notes import Report
from mpi_train.records import Floats, Frame

_LENGTHS = [factor_of("length", unit) for unit in ("angstrom", "bohr", "nm", "pm")]
_STRIDE = 0.3  # Å that an atom may move in one of a run's first steps
_CLEAR_FORCE = 1e-3  # eV/Å, of which the output has four digits
_SHORT_STEP, _MOST_PAIRS = 0.1, 50  # Å as read, and how many such steps are compared
_LEAST_WORK = 1e-6 * Hartree


class TrajectoryUnits:
    """Factors to Å and eV/Å: as the input states them, until the output shows better."""

    def __init__(self, stated: Cp2kInput) -> None:
        self.length = factor_of("length", stated.unit("TRAJECTORY") or "angstrom")
        self.force = factor_of("forces", stated.unit("FORCES") or "a.u.")
        self._is_length_shown = self._is_force_shown = False
        self._latest: Frame | None = None
        self._pairs: list[tuple[float, float]] = []  # eV: the work, and the fall in energy

    def compare_positions(self, written: Floats, step: Evaluation) -> None:
        """With those that the run starts from."""
        if step.index > 2 or not (start := step.run.atoms) or len(start.numbers) != len(written):
            return
        reach = _STRIDE * step.index + 1e-3
        fitting = [
            factor
            for factor in dict.fromkeys([self.length, *_LENGTHS])
            if np.abs(factor * written - start.positions).max() < reach
        ]
        if len(fitting) == 1:
            self.length, self._is_length_shown = fitting[0], True

    def compare_forces(self, written: Floats, printed: Floats) -> None:
        """With the output's forces of the same step, in eV/Å."""
        if np.abs(printed).max() > _CLEAR_FORCE and written.any():
            factor = float(np.vdot(written, printed) / np.vdot(written, written))
            if np.allclose(factor * written, printed, atol=_CLEAR_FORCE / 10):
                self._is_force_shown = True
                if abs(factor - self.force) > 1e-3 * self.force:
                    self.force = factor

    def follow(self, frame: Frame) -> None:
        """Over a short step in a fixed cell, the work of the forces is the fall in energy."""
        last, self._latest = self._latest, frame
        if last is None or last.forces is None or frame.forces is None:
            return
        if len(self._pairs) >= _MOST_PAIRS or last.forces.shape != frame.forces.shape:
            return
        shift = frame.positions - last.positions
        if np.abs(shift).max() < _SHORT_STEP and np.array_equal(last.cell, frame.cell):
            work = float(np.vdot(last.forces + frame.forces, shift)) / 2
            if last.energy and frame.energy and abs(last.energy - frame.energy) > _LEAST_WORK:
                self._pairs.append((work, last.energy - frame.energy))

    def check_work(self, place: object, report: Report) -> None:
        """Wrong units show as one factor between the two in all steps."""
        if (self._is_length_shown and self._is_force_shown) or not self._pairs:
            return
        work, fall = np.transpose(self._pairs)
        ratio = work @ fall / (fall @ fall)
        is_steady = len(work) > 1 and np.linalg.norm(work - ratio * fall) < np.linalg.norm(work) / 4
        if np.linalg.norm(work) > 15 * np.linalg.norm(fall) or (
            is_steady and not 0.7 < ratio < 1.4
        ):
            cause = (
                f"the work of the forces is {np.linalg.norm(work) / np.linalg.norm(fall):.2g} times"
                " the change in energy, as when a UNIT in CP2K's MOTION/PRINT is not known."
            )
            mend = "Put the run's own input or restart file beside the trajectory."
            report.doubt("units", place, cause, mend)
