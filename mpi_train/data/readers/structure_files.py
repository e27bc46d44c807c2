"""Structure files in which ASE would guess an element, or fill a partly occupied site."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.text import read_text
from mpi_train.data.readers.values import element_of_kind

_FULL = 0.995  # of a site; a refinement's occupancy has an error in its third digit
_FORMULA_PART = re.compile(r"([A-Z][a-z]?)(\d*)")
_TWO_CAPITALS = re.compile(r"[A-Z]{2}")
_RHOMBOHEDRAL_GROUPS = (146, 148, 155, 160, 161, 166, 167)


def poscar_with_symbols(path: Path) -> io.StringIO:
    """With a line of plain chemical symbols above the counts."""
    lines = "".join(read_text(path)).split("\n")
    words = re.split("[!#]", lines[5])[0].split()
    if words[0].isdigit():
        lines.insert(5, "")
        words = _species_of_vasp_4(path, lines[0], [int(word) for word in words if word.isdigit()])
    numbers = [element_of_kind(word.partition("/")[0], "line 6") for word in words]
    lines[5] = " ".join(chemical_symbols[number] for number in numbers)
    return io.StringIO("\n".join(lines))


def _species_of_vasp_4(path: Path, title: str, counts: list[int]) -> list[str]:
    """From the POTCAR, as VASP takes them, or from a title that is nothing but their formula."""
    for other in filter(Path.is_file, (path.with_name("POTCAR"), path.with_name("OUTCAR"))):
        names = re.findall(r"TITEL *= *\S+ +(\S+)", "".join(read_text(other)))
        if len(names) == len(counts):
            return names
    parts = _FORMULA_PART.findall(title)
    if len(parts) == len(counts) and not _FORMULA_PART.sub("", title).strip():
        ratios = {count / int(own or 1) for (_, own), count in zip(parts, counts, strict=True)}
        if len(ratios) == 1 or not any(own for _, own in parts):
            return [symbol for symbol, _ in parts]
    raise Fault(
        None,
        f"the POSCAR does not name its elements, and its title {quoted(title)} is no plain list of"
        f" {len(counts)}. Write their symbols in a line above the counts.",
        6,
    )


def cif_structures(path: Path) -> Iterator[Any]:
    from ase.io.cif import CIFBlock, parse_cif

    for block in parse_cif(io.StringIO("".join(read_text(path)))):
        if not block.has_structure():
            continue
        tags = dict(block) | {"_atom_site_type_symbol": _cif_symbols(block)}
        labels = block.get("_atom_site_label", tags["_atom_site_type_symbol"])
        require_full_sites(labels, tags.pop("_atom_site_occupancy", ()))
        if _has_second_setting(block):
            tags["_symmetry_space_group_setting"] = 2
        own = CIFBlock(block.name, tags)
        atoms = own.get_atoms()
        if atoms.has("spacegroup_kinds"):
            _require_every_site(own, atoms, labels)
        yield atoms


def _cif_symbols(block: Any) -> list[str]:
    """ASE takes FE for fluorine."""
    types = block.get("_atom_site_type_symbol")
    names = [str(name) for name in types or block["_atom_site_label"]]
    formula = {own for own, _ in _FORMULA_PART.findall(str(block.get("_chemical_formula_sum", "")))}
    symbols = []
    for name in names:
        short, long = name[:1].upper(), name[:2].capitalize()
        if not types and (long in formula) != (short in formula):
            name = long if long in formula else short
        elif not types:
            require_clear_names([name], "Add the column _atom_site_type_symbol.")
        symbols.append(long if long in atomic_numbers and len(name) > 1 else name)
    return symbols


def _has_second_setting(block: Any) -> bool:
    """The second origin, or rhombohedral axes. ASE sees neither in a file without operations."""
    if any("_xyz" in tag for tag in block) or not (cell := block.get_cellpar()):
        return False
    names = (str(block[tag]) for tag in block if "name_h-m" in tag or "system_code" in tag)
    if any(re.search(r"(?:^2|: ?2| Z)$", name) for name in names):
        return True
    is_rhombohedral = math.isclose(cell[3], cell[5], abs_tol=0.1)  # hexagonal axes have 90 and 120
    return is_rhombohedral and block.get_spacegroup(True).no in _RHOMBOHEDRAL_GROUPS


def _require_every_site(block: Any, atoms: Any, labels: list[str]) -> None:
    """ASE drops a site that coincides with an earlier one."""
    fractions = atoms.get_scaled_positions()
    listed = block.get_unsymmetrized_structure()
    for site in np.setdiff1d(np.arange(len(listed)), atoms.arrays["spacegroup_kinds"]):
        gaps = (fractions - listed.get_scaled_positions()[site] + 0.5) % 1 - 0.5
        if atoms.numbers[np.abs(gaps).max(axis=1).argmin()] != listed.numbers[site]:
            problem = f"the site {quoted(labels[site])} is shared by several elements."
            raise Fault("disordered", f"{problem} Give an ordered structure.")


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
