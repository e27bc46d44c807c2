"""One structure and its neighbour list on the host, in the units used throughout."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]

GPA_PER_EV_A3 = 160.21766208
LABELS = ("energy", "forces", "stress")
LETTERS = "efs"  # of LABELS, in the names of metrics
SIX_COMPONENTS = [0, 4, 8, 1, 5, 6]  # of a flattened tensor, in NEP's order: xx yy zz xy yz zx


class Origin(NamedTuple):
    """Where a frame came from, for messages."""

    path: str
    frame: int  # counted from 0, as ASE does
    line: int = 0  # of the frame's first line, counted from 1; 0 where the format has no lines

    def __str__(self) -> str:
        line = f", line {self.line}" if self.line else ""
        return f"{self.path}{line}, frame {self.frame}"


@dataclass(slots=True)
class Frame:
    """A structure with the labels that it has."""

    numbers: Integers  # [atoms], atomic numbers
    positions: Floats  # [atoms, 3], Å
    cell: Floats  # [3, 3], Å, a lattice vector a row; zeros where there is none
    pbc: Flags  # [3]
    origin: Origin
    energy: float | None = None  # eV
    forces: Floats | None = None  # [atoms, 3], eV/Å
    stress: Floats | None = None  # [3, 3], eV/Å³, symmetric, positive when stretched (ASE's sign)
    weights: tuple[float, float, float] = (1.0, 1.0, 1.0)  # factors on the loss terms of LABELS
    config_type: str = ""
    isolated_atom: bool = False  # serves the reference energies instead of being trained on
    masked: Flags | None = None  # [atoms]: their forces are no labels, as after a constraint
    level: int = -1  # of theory: an index into the reader's notes, if the file states its settings
    settings: dict[str, str] | None = None  # those of that level which its own file states
    state: dict[str, float] | None = None  # its charge and spin, as far as they are stated
    is_left_out: bool = False  # its file's labels are no labels, so training passes over it
    remarks: tuple[str, ...] = ()  # what was left out of it, or read by a convention, for the log
    # The input's other per-frame keys and per-atom columns, read only on request.
    info: dict[str, Any] | None = None
    arrays: dict[str, NDArray[Any]] | None = None

    @property
    def has_labels(self) -> bool:
        return not (self.energy is None and self.forces is None and self.stress is None)


class Edges(NamedTuple):
    """Directed edges within a cutoff, sorted by centre atom. Both directions of a pair exist.

    An edge's vector is `positions[neighbour] - positions[centre] + shift @ cell`.
    """

    positions: Floats  # [atoms, 3], Å, wrapped into the cell so that shifts stay small
    degree: NDArray[np.int32]  # [atoms], edges whose centre is this atom
    neighbour: NDArray[np.int32]  # [edges]
    shift: NDArray[np.int16]  # [edges, 3], in lattice vectors
