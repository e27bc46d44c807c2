"""How release 0.2 read an ABACUS run, through dpdata. Its stored runs keep those frames."""

import re
from pathlib import Path

import numpy as np

from mpi_train.data.readers.abacus_files import LOG_NAME, Structure, own_input, stru_of
from mpi_train.data.readers.abacus_log import Run, Step
from mpi_train.data.readers.notes import Fault, Report
from mpi_train.data.readers.text import count_marks, read_text
from mpi_train.data.readers.values import element_of_kind
from mpi_train.records import Frame

_PLAIN_KIND = re.compile(r"[A-Z][a-z]?(?:[1-9]\d*)?")  # it found only the forces on these
_ROWS_SEARCHED = 8
# It failed at a // after the lattice constant, a vector or a position.
_SLASHES = re.compile(r"(?m)(?:^ *LATTICE_CONSTANT.*\s+|^(?:[ \t]*[-+.\d]\S*[ \t]){3})[^#\n]*//")


class FormerReading:
    def __init__(self, log: Path, runs: list[Run], given: Structure | None) -> None:
        match = LOG_NAME.fullmatch(log.name)
        self._calculation = match[1] if match else ""
        self._given, self._last = given, runs[-1].steps[-1]
        parameters = own_input(log, self._calculation, use_copies=False)
        kinds = given.kinds if given else ()
        is_plain = [bool(_PLAIN_KIND.fullmatch(kind)) for kind in kinds]
        is_md, first = self._calculation == "md", runs[0].steps[0]
        try:
            self._numbers = [element_of_kind(kind, "STRU") for kind in kinds]
        except Fault:
            self._numbers = []
        self._had_forces, self._had_stress = all(is_plain) or is_md, True
        is_whole = self._had_forces or first.forces is None or not any(is_plain[:_ROWS_SEARCHED])
        self._was_read = bool(parameters and self._numbers) and is_whole
        self._was_read &= len(runs[0].kinds) == len(kinds)
        self._was_read = self._was_read and not _SLASHES.search("".join(read_text(stru_of(log))))
        self._taken: set[int] = set()  # of an MD: every nth step of the log, across restarts
        if is_md:
            word = parameters.get("md_dumpfreq", ["1"])[0]
            interval = int(word) if re.fullmatch(r"[1-9]\d{0,9}", word) else 1
            self._taken = set([id(step) for run in runs for step in run.steps][::interval])
            marks = count_marks(log.with_name("MD_dump"), (b"MDSTEP", b"FORCE", b"VIRIAL"))
            self._was_read &= len(self._taken) == marks[0]
            self._had_forces, self._had_stress = map(bool, marks[1:])

    def compare(self, frame: Frame, step: Step, structure: Structure, report: Report) -> None:
        """Note what differs."""
        is_scf, is_md = self._calculation == "scf", self._calculation == "md"
        if not self._was_read or (is_scf and step is not self._last):
            return report.note_new_frame(frame)
        is_turned = is_scf or step.stress is not None or not (is_md or step.structure)
        corrections = {
            "the elements of ABACUS's kinds": frame.numbers.tolist() != self._numbers,
            "ABACUS's labels in a left-handed cell": is_turned and np.linalg.det(frame.cell) < 0,
            "ABACUS's forces are read": step.forces is not None and not self._had_forces,
            "ABACUS's stress is read": step.stress is not None and not self._had_stress,
            "the structure, as STRU was changed after the run": is_scf
            and structure is not self._given,
            "the positions after a step of the cell": step.is_rescaled,
            "the energies of a restarted MD": is_md and id(step) not in self._taken,
        }
        for what in filter(corrections.get, corrections):
            report.note_correction(frame.origin, what)
