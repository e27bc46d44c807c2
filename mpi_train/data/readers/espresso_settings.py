"""What the settings of a run of pw.x mean for its labels."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import atomic_masses, chemical_symbols

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.text import Lines
from mpi_train.data.readers.values import ATOMIC_NUMBERS, element_of_pseudopotential, number_of
from mpi_train.records import Floats, Frame

PULLED = "run under external forces (ATOMIC_FORCES)"
_FIELD = "run under an electric field ({})"
# How a line starts, and why the run then has energies that the atoms alone do not decide.
_BIASES = {
    r"External forces energy": PULLED,
    r"External force field information": "run under an external force field (nextffield)",
    r"PLUMED": "run under the bias of PLUMED",
    r"E field amplitude": _FIELD.format("tefield with eamp"),
    r"Intensity \(Ry a\.u\.\) :.*[1-9]": _FIELD.format("lelfield"),
    r"field strength +=": _FIELD.format("esm_efield"),
    r"Adding charged plate": "run beside a charged plate (gate)",
    r"Boundary Conditions: .*(?:Metal|smooth)": "run beside an electrode (esm_bc)",
    r">+ FCP|.*total charge of GC-SCF": "run at a fixed potential (lfcp or lgcscf)",
    r"constraint energy|lambda +=|External magnetic field|Magnetic field +=": (
        "run with a penalty or a field on its spins (constrained_magnetization or B_field)"
    ),
    r"-+2CHEM|OSCDFT": "run with constrained occupations (twochem or OS-CDFT)",
    r"Band Structure Calculation": "non-self-consistent run (calculation = 'nscf' or 'bands')",
}
_DISPERSION, _SOLVENT = "the dispersion correction (vdw_corr)", "the implicit solvent"
_SPIN_ORBIT, _EXACT = "spin-orbit coupling (lspinorb)", "the fraction of exact exchange"
_SCREENING, _PROJECTORS = "the screening of exact exchange", "the kind of Hubbard projectors"
_DEFAULTS = {_DISPERSION: "none", _SOLVENT: "none", _SPIN_ORBIT: "off"}
# How a line starts, and the setting and the value that it shows.
_SWITCHES = {
    r"Parameters for Dispersion": (_DISPERSION, "D2"),
    r"Parameters for DFT-D3|DFT-D3 Dispersion": (_DISPERSION, "D3"),
    r"TS-vdW initialization": (_DISPERSION, "TS"),
    r"mbdlib:|MBD wavefunction": (_DISPERSION, "MBD"),
    r"\* XDM dispersion": (_DISPERSION, "XDM"),
    r"3D-RISM info|Laue-RISM info": (_SOLVENT, "RISM"),
    r"Environ Module": (_SOLVENT, "Environ"),
    r"Non.* calculation with spin-orbit": (_SPIN_ORBIT, "on"),
    r"Atomic wfc used for .* NOT orthogonalized": (_PROJECTORS, "atomic"),
    r"Atomic wfc used for .* are orthogonalized": (_PROJECTORS, "ortho-atomic"),
    r"Beta functions used for": (_PROJECTORS, "pseudo"),
}
_SIGNS = (*_BIASES, *_SWITCHES)
_SIGN = re.compile("|".join(f"({sign})" for sign in _SIGNS))
_VALUE = re.compile(
    r"number of electrons += *(?P<electrons>\S+)(?: \(up: *(?P<up>\S+), down: *(?P<down>\S+)\))?"
    r"|EXX-fraction += *(?P<fraction>\S+)|EXX Screening parameter changed: *(?P<screening>\S+)"
    r"|(?P<functional>Exchange-correlation *=)|(?P<potential>PseudoPot\. #)"
    r"|(?P<magnetic>Starting magnetic structure|Noncollinear calculation)"
    r"|(?P<berry>In a\.u\.\(Ry\) +cartesian)"
)
# Versions from 7.1 name the species and its shell. Older ones have a table, or number the species.
_HUBBARD = re.compile(r"(U|J0?|alpha|beta)\( *(\w[\w-]*?)(?:-\d[spdf])?\)(?: *= *(\S+))?")
_HUBBARD_ROW = re.compile(r"(\S+) +[0-3]((?: +-?\d+\.\d{4}){4})$")
_HUBBARD_PAIR = re.compile(r"(\d+) +(\d+) +[\d.]+ +V = *(\S+)")
# One functional has several names, such as PBE and SLA PW PBX PBC, but one row of indices.
_FUNCTIONALS = {"1 1": "LDA", "1 4 3 4": "PBE", "1 4 10 8": "PBEsol", "6 4 8 4": "PBE0"}
_FUNCTIONALS |= {"1 4 12 4": "HSE", "1 3 1 3": "BLYP", "1 4 4 4": "revPBE", "1 4 2 2": "PW91"}
_SPECIES = re.compile(r"(\S+) +(\d+\.\d\d) +(\d+\.\d+|\*+) +(\w*) *\(")
_PULLS = re.compile(r"(?im)^[ \t]*ATOMIC_FORCES.*((?:\n\s*\w\S*(?:[ \t,]+[-+.\d]\S*){3}.*)+)")


class Species(NamedTuple):
    name: str
    number: int  # atomic
    valence: float


@dataclass
class Settings:
    """Of one run, as far as its output has been read."""

    input_text: str  # for the little that the output does not show. Empty if it was not kept.
    species: list[Species] = field(default_factory=list)
    bias: str | None = None  # why the run gives no labels
    _level: dict[str, str] = field(default_factory=_DEFAULTS.copy)
    _potentials: list[tuple[str, str]] = field(default_factory=list)  # file name, MD5 sum
    _hubbard: list[tuple[str, str, str]] = field(default_factory=list)  # species, symbol, eV
    _hubbard_pairs: list[tuple[int, int, str]] = field(default_factory=list)  # two atoms, eV
    _electrons: float | None = None
    _spin: float | None = 0.0  # None where the run finds it by itself
    _is_spin_fixed: bool = False

    @property
    def is_hybrid(self) -> bool:
        return _EXACT in self._level

    @cached_property
    def has_pulls(self) -> bool:
        """Whether the input has external forces."""
        card = _PULLS.search(re.sub(r"[!#].*", "", self.input_text))
        return bool(card and re.search(r"[ \t,][-+]?[0.]*[1-9]", card[1]))

    def note_line(self, text: str, line: int, lines: Lines) -> None:
        if match := _SIGN.match(text):
            sign = _SIGNS[(match.lastindex or 1) - 1]
            if sign in _BIASES:
                self.bias = self.bias or _BIASES[sign]
            elif self._level[_DISPERSION] != "MBD" or _SWITCHES[sign][1] != "TS":  # it uses TS
                self._level.update([_SWITCHES[sign]])
        elif match := _VALUE.match(text):
            self._note_value(match, line, lines)

    def note_header_line(self, text: str, line: int, lines: Lines) -> None:
        if text.startswith("atomic species") and "valence" in text:
            while row := _SPECIES.match(lines.ahead):
                lines.advance(1)
                self._add_species(row, line)
        elif row := _HUBBARD_ROW.match(text):
            values = zip(("U", "alpha", "J0", "beta"), row[2].split(), strict=True)
            self._hubbard += [(row[1], symbol, value) for symbol, value in values]
        elif row := _HUBBARD_PAIR.match(text):
            self._hubbard_pairs.append((int(row[1]) - 1, int(row[2]) - 1, row[3]))
        elif _HUBBARD.match(text):
            for symbol, name, value in _HUBBARD.findall(text):
                by_orbital = re.findall(r"\d+\.\d+", lines.ahead)
                self._hubbard += [(name, symbol, own) for own in ([value] if value else by_orbital)]

    def kinds_of(self, names: list[str]) -> list[Species]:
        known = {kind.name: kind for kind in self.species}
        for name in set(names) - set(known):  # the output has been trimmed of its table of species
            known[name] = Species(name, _element(name, "", "", 0, 0, 0), 0)
        return [known[name] for name in names]

    def account_for(
        self, frame: Frame, kinds: list[Species], moments: Floats | None, labeller: Labeller
    ) -> None:
        """`kinds` has each atom's species, and `moments` its moment in μB."""
        labeller.levels.assign(frame, self._level_of(kinds))
        if self._electrons is not None and self.species:
            charge = round(sum(kind.valence for kind in kinds) - self._electrons, 2)
            labeller.levels.note_state(frame, "charge", charge)
            if self._spin is not None:
                labeller.levels.note_state(frame, "spin (tot_magnetization)", self._spin)
        if moments is not None or self._spin == 0:
            labeller.levels.note_moments(
                frame, np.zeros(len(kinds)) if moments is None else moments
            )

    def _note_value(self, match: re.Match[str], line: int, lines: Lines) -> None:
        def number(name: str) -> float:
            return number_of(match[name], quoted(match.string), line)

        if match["electrons"]:
            self._electrons, self._is_spin_fixed = number("electrons"), bool(match["up"])
            self._spin = abs(number("up") - number("down")) if match["up"] else 0.0
        elif match["magnetic"] and not self._is_spin_fixed:
            self._spin = None
        elif match["fraction"] and number("fraction"):
            self._level[_EXACT] = match["fraction"]
            self._level.setdefault(_SCREENING, "0.106")  # printed only if the input gives it
        elif match["screening"]:
            self._level[_SCREENING] = f"{number('screening'):g}"
        elif match["berry"] and re.search("[1-9]", "".join(lines.peek(3)[0])):
            self.bias = _FIELD.format("lelfield")
        elif match["potential"] and not self.species:
            file, md5, *_ = [*lines.peek(2)[0], "", ""]
            self._potentials.append((Path(file).name, "".join(re.findall("[0-9a-f]{32}", md5))))
        elif match["functional"]:
            self._level["the functional"] = _functional(match.string, lines.ahead)

    def _add_species(self, row: re.Match[str], line: int) -> None:
        name, valence, stated = row[1], float(row[2]), row[4]
        file = "".join(file for file, _ in self._potentials[len(self.species) :][:1])
        mass = float(re.sub(r"\*+", "0", row[3]))
        number = _element(name, stated, file, mass, valence, line)
        # Hydrogen of a fractional charge commonly closes the bonds at the back of a slab.
        if stated == "Xx" or (number > 1 and not valence.is_integer()):
            self.bias = "run with a virtual atom, whose pseudopotential is that of no element"
        self.species.append(Species(name, number, valence))

    def _level_of(self, kinds: list[Species]) -> dict[str, str]:
        level = self._level.copy()
        if level[_DISPERSION] == "D3" and self.input_text:
            version = re.search(r"(?im)^[^!\n]*dftd3_version *= *(\d)", self.input_text)
            level["the damping of D3 (dftd3_version)"] = version[1] if version else "3"
        found: dict[str, set[str]] = defaultdict(set)
        present = set(kinds)
        for kind, (file, md5) in zip(self.species, self._potentials, strict=False):
            if kind in present:  # A file keeps its sum when it is renamed.
                setting = f"the pseudopotential of {chemical_symbols[kind.number]}"
                found[setting + " (by its MD5 sum)" * bool(md5)].add(md5 or file)
        level |= {setting: " and ".join(sorted(own)) for setting, own in found.items()}
        return level | self._hubbard_level(kinds)

    def _hubbard_level(self, kinds: list[Species]) -> dict[str, str]:
        elements = {kind.name: kind.number for kind in kinds}
        elements |= {str(index): kind.number for index, kind in enumerate(self.species, 1)}
        stated = [(elements.get(name), symbol, value) for name, symbol, value in self._hubbard]
        for one, other, value in self._hubbard_pairs:
            if one < len(kinds):
                stated.append((kinds[one].number, "U" if one == other else "V", value))
        terms: dict[int, set[str]] = {kind.number: set() for kind in kinds}
        for number, symbol, value in stated:
            if number in terms and (size := number_of(value, f"the Hubbard {symbol}")):
                terms[number].add(
                    f"{size:.2f} eV" if symbol == "U" else f"{symbol} = {size:.2f} eV"
                )
        return {
            f"the Hubbard U of {chemical_symbols[number]}": " and ".join(sorted(own)) or "0.00 eV"
            for number, own in terms.items()
        }


