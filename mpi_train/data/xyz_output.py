"""Extended XYZ as we write it. Each frame states its units, so no flag changes how it is read."""

import io
from collections.abc import Sequence

import ase.io
from ase import Atoms

from mpi_train.data.readers.units import LABEL_UNITS, LENGTH_UNIT


def as_extended_xyz(frames: Sequence[Atoms]) -> bytes:
    """Adds the units to each frame's `info`."""
    for atoms in frames:
        # A frame without labels says nothing of theirs: whoever labels it chooses the units.
        atoms.info = {key: value for key, value in atoms.info.items() if key not in LABEL_UNITS}
        atoms.info |= LENGTH_UNIT | (LABEL_UNITS if atoms.calc else {})
    text = io.StringIO()
    ase.io.write(text, frames, format="extxyz", parallel=False)
    return text.getvalue().encode(errors="replace")
