"""What the LAMMPS of `child.py` sends to its parent."""

from typing import Any, NamedTuple

from mpi_train.records import Flags, Floats, Integers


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