def _functional(text: str, next_text: str) -> str:
    if not (row := re.search(r"\(([ \d]+)\)", text + next_text)):
        return text.partition("=")[2].strip()[:60]
    indices = row[1].split() if " " in row[1] else row[1]  # version 4 has no spaces
    key = re.sub("( 0)+$", "", " ".join(indices))
    return _FUNCTIONALS.get(key, f"pw.x's ({key})")


def _element(name: str, stated: str, file: str, mass: float, valence: float, line: int) -> int:
    """A species may have any name, so its pseudopotential decides, if that names an element."""
    # Old ones have nothing there, or the start of a word: "ca" is carbon, and "ni" nitrogen.
    for text in ("" if stated.islower() else stated, file):
        if number := element_of_pseudopotential(text):
            return number
    # The elements whose symbols the name starts with, the longer first.
    starts = filter(str.isalpha, (name[:2].lower(), name[:1].lower()))
    possible = [z for z in map(ATOMIC_NUMBERS.get, starts) if z and z + 1 > valence]
    weighed = [number for number in possible if abs(atomic_masses[number] - mass) < 0.5]
    if not possible:
        problem = f"neither the species {quoted(name)} nor its pseudopotential names an element."
        raise Fault("unknown element", f"{problem} Use its symbol in ATOMIC_SPECIES.", line)
    return (weighed or possible)[0]
