"""POSCAR, PDB and CIF files, where ASE would guess an element or a setting, or fill a site."""

import io
import math
import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols

from mpi_train.data.readers.notes import CUT_OFF, Fault, quoted
from mpi_train.data.readers.text import read_text
from mpi_train.data.readers.values import BAD_SHAPE, element_of_kind

_FULL = 0.995  # of a site; a refinement's occupancy has an error in its third digit
_FORMULA_PART = re.compile(r"([A-Z][a-z]?)(\d*)")
_TWO_CAPITALS = re.compile(r"[A-Z]{2}")
_SETTING = "_symmetry_space_group_setting"
_OPERATIONS = re.compile(r"_(?:space_group_symop[_.]operation|symmetry_equiv_pos_as)_xyz")
_MONOCLINIC, _WITH_OTHER_AXES = range(3, 16), range(3, 75)
_RHOMBOHEDRAL = (146, 148, 155, 160, 161, 166, 167)
_WITH_TWO_ORIGINS = {48, 50, 59, 68, 70, 85, 86, 88, 125, 126, 129, 130, 133, 134, 137, 138, 141}
_WITH_TWO_ORIGINS |= {142, 201, 203, 222, 224, 227, 228}
_FORMER_NAMES = {"abm2": "aem2", "aba2": "aea2", "cmca": "cmce", "cmma": "cmme", "ccca": "ccce"}
_ORIGIN = re.compile(r"(?:^|: ?)([12])$| ([SZ])$")
_LIST_OPERATIONS = "Save the file with its symmetry operations, or in P 1."
_STATE_TYPES = "Add the column _atom_site_type_symbol."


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


def _require_full_sites(labels: Iterable[str], occupancies: Iterable[Any]) -> None:
    for label, part in zip(labels, occupancies, strict=False):
        if not isinstance(part, str) and part < _FULL:  # a CIF has ? or . for the usual 1
            problem = f"the site {quoted(label)} is partly occupied ({part:g})."
            raise Fault("disordered", f"{problem} Give an ordered structure, such as a supercell.")


def _require_clear_names(names: Iterable[str], mend: str) -> None:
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
        _require_full_sites(names, np.where(occupancies > 0, occupancies, 1))
    if not has_elements:
        _require_clear_names(set(names), "Give a file that states the elements.")


def cif_structures(path: Path) -> Iterator[Any]:
    from ase.io.cif import CIFBlock, parse_cif

    for block in parse_cif(io.StringIO("".join(read_text(path)))):
        if not any(tag in block for tag in ("_atom_site_fract_x", "_atom_site_cartn_x")):
            continue
        tags: dict[str, Any] = dict(block) | {"_atom_site_type_symbol": _symbols(block)}
        labels = block.get("_atom_site_label", tags["_atom_site_type_symbol"])
        _require_full_sites(labels, tags.pop("_atom_site_occupancy", ()))
        _require_placed_atoms(block, labels)
        own = CIFBlock(block.name, tags)
        if own.get_cellpar():
            own = CIFBlock(block.name, _with_clear_symmetry(own))
        atoms = own.get_atoms()
        if atoms.has("spacegroup_kinds"):
            _require_every_site(own, atoms, labels)
        yield atoms


def _symbols(block: Any) -> list[str]:
    """ASE takes FE for fluorine, and WAT, which is water, for tungsten."""
    types = block.get("_atom_site_type_symbol")
    formula = {own for own, _ in _FORMULA_PART.findall(str(block.get("_chemical_formula_sum", "")))}
    symbols = []
    for name in map(str, types or block["_atom_site_label"]):
        short, long = name[:1].upper(), name[:2].capitalize()
        if not long.isalpha() or long == short:
            symbol = short
        elif not types and (long in formula) != (short in formula):
            symbol = long if long in formula else short
        else:
            _require_clear_names([] if types else [name], _STATE_TYPES)
            # Ow and Hw are the atoms of water.
            symbol = short if long not in atomic_numbers and short in "HCNO" else long
        if symbol != "D" and not atomic_numbers.get(symbol):
            mend = "Write its chemical symbol." if types else _STATE_TYPES
            raise Fault("unknown element", f"the atom {quoted(name)} names no element. {mend}")
        symbols.append(symbol)
    return symbols


