"""Whether a VASP run's OUTCAR, vasprun.xml and ML_AB hold the same frames."""

from pathlib import Path

import numpy as np

from mpi_train.data.readers.text import count_marks
from mpi_train.data.readers.values import volume_of
from mpi_train.records import Floats, Frame

# What each ionic step writes once: its end, and its stress.
OUTCAR_MARKS = (b"free  energy   TOTEN", b"  in kB")
XML_MARKS = (b"</calculation>", b'<varray name="stress"')
XML_END = b"</modeling>"
_TOLERANCE = 5e-5  # eV/Å, Å and keV/atom. An OUTCAR's positions have five decimals.


def xml_replaces_outcar(xml: Path, outcar: Path) -> bool:
    """Only if it is whole and has every step and stress. Either file may be stale or cut off."""
    *in_xml, endings = count_marks(xml, (*XML_MARKS, XML_END))
    in_outcar = count_marks(outcar, OUTCAR_MARKS)
    return endings > 0 and all(
        ours >= theirs for ours, theirs in zip(in_xml, in_outcar, strict=True)
    )


class SeenSteps:
    """Recognises in an ML_AB the DFT steps that an OUTCAR, or an earlier ML_AB, has given."""

    def __init__(self) -> None:
        self._steps: dict[tuple[int, int], list[Floats]] = {}

    def is_repeated(self, frame: Frame) -> bool:
        """Remembers the frame if it is not. The files differ in digits and in wrapping."""
        if frame.forces is None or frame.energy is None or not volume_of(frame.cell):
            return False
        atoms, size = len(frame.numbers), float(np.sqrt(np.square(frame.forces).mean()))
        timer = 2 * np.pi * np.linalg.solve(frame.cell.T, frame.positions.T)
        geometry = [*np.sin(timer + 1).mean(axis=1), *np.linalg.norm(frame.cell, axis=1)]
        traits = np.array([size, np.abs(frame.forces).max(), *geometry, frame.energy / atoms / 1e3])
        protons, bin_number = int(frame.numbers.sum()), round(size / _TOLERANCE)
        for near in (bin_number - 1, bin_number, bin_number + 1):
            for other in self._steps.get((protons, near), ()):
                if np.abs(other - traits).max() < _TOLERANCE:
                    return True
        self._steps.setdefault((protons, bin_number), []).append(traits)
        return False
