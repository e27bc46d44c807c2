"""Any build of LAMMPS, in one process beside rank 0, while all ranks share the model's work."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from mpi_train.errors import InputError
from mpi_train.inference.distributed import FramePredictor
from mpi_train.inference.domain_results import AtomResults
from mpi_train.inference.pieces import DomainPredictor
from mpi_train.launcher import child_environment
from mpi_train.liveness import excused_wait
from mpi_train.parallel.group import Group
from mpi_train.records import Frame, Integers
from mpi_train.workflows.lammps.child import Reply, Request
from mpi_train.workflows.lammps.engine import (
    ORIGIN,
    Engine,
    LammpsError,
    Quit,
    neighbours_for,
    require_finite,
)
from mpi_train.workflows.lammps.pair_style import SubStyle
from mpi_train.workflows.lammps.rules import AS_A_FIX, FIX_ID, RUNS
from mpi_train.workflows.lammps.syntax import words_of

ALONE = {"OMPI_MCA_ess_singleton_isolated": "1", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self"}
FROM_VOIGT = [0, 1, 2, 5, 4, 3]  # to LAMMPS's xx yy zz xy xz yz
THERMO = "thermo_style custom step temp pe emol etotal press vol"  # LAMMPS's own has epair
PER_ATOM = ("pe/atom", "stress/atom")
ENDING_SECONDS = 20


class FixEngine(Engine):
    is_pair_style = False
    _thermo_changes: list[str] | None  # of the usual thermo style, while that is in force

    def __init__(self, group: Group, arguments: Sequence[str]) -> None:
        self.group = group
        self._predict: FramePredictor | None = None
        self._numbers: Integers = np.zeros(0, np.int64)
        self._forget()
        group.on_root(lambda: self._start(arguments))

    def close(self) -> None:
        if self.group.is_root:
            self._connection.close()  # which makes the child end, also within a run
            try:
                self._child.wait(ENDING_SECONDS)
            except subprocess.TimeoutExpired:
                self._child.kill()

    def call(self, method: str, *arguments: Any) -> Any:
        group, answer = self.group, (method, arguments)
        while True:
            message = group.on_root(lambda: self._exchange(answer))  # noqa: B023
            ending = group.broadcast(None if isinstance(message, Request) else message)
            if ending is not None:
                break
            answer = self._answer_to(message)
        if isinstance(ending, Reply) and ending.error is None:
            return ending.result
        if isinstance(ending, Reply):
            raise LammpsError(f"LAMMPS: {ending.error}")
        if ending == 0:
            raise Quit(0)
        raise LammpsError(f"LAMMPS has ended with status {ending}. Its reason is above.")

    def command(self, text: str) -> None:
        super().command(text)
        if words_of(text)[:2] == ["shell", "cd"]:  # includes and models are read in this process
            folder = self.call("working_folder")
            self.group.on_root(lambda: os.chdir(folder))

    def masses(self) -> list[float]:
        return self.call("masses")

    def styles(self, cutoff: float) -> list[SubStyle]:
        """It gives LAMMPS the ghosts and neighbour lists that its other commands expect."""
        return [SubStyle("zero", [repr(cutoff), "nocoeff"], [])]

    def use(self, predictor: DomainPredictor | None, numbers: Integers, factor: str = "1") -> None:
        self._predict, self._numbers = None, numbers
        if predictor is not None:
            self._predict = FramePredictor(self.group, predictor, neighbours_for(predictor))
        self.call("use_model", None if predictor is None else factor)

    def prepare(self, words: list[str]) -> list[str]:
        name, style = words[0], next(iter(words[3:4]), "")
        if name == "clear":
            self._forget()
        elif name == "replicate":
            self._remove_fix()
        elif name == "thermo_style":
            self._thermo_changes = [] if words[1:] == ["one"] else None
        elif name == "thermo_modify" and self._thermo_changes is not None:
            self._thermo_changes.append(" ".join(words))
        elif name == "compute" and style in PER_ATOM:
            self._per_atom[words[1]] = style
        elif name == "uncompute" and len(words) > 1:
            self._per_atom.pop(words[1], None)
        elif name == "write_data" and self._predict and "nocoeff" not in words:
            return [*words, "nocoeff"]
        elif name == "fix":
            self._add_fix()
            if _lacks_full_energy(words):
                return [*words, "full_energy"]  # as LAMMPS does for any many-body pair style
        elif name in RUNS and self._predict:
            self._add_fix()
            self._replace_thermo()
            if self._needs_run_before(name):
                self.command("run 0 post no")
        return words

    def is_prepared_for(self, words: list[str]) -> bool:
        name, style = words[0], next(iter(words[3:4]), "")
        if name == "compute" and style in PER_ATOM:
            self.prepare(words)  # which only notes it, and may do so early
        return not self._predict or not (_lacks_full_energy(words) or self._needs_run_before(name))

    def _needs_run_before(self, name: str) -> bool:
        """`fix external` takes per-atom energies only if the last step of a `run` asked for them.

        A run's first step does so for every compute. `minimize` never tells the fix.
        """
        return name == "minimize" and "pe/atom" in self._per_atom.values()

    def _forget(self) -> None:
        self._has_fix = False
        self._per_atom: dict[str, str] = {}  # the styles of such computes, by ID
        self._fixes_before: set[str] = set()
        self._thermo_changes = []

    def _add_fix(self) -> None:
        """Before the user's first, so that `setforce` and its like act on the model's forces."""
        if not self._has_fix and self.call("extract_setting", "box_exist"):
            self._fixes_before = set(self.call("available_ids", "fix"))
            self.call("add_fix")
            self._has_fix = True

    def _remove_fix(self) -> None:
        """LAMMPS cannot replicate a system that has it."""
        if not self._has_fix:
            return
        if set(self.call("available_ids", "fix")) - self._fixes_before != {FIX_ID}:
            raise InputError("With this LAMMPS, `replicate` must come before the first `fix`.")
        self.command(f"unfix {FIX_ID}")
        self._has_fix = False

    def _replace_thermo(self) -> None:
        if self._thermo_changes is not None:
            for text in (THERMO, *self._thermo_changes):
                self.command(text)
            self._thermo_changes = None

    def _start(self, arguments: Sequence[str]) -> None:
        ours, theirs = socket.socketpair()
        program = [sys.executable, "-m", f"{__package__}.child_start", str(theirs.fileno())]
        with theirs:
            self._child = subprocess.Popen(
                [*program, *arguments],
                env=child_environment() | ALONE,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        self._connection = Connection(ours.detach())

    def _exchange(self, message: Any) -> Request | Reply | int:
        """The child's next message, or its exit status."""
        with excused_wait():
            try:
                self._connection.send(message)
                return self._connection.recv()
            except (EOFError, ConnectionError):
                return self._child.wait()

    def _answer_to(self, request: Any) -> Any:
        """Only the root has the request, and the answer."""
        assert self._predict is not None
        frame = request and Frame(
            self._numbers[request.types], request.positions, request.cell, request.pbc, ORIGIN
        )
        found = self._predict(frame, bool(self._per_atom))
        return self.group.each(lambda: found and _in_lammps_terms(found, request.factor))


def _lacks_full_energy(words: list[str]) -> bool:
    return words[0] == "fix" and words[3:4] == ["gcmc"] and "full_energy" not in words


def _in_lammps_terms(found: AtomResults, factor: float | None) -> tuple[Any, ...]:
    """LAMMPS's virial has the sign of a pressure."""
    if factor is None:
        raise InputError(AS_A_FIX.format("takes no atom-style variable as its factor"))
    require_finite(found.energies, found.forces)
    virial = -found.virial[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
    atom_virials = None if found.atom_virials is None else -found.atom_virials[:, FROM_VOIGT]
    parts = (found.forces, found.energies, virial, atom_virials)
    return tuple(None if part is None else factor * part for part in parts)