def _require_placed_atoms(block: Any, labels: list[str]) -> None:
    for tag, is_unplaced, what in (
        ("calc_flag", lambda flag: flag == "dum", "is a dummy, without a real position"),
        ("attached_hydrogens", lambda n: n not in (0, ".", "?"), "has hydrogens without positions"),
    ):
        for label, value in zip(labels, block.get(f"_atom_site_{tag}", ()), strict=False):
            if is_unplaced(value):
                problem = f"the site {quoted(label)} {what} (_atom_site_{tag})."
                raise Fault("incomplete structure", f"{problem} Give every atom its position.")


def _with_clear_symmetry(block: Any) -> dict[str, Any]:
    """Its tags, such that ASE applies the operations that the file means."""
    if any(map(_OPERATIONS.fullmatch, block)):
        # They are complete. ASE would look the group up by its name, which it may not know.
        about_group = re.compile("name_h-m|it_number|tables_number|setting|crystal_system")
        kept = {tag: block[tag] for tag in block if not about_group.search(tag)}
        return kept | {"_space_group_it_number": 1}
    tags = dict(block) | {_SETTING: block.get(_SETTING, 1)}
    names = [str(block[tag]).strip() for tag in block if "name_h-m" in tag or "system_code" in tag]
    group, angles = type(block)(block.name, tags).get_spacegroup(True), block.get_cellpar()[3:]
    for name in (str(block[tag]) for tag in block if "name_h-m" in tag and block[tag] != "?"):
        own, usual = _short_name(name), _short_name(group.symbol)
        if own[:1] != usual[:1] or (own != usual and group.no in _WITH_OTHER_AXES):
            problem = f"{quoted(name)} is not the standard setting ({group.symbol}) of its group."
            raise Fault("unclear symmetry", f"{problem} {_LIST_OPERATIONS}")
    if group.no in _MONOCLINIC and not np.allclose(angles[::2], 90, atol=0.1):
        problem = f"the space group {group.symbol} needs b as the unique axis."
        raise Fault("unclear symmetry", f"{problem} {_LIST_OPERATIONS}")
    if group.no in _RHOMBOHEDRAL:  # hexagonal axes have 90 and 120 degrees
        tags[_SETTING] = 2 if math.isclose(angles[0], angles[2], abs_tol=0.1) else 1
    elif group.no in _WITH_TWO_ORIGINS and _SETTING not in block:
        if stated := next(filter(None, map(_ORIGIN.search, names)), None):
            tags[_SETTING] = 2 if stated[0][-1] in "2Z" else 1
        else:
            tags[_SETTING] = _evident_origin(block, group.symbol)
    return tags


def _short_name(name: str) -> str:
    """Such as p21/c for P 1 21/c 1, and pnma for P 21/n 21/m 21/a."""
    words = re.sub(r"[_()]|:.*| [SZ]$", "", name).lower().split()
    if len(words) == 4 and words[1] == words[3] == "1":
        words = words[::2]
    elif len(words) == 4:
        words = [word.rpartition("/")[2] for word in words]
    short = "".join(words)
    return _FORMER_NAMES.get(short, short)


def _evident_origin(block: Any, symbol: str) -> int:
    """About the wrong origin, sites lose their symmetry, so that there are more atoms."""
    first, second = (
        len(type(block)(block.name, dict(block) | {_SETTING: origin}).get_atoms())
        for origin in (1, 2)
    )
    if first == second:
        problem = f"the space group {symbol} has two origins, and the file does not say which."
        raise Fault("unclear symmetry", f"{problem} Write '{symbol} :1' or '{symbol} :2'.")
    return 1 if first < second else 2


def _require_every_site(block: Any, atoms: Any, labels: list[str]) -> None:
    """ASE drops a site that coincides with an earlier one."""
    fractions = atoms.get_scaled_positions()
    listed = block.get_unsymmetrized_structure()
    for site in np.setdiff1d(np.arange(len(listed)), atoms.arrays["spacegroup_kinds"]):
        gaps = (fractions - listed.get_scaled_positions()[site] + 0.5) % 1 - 0.5
        if atoms.numbers[np.abs(gaps).max(axis=1).argmin()] != listed.numbers[site]:
            problem = f"the site {quoted(labels[site])} is shared by several elements."
            raise Fault("disordered", f"{problem} Give an ordered structure.")
