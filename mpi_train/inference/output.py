"""The file that `predict` writes. It replaces no input, and no label is lost with an older file."""

import contextlib
import hashlib
import io
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import ase.io
import numpy as np
from ase import Atoms

from mpi_train.data.readers.units import LABEL_UNITS
from mpi_train.errors import InputError
from mpi_train.files import explaining_write_errors, move_aside, replacing
from mpi_train.inference.prediction_file import OWN_KEYS, is_as_written

LABEL_WORDS = re.compile("energ|forc|stress|virial", re.IGNORECASE)
LONGEST_LINE = 1 << 22  # characters


class PredictionFile:
    """Until `finish`, its text is in a file without a name, so that a killed job leaves nothing."""

    _text: IO[bytes]

    def __init__(self, path: Path) -> None:
        """Touches no disk, so every rank may have one. Only one of them calls `open`."""
        self.path, self.scratch_folder = path, Path()
        self._open_files = contextlib.ExitStack()

    def open(self) -> None:
        self.path = path = self.path.expanduser()
        if path.suffix not in (".xyz", ".extxyz"):
            raise InputError(f"--output {path} will be extended XYZ. End its name with .xyz.")
        # Not the system's temporary folder, which may be in memory.
        self.scratch_folder = next(folder for folder in path.parents if folder.exists())
        with explaining_write_errors(path):
            text = tempfile.TemporaryFile(dir=self.scratch_folder)  # noqa: SIM115
        self._text = self._open_files.enter_context(text)

    def write(self, text: bytes) -> None:
        with explaining_write_errors(self.path):
            self._text.write(text)

    def finish(self) -> None:
        with explaining_write_errors(self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(self.path) as stream:
            self._text.seek(0)
            shutil.copyfileobj(self._text, stream)
            if self.path.exists() and not self._supersedes_the_old_file():
                move_aside(self.path, "it holds data that the new output does not")

    def close(self) -> None:
        with contextlib.suppress(OSError):  # of a full disk, which `write` has reported
            self._open_files.close()

    def _supersedes_the_old_file(self) -> bool:
        """Only an unedited output is superseded, and only if all its labels are written again."""
        old_labels = set()
        try:
            with self.path.open(encoding="utf-8") as old:
                start = old.readline(LONGEST_LINE) + old.readline(LONGEST_LINE)
                if not re.search("predicted_by=|selected_with=", start):
                    return not start
                for atoms in _frames_in(old):
                    if not is_as_written(atoms):
                        return False
                    old_labels |= _label_digests(atoms)
            new = _frames_in(io.TextIOWrapper(self._text, "utf-8")) if old_labels else ()
            return old_labels <= set(itertools.chain.from_iterable(map(_label_digests, new)))
        except Exception:  # ASE fails in many ways on an edited file
            return False


def _frames_in(stream: IO[str]) -> Iterator[Atoms]:
    stream.seek(0)
    yield from ase.io.iread(stream, ":", format="extxyz", parallel=False)
    if stream.read().strip():  # ASE stops at a blank line
        raise ValueError("more text follows the frames")


def _label_digests(atoms: Atoms) -> set[bytes]:
    """One for each key that may be a label, together with its structure."""
    structure = atoms.numbers.tobytes() + atoms.positions.tobytes() + atoms.cell.array.tobytes()
    return {
        hashlib.sha256(structure + repr((key, np.asarray(value).tolist())).encode()).digest()[:16]
        for key, value in (*atoms.info.items(), *atoms.arrays.items())
        if key not in OWN_KEYS and key not in LABEL_UNITS and LABEL_WORDS.search(key)
    }
