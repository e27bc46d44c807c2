"""Structure files in which ASE would guess an element, or fill a partly occupied site."""

import io
import re
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.text import read_text
from mpi_train.data.readers.values import BAD_SHAPE, element_of_kind

_FULL = 0.995  # of a site; a refinement's occupancy has an error in its third digit
FORMULA_PART = re.compile(r"([A-Z][a-z]?)(\d*)")
_TWO_CAPITALS = re.compile(r"[A-Z]{2}")


def poscar_with_symbols(path: Path) -> io.StringIO:
    """With a line of plain chemical symbols above the counts."""
    lines = "".join(read_text(path)).split("\n")
    words = _words(lines, 5)
    if words[0].isdigit():
        lines.insert(5, "")
        words = _species_of_vasp_4(path, lines[0], _counts(words))
    elif len(words) != len(counts := _counts(_words(lines, 6))):
        problem = f"the POSCAR names {len(words)} species, but line 7 counts {len(counts)}."
        raise Fault(BAD_SHAPE, f"{problem} Give one count for each.", 6)
    numbers = [element_of_kind(word.partition("/")[0], "line 6") for word in words]
    lines[5] = " ".join(chemical_symbols[number] for number in numbers)
    return io.StringIO("\n".join(lines))


def _words(lines: list[str], index: int) -> list[str]:
    if words := re.split("[!#]", "".join(lines[index : index + 1]))[0].split():
        return words
    raise Fault(CUT_OFF, "the POSCAR lacks its species or their counts. Complete it.", index + 1)


def _counts(words: list[str]) -> list[int]:
    """A remark may follow them."""
    return [int(word) for word in takewhile(str.isdigit, words)]


def _species_of_vasp_4(path: Path, title: str, counts: list[int]) -> list[str]:
    """From the POTCAR, as VASP takes them, or from a title that is nothing but their formula."""
    for other in filter(Path.is_file, (path.with_name("POTCAR"), path.with_name("OUTCAR"))):
        names = re.findall(r"TITEL *= *\S+ +(\S+)", "".join(read_text(other)))
        if len(names) == len(counts):
            return names
    parts = FORMULA_PART.findall(title)
    if len(parts) == len(counts) and not FORMULA_PART.sub("", title).strip():
        ratios = {count / int(own or 1) for (_, own), count in zip(parts, counts, strict=True)}
        if len(ratios) == 1 or not any(own for _, own in parts):
            return [symbol for symbol, _ in parts]
    raise Fault(
        None,
        f"the POSCAR does not name its elements, and its title {quoted(title)} is no plain list of"
        f" {len(counts)}. Write their symbols in a line above the counts.",
        6,
    )


def require_full_sites(labels: Iterable[str], occupancies: Iterable[Any]) -> None:
    for label, part in zip(labels, occupancies, strict=False):
        if not isinstance(part, str) and part < _FULL:  # a CIF has ? or . for the usual 1
            problem = f"the site {quoted(label)} is partly occupied ({part:g})."
            raise Fault("disordered", f"{problem} Give an ordered structure, such as a supercell.")


def require_clear_names(names: Iterable[str], mend: str) -> None:
    """Where elements follow only from atoms' names."""
    for name in names:
        short, long = name[:1], name[:2].capitalize()
        if _TWO_CAPITALS.match(name) and short in atomic_numbers and long in atomic_numbers:
            problem = f"the atom {quoted(name)} may be {long} or {short}."
            raise Fault("unknown element", f"{problem} {mend}")


def check_named_atoms(atoms: Any, has_elements: bool) -> None:
    """Of a PDB or GROMACS file."""
    names = [str(name) for name in atoms.arrays.get("atomtypes", ())]
    if (occupancies := atoms.arrays.get("occupancy")) is not None:
        # Simulation programs write zeros there.
        require_full_sites(names, np.where(occupancies > 0, occupancies, 1))
    if not has_elements:
        require_clear_names(set(names), "Give a file that states the elements.")
