"""CP2K's input, or a restart file, which has the same form. It fills the gaps of the output."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpi_train.data.readers.cp2k_units import factor_of
from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import parse_float
from mpi_train.records import Flags, Floats

_LONGEST_LINE, _MOST_INCLUDED, _DEEPEST = 1000, 100, 20
_VARIABLE = re.compile(r"\$\{(\w+)(?:-([^}]*))?\}|\$(\w+)")
_YES = ("", "T", "TRUE", ".TRUE.", "Y", "YES", "ON", "1")
_AXES = "XYZ"
_SUBSYS = "FORCE_EVAL/SUBSYS"


@dataclass
class Section:
    parameter: str = ""  # as the H of &KIND H
    lines: list[list[str]] = field(default_factory=list)  # each a keyword and its values
    parts: dict[str, list["Section"]] = field(default_factory=dict)

    def every(self, path: str) -> list["Section"]:
        found = [self]
        for name in path.split("/"):
            found = [part for section in found for part in section.parts.get(name, [])]
        return found

    def at(self, path: str) -> "Section":
        """The first such section, or an empty one."""
        return next(iter(self.every(path)), Section())

    def words(self, *keywords: str) -> list[str] | None:
        return next((line[1:] for line in self.lines if line[0].upper() in keywords), None)

    def text(self, *keywords: str) -> str:
        return " ".join(self.words(*keywords) or []).strip("\"'")

    def is_on(self, keyword: str, default: bool = False) -> bool:
        return default if self.words(keyword) is None else self.text(keyword).upper() in _YES


class Cp2kInput:
    """Without a path it states nothing."""

    def __init__(self, path: Path | None = None) -> None:
        self.root = Section()
        self.paths: list[Path] = []  # with those that it includes
        if path:
            with suppress(Fault):  # it is not text
                self._parse(path)

    @property
    def project(self) -> str:
        return Path(self.root.at("GLOBAL").text("PROJECT", "PROJECT_NAME")).name

    @property
    def run_type(self) -> str:
        return self.root.at("GLOBAL").text("RUN_TYPE").upper()

    @property
    def periodicity(self) -> str:
        poisson = self.root.at("FORCE_EVAL/DFT/POISSON")
        return poisson.text("PERIODIC") or self._cell_section.text("PERIODIC") or _AXES

    @property
    def _cell_section(self) -> Section:
        """A file that is meant to be included has only the inner sections."""
        paths = f"{_SUBSYS}/CELL", "SUBSYS/CELL", "CELL"
        return next((found for path in paths for found in self.root.every(path)), Section())

    @property
    def changes_cell(self) -> bool:
        ensemble = self.root.at("MOTION/MD").text("ENSEMBLE").upper()
        is_pressed = self.run_type in ("MD", "MOLECULAR_DYNAMICS", "") and has_barostat(ensemble)
        return is_pressed or self.run_type in ("CELL_OPT", "CELL_OPTIMIZATION")

    @property
    def takes_cell_of_restart(self) -> bool:
        """A restart file keeps that section, but has the cell that was really used."""
        restart = self.root.at("EXT_RESTART")
        if self.paths and self.paths[0].suffix == ".restart":
            return False
        return restart.is_on("RESTART_CELL", restart.is_on("RESTART_DEFAULT", bool(restart.lines)))

    def unit(self, section: str) -> str:
        """Of TRAJECTORY or FORCES, if one is stated."""
        return self.root.at(f"MOTION/PRINT/{section}").text("UNIT")

    def cell(self) -> Floats | None:
        """[3, 3], Å. None unless the &CELL section states it."""
        from ase.geometry import cellpar_to_cell

        section = self._cell_section
        if section.words("CELL_FILE_NAME"):
            return None

        def lengths(keyword: str) -> Floats:
            unit, numbers = _with_unit(section.text(keyword))
            return factor_of("length", unit or "angstrom") * numbers

        with suppress(Fault, ValueError, AssertionError), np.errstate(all="ignore"):
            if section.words("ABC"):
                unit, angles = _with_unit(section.text("ALPHA_BETA_GAMMA", "ANGLES") or "90 90 90")
                angles = np.degrees(angles) if unit.lower() == "rad" else angles
                cell = cellpar_to_cell([*lengths("ABC"), *angles])
            else:
                cell = np.array([lengths(keyword) for keyword in "ABC"])
            cell *= _with_unit(section.text("MULTIPLE_UNIT_CELL") or "1 1 1")[1][:, None]
            return cell if np.isfinite(cell).all() else None
        return None

    def kinds_of_atoms(self) -> list[str]:
        """In capitals, as CP2K compares them. Empty if the atoms come from another file."""
        names = (line[0].upper() for line in self.root.at(f"{_SUBSYS}/COORD").lines)
        return [name for name in names if name not in ("SCALED", "UNIT")]

    def kinds(self) -> dict[str, Section]:
        return {kind.parameter.upper(): kind for kind in self.root.every(f"{_SUBSYS}/KIND")}

    def fixed(self, atoms: int) -> Flags:
        """[atoms, 3]"""
        is_fixed = np.zeros((atoms, 3), dtype=bool)
        for section in self.root.every("MOTION/CONSTRAINT/FIXED_ATOMS"):
            components = section.text("COMPONENTS_TO_FIX").upper() or _AXES
            lists = (" ".join(line[1:]) for line in section.lines if line[0].upper() == "LIST")
            for first, last in re.findall(r"(\d{1,9})(?:\s*\.\.\s*(\d{1,9}))?", " ".join(lists)):
                is_fixed[int(first) - 1 : int(last or first)] |= [a in components for a in _AXES]
        return is_fixed

    def _parse(self, path: Path) -> None:
        stack = [self.root]
        for text in self._expanded(path, path.parent, {}):
            first, *rest = text.split()
            if first.upper() == "&END":
                del stack[max(len(stack) - 1, 1) :]
            elif not first.startswith("&"):
                stack[-1].lines.append([first, *rest])
            elif len(stack) < _DEEPEST:
                section = Section(" ".join(rest).strip("\"'"))
                stack[-1].parts.setdefault(first[1:].upper(), []).append(section)
                stack.append(section)

    def _expanded(self, path: Path, folder: Path, variables: dict[str, str]) -> Iterator[str]:
        """The lines after CP2K's preprocessor. A file that is not here is passed over."""
        if len(self.paths) >= _MOST_INCLUDED or not path.is_file():
            return
        self.paths.append(path)
        is_skipped, begun = False, ""

        def value(match: re.Match[str]) -> str:
            return variables.get((match[1] or match[3]).upper(), match[2] or "")

        with Lines(path) as lines:
            for raw, _ in lines:
                text = _VARIABLE.sub(value, re.split("[#!]", raw[:_LONGEST_LINE])[0]).strip()
                text, begun = (begun + text)[:_LONGEST_LINE], ""
                tag, rest, *_ = *text.split(None, 1), "", ""
                if (tag := tag.upper()) == "@ENDIF":
                    is_skipped = False
                elif is_skipped or not text:
                    continue
                elif text.endswith("\\"):
                    begun = text[:-1] + " "
                elif tag.startswith("@IF"):
                    is_skipped = not _holds(text[3:])
                elif tag == "@SET":
                    name, content, *_ = *rest.split(None, 1), "", ""
                    variables[name.upper()] = content
                elif tag == "@INCLUDE":
                    yield from self._expanded(folder / rest.strip("\"'")[:250], folder, variables)
                else:
                    yield text


def has_barostat(ensemble: str) -> bool:
    return ensemble.startswith(("NP", "MSST", "HYDROSTATICSHOCK"))


def _holds(condition: str) -> bool:
    sides = [side.strip(" ()") for side in re.split("(==|/=)", condition, maxsplit=1)]
    if len(sides) == 1:
        return sides[0] not in ("", "0")
    return (sides[0].upper() == sides[2].upper()) == (sides[1] == "==")


def _with_unit(text: str) -> tuple[str, Floats]:
    """Of `[unit] x y z`."""
    unit, _, numbers = text.replace(",", " ").rpartition("]")
    x, y, z = map(parse_float, numbers.split())
    return unit.strip("[ "), np.array([x, y, z])
