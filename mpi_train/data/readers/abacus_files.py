"""The files beside an ABACUS log: INPUT, STRU and MD_dump."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.units import Bohr

from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.units import stress_of_kbar
from mpi_train.data.readers.values import check_atom_count, count_of, number_of, table_of
from mpi_train.records import Floats

LOG_NAME = re.compile(r"running_([\w-]+)\.log")
_COPIES_OF_INPUT = ("INPUT.info", "INPUT")  # in the output folder
_COMMENT = re.compile(r"#|(?<!\S)//")
_BLOCK_TITLE = re.compile(r"(?:ATOMIC|NUMERICAL|LATTICE|ABFS|PAW)_[A-Z_]+")


class Structure(NamedTuple):
    kinds: tuple[str, ...]  # [atoms], the names of their types
    cell: Floats  # [3, 3], Å
    positions: Floats  # [atoms, 3], Å

    def is_close_to(self, other: "Structure") -> bool:
        """Within the six digits that a log gives of a cell, and but for lattice vectors."""
        tolerance = 2e-5 * np.abs(self.cell).max()
        if self.kinds != other.kinds or np.abs(self.cell - other.cell).max() > tolerance:
            return False
        shifts = self.positions - other.positions
        shifts -= np.rint(shifts @ np.linalg.pinv(self.cell)) @ self.cell
        return bool(np.abs(shifts).max() <= 3 * tolerance)


class Stru(NamedTuple):
    structure: Structure
    pseudopotentials: dict[str, str]  # kind: file
    orbitals: dict[str, str]


class Snapshot(NamedTuple):
    """A step of MD_dump."""

    number: int
    structure: Structure
    forces: Floats | None  # [atoms, 3], eV/Å
    stress: Floats | None  # [3, 3], eV/Å³, without the atoms' kinetic part


def abacus_files(log: Path) -> list[Path]:
    paths = [log, input_of(log), stru_of(log), log.with_name("MD_dump")]
    return [path for path in paths + sorted(log.parent.glob("STRU_ION*_D")) if path.is_file()]


def copies_of_input(log: Path) -> list[Path]:
    return [path for path in map(log.with_name, _COPIES_OF_INPUT) if path.is_file()]


def input_of(log: Path) -> Path:
    return log.resolve().parent.parent / "INPUT"


def stru_of(log: Path) -> Path:
    return input_of(log).parent / read_input(input_of(log)).get("stru_file", ["STRU"])[0]


def read_input(path: Path) -> dict[str, list[str]]:
    """Each keyword's words. Empty if the file is missing."""
    return {row[0].lower(): row[1:] for row in _rows_of(path) if len(row) > 1}


def _rows_of(path: Path) -> Iterator[list[str]]:
    """Each line's words before any comment, as far as the file can be read."""
    if path.is_file():
        with suppress(Fault), Lines(path) as lines:
            yield from filter(None, (_COMMENT.split(text)[0].split() for text, _ in lines))


def own_input(log: Path, calculation: str) -> dict[str, list[str]]:
    """The keywords of the log's run. Empty if a later run has replaced them.

    ABACUS's own copy comes first, since users edit theirs.
    """
    for path in [*copies_of_input(log), input_of(log)]:
        parameters = read_input(path)
        asked = parameters.get("calculation", ["scf"])[0]
        folder = f"OUT.{parameters.get('suffix', ['ABACUS'])[0]}"
        is_beside = path != input_of(log) or log.resolve().parent.name == folder
        # A band structure's INPUT often replaces that of the SCF run before it.
        if parameters and is_beside and calculation == {"nscf": "scf"}.get(asked, asked):
            return parameters
    return {}


def read_stru(path: Path) -> Stru | None:
    """None unless it is whole, and gives lattice vectors and Direct or Cartesian positions.

    The log has the other forms, as ABACUS understood them.
    """
    blocks: dict[str, list[list[str]]] = {}
    block: list[list[str]] = []
    for words in _rows_of(path):
        if _BLOCK_TITLE.fullmatch(words[0]):
            block = blocks.setdefault(words[0], [])
        else:
            block.append(words)
    with suppress(Fault, LookupError, StopIteration):
        species = blocks["ATOMIC_SPECIES"]
        orbitals = zip(species, blocks.get("NUMERICAL_ORBITAL", []), strict=False)
        return Stru(
            _structure_of(blocks),
            {row[0]: row[2] for row in species if len(row) > 2},
            {row[0]: file for row, (file, *_) in orbitals},
        )
    return None


def _structure_of(blocks: dict[str, list[list[str]]]) -> Structure:
    scale = number_of(blocks["LATTICE_CONSTANT"][0][0], "the lattice constant") * Bohr
    cell = scale * vectors_of([blocks["LATTICE_VECTORS"][axis] for axis in range(3)], "the cell")
    rows = iter(blocks["ATOMIC_POSITIONS"])
    basis = {"direct": cell, "cartesian": scale * np.eye(3)}[next(rows)[0].lower()]
    kinds: list[str] = []
    sites: list[list[str]] = []
    for _ in blocks["ATOMIC_SPECIES"]:
        kind, _magnetism, count = (next(rows)[0], next(rows), next(rows)[0])
        if count != "0":
            sites += [next(rows) for _ in range(count_of(count))]
            kinds += [kind] * int(count)
    check_atom_count(len(kinds))
    return Structure(tuple(kinds), cell, vectors_of(sites, "the positions") @ basis)


def read_dump(path: Path) -> Iterator[Snapshot | Fault]:
    """A fault stands for a step that is damaged or cut off."""
    with Lines(path) as lines:
        block: list[str] = []
        start = 0
        for text, line in lines:
            if text.startswith("MDSTEP"):
                if block:
                    yield _snapshot(block, start)
                block, start = [], line
            # Without its line end, a line may have lost digits of its last number.
            block.append(text.rpartition(" ")[0] if line == lines.unfinished_line else text)
        if block:
            yield _snapshot(block, start)


def _snapshot(block: list[str], line: int) -> Snapshot | Fault:
    what = f"the step at line {line} of MD_dump"
    rows = [text.split() for text in block]
    has_stress = "".join(block[6:7]).startswith("VIRIAL")
    first = 11 if has_stress else 7
    number = re.fullmatch(r"MDSTEP: *(\d{1,12})", block[0])
    if len(rows) <= first or not number or len(rows[1]) < 2:
        return Fault(CUT_OFF, f"{what} is not whole. It starts with {quoted(block[0])}.")
    try:
        scale = number_of(rows[1][1], what)
        # Before version 3.1.4, it is in Bohr, and is the unit of the positions too.
        scale, unit = (scale, 1.0) if "Angstrom" in rows[1] else (scale * Bohr, scale * Bohr)
        positions = unit * vectors_of(rows[first:], what, 2)
        kinds = tuple(row[1] for row in rows[first:])
        return Snapshot(
            int(number[1]),
            Structure(kinds, scale * vectors_of(rows[3:6], what), positions),
            vectors_of(rows[first:], what, 5) if "FORCE" in rows[first - 1] else None,
            stress_of_kbar(vectors_of(rows[7:10], what)) if has_stress else None,
        )
    except Fault as fault:
        return fault


def vectors_of(rows: list[list[str]], what: str, first: int = 0, line: int = 0) -> Floats:
    """[rows, 3], from the column `first` on."""
    return table_of([" ".join(row[first : first + 3]) for row in rows], 3, what, line)
