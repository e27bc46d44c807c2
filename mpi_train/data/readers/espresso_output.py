"""The output of Quantum ESPRESSO's pw.x."""

from collections.abc import Iterator
from pathlib import Path

from mpi_train.data.readers.ase_files import read_with_ase
from mpi_train.data.readers.labels import Labeller
from mpi_train.records import Frame


def read_espresso_output(path: Path, labeller: Labeller) -> Iterator[Frame]:
    return read_with_ase(path, "espresso-out", labeller)
