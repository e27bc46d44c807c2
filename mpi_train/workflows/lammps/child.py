"""One LAMMPS in a process of its own, which asks its parent for forces through `fix external`.

It shares no library with the parent, so any build serves, whatever its MPI. The parent sends
(method, arguments), and gets a `Request` for each evaluation and then a `Reply`.
"""

import os
import re
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpi_train.records import Flags, Floats, Integers
from mpi_train.workflows.lammps.installation import flush_output
from mpi_train.workflows.lammps.rules import FIX_ID

CLOSED = (EOFError, ConnectionError)


class Request(NamedTuple):
    """For forces, the atoms' energies, the virial, and the atoms' virials or None."""

    types: Integers  # [atoms]
    positions: Floats  # [atoms, 3], Å
    cell: Floats  # [3, 3], Å
    pbc: Flags  # [3]
    factor: float | None  # of the model in `hybrid/scaled`; None if each atom has its own


class Reply(NamedTuple):
    result: Any
    error: str | None


class Child:
    def __init__(self, connection: Connection, lammps: Any) -> None:
        self.connection, self.lammps = connection, lammps
        self.factor: str | None = None  # the model's, a number or v_NAME; None without a model

    def serve(self) -> None:
        """Until the parent closes the connection, which raises one of CLOSED."""
        while True:
            method, arguments = self.connection.recv()
            try:
                result = getattr(self if method in vars(Child) else self.lammps, method)(*arguments)
                reply = Reply(result, None)
            except Exception as error:
                reply = Reply(None, getattr(error, "message", str(error)))
            flush_output()
            self.connection.send(reply)

    def expand(self, text: str) -> str:
        """Older releases have no method for this, but `print` does it."""
        if hasattr(self.lammps, "expand"):
            return self.lammps.expand(text)
        parts = re.split(r'(""".*?""")', text, flags=re.DOTALL)  # triple quotes cannot be nested
        return " ".join(part if part.startswith('"""') else self._printed(part) for part in parts)

    def masses(self) -> list[float]:
        pointer, types = self.lammps.extract_atom("mass"), self.lammps.extract_setting("ntypes")
        return pointer[1 : types + 1] if pointer else []

    def working_folder(self) -> str:
        return str(Path.cwd())

    def add_fix(self) -> None:
        self.lammps.command(f"fix {FIX_ID} all external pf/callback 1 1")
        self.lammps.command(f"fix_modify {FIX_ID} energy yes virial yes")
        self.lammps.set_fix_external_callback(FIX_ID, self._call_back, self)

    def use_model(self, factor: str | None) -> None:
        self.factor = factor

    def _printed(self, text: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            self.lammps.command(f'print """ {text} """ file "{folder}/text" screen no')
            return Path(folder, "text").read_text("utf-8", "replace").strip()

    def _call_back(
        self, _: Any, step: int, atoms: int, ids: Any, positions: Any, forces: Any
    ) -> None:
        try:
            self._set_forces(atoms, ids, positions, forces)
        except BaseException as error:
            # ctypes would swallow it, and LAMMPS would go on with the forces of the step before.
            if not isinstance(error, CLOSED):
                traceback.print_exc()
            flush_output()
            os._exit(1)

    def _set_forces(self, atoms: int, ids: Any, positions: Any, forces: Any) -> None:
        lammps, energy, virial = self.lammps, 0.0, np.zeros(6)
        if atoms:
            forces[:] = 0
        if atoms and self.factor and len(rows := self._present(ids)):
            low, high, xy, yz, xz, pbc, _ = lammps.extract_box()
            cell = np.diag(np.subtract(high, low)) + np.array([[0, 0, 0], [xy, 0, 0], [xz, yz, 0]])
            types = lammps.numpy.extract_atom("type", nelem=atoms).ravel()[rows]
            factor = self._value_of(self.factor)
            self.connection.send(Request(types, positions[rows], cell, np.array(pbc, bool), factor))
            forces[rows], energies, virial, atom_virials = self.connection.recv()
            energy = energies.sum()
            if atom_virials is not None:
                by_row = np.zeros((atoms, 7))
                by_row[rows] = np.column_stack([energies, atom_virials])
                lammps.fix_external_set_energy_peratom(FIX_ID, by_row[:, 0].tolist())
                lammps.fix_external_set_virial_peratom(FIX_ID, by_row[:, 1:].tolist())
        lammps.fix_external_set_energy_global(FIX_ID, energy)
        lammps.fix_external_set_virial_global(FIX_ID, virial.tolist())

    def _value_of(self, factor: str) -> float | None:
        """None for an atom-style variable."""
        if not factor.startswith("v_"):
            return float(factor)
        value = self.lammps.extract_variable(factor.removeprefix("v_"), "all")
        return value if isinstance(value, float) else None

    def _present(self, ids: Any) -> Any:
        """Rows by atom ID, an order that LAMMPS's sorting leaves alone.

        `fix gcmc` hides an atom by taking it out of the group `all`.
        """
        rows = np.flatnonzero(self.lammps.numpy.extract_atom("mask", nelem=len(ids)).ravel() & 1)
        return rows[np.argsort(ids.ravel()[rows], kind="stable")]
