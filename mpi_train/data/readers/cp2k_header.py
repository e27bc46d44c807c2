"""What CP2K's output says of a whole run: its type, atoms, cell and settings."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from mpi_train.data.readers.cp2k_units import factor_of
from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.values import elements_of, number_of, table_of
from mpi_train.records import Flags, Floats, Integers

SINGLE_POINTS = ("ENERGY", "ENERGY_FORCE", "NONE", "")
FIELD = "an electric field (EFIELD or PERIODIC_EFIELD)"
RESTRAINT = "a restraint (RESTRAINT)"
# Each has one named group, whose value `Cp2kRun.note` gets.
HEADER_MARKS = (
    r"GLOBAL\| Run type\s+(?P<run_type>\S+)",
    r"CP2K\| Input file name\s+(?P<input_name>\S+)",
    r"MD(?:_PAR)?\| Ensemble [Tt]ype\s+(?P<ensemble>\S+)",
    r"(?:CELL|POISSON)\| Periodicity\s+(?P<periodicity>\w+)",
    r"CELL\| (?P<cell>Vector [abc] \[\w+\]:|Angle \().*",
    r"eps_scf:\s+(?P<eps_scf>\S+)",
    r"DFT\| (?P<state>Charge|Multiplicity)\s",
    r"FUNCTIONAL\| (?P<functional>[\w-]+(?=:$)|NO EXCHANGE|revPBE|PBEsol)",
    r"FUNCTIONAL\|.*?(?P<scaling>sx=[\d.]+sc=[\d.]+|(?<=\{)scale=(?!1\.000)[\d.]+)",
    r"vdW POTENTIAL\|\s+(?P<dispersion>DFT-?D\d|BJ(?= Damping)|(?:DRSLL|LMKLL|RVV10)(?= Func))",
    r"HFX_INFO\| FRACTION:\s+(?P<exact_exchange>\S+)",
    r"(?P<method>xTB|DFTB|SEMIEMPIRICAL)\| ",
    r"(?P<correlation>MP2|RI-RPA|RI Laplace MP2) section",
    r"(?P<solvent>SCCS)\| ",
    r"\d+\. Atomic kind:\s+(?P<kind>\S+)",
    r"(?:Orbital Basis Set|\w* ?Potential information for)\s+(?P<basis>\S+)$",
    r"U\(eff\) = \(U - J\) value in \[eV\]:\s+(?P<hubbard>\S+)",
    r"(?P<metadynamics>METADYN)\| ",
    r"(?P<restraint>RESTRAINT\| Active|QS\| \w+ restraint|Mulliken restraint energy|CDFT SCF)",
    r"(?:PERIODIC_EFIELD\| Intensity \S+|Electric field interaction energy:|Electric enthalpy:)"
    r"\s+(?P<field>[-0.]*[1-9*])",
)
_VECTOR = re.compile(r"Vector ([abc]) \[(\w+)\]:([^|]*)(?:\|.\| =\s*(\S+))?")
# In CP2K's libraries, GTH-PBE is another name of GTH-PBE-q6, and GTH-LDA one of GTH-PADE.
_VALENCE = re.compile(r"-Q\d+$")
_PBE_OF_LIBXC = {"GGA_X_PBE", "GGA_C_PBE"}
_ROUNDING = 6e-4  # of the cell's vectors, which have three decimals


class ListedAtoms(NamedTuple):
    numbers: Integers  # [atoms]
    positions: Floats  # [atoms, 3], Å
    valences: Floats  # [atoms], the charges of their cores
    kinds: list[str]  # [atoms], the number of each one's kind

    @property
    def is_ghost(self) -> Flags:
        """[atoms]: basis functions without a nucleus."""
        return np.equal(self.valences, 0)


@dataclass
class PrintedCell:
    """Numbers stay text until they are used."""

    vectors: dict[str, str] = field(default_factory=dict)
    lengths: list[str] = field(default_factory=list)
    angles: list[str] = field(default_factory=list)
    unit: str = ""

    @cached_property
    def rounded(self) -> Floats:
        """[3, 3], Å"""
        rows = [self.vectors.get(name, "") for name in "abc"]
        return table_of(rows, 3, "the cell") * factor_of("length", self.unit)

    @property
    def rounding(self) -> float:
        """Å"""
        return _ROUNDING * factor_of("length", self.unit)

    @cached_property
    def refined(self) -> Floats:
        """With the lengths and angles, to which newer versions give six decimals."""
        if not self.is_refined:
            return self.rounded
        lengths, angles = table_of([" ".join(self.lengths), " ".join(self.angles)], 3, "the cell")
        alpha, beta, gamma = np.cos(np.radians(angles)).round(12)
        lengths *= factor_of("length", self.unit)
        metric = np.outer(lengths, lengths) * [
            [1, gamma, beta],
            [gamma, 1, alpha],
            [beta, alpha, 1],
        ]
        if np.linalg.eigvalsh(metric)[0] < 1e-8:
            return self.rounded
        cell = np.linalg.cholesky(metric)
        if np.abs(cell - self.rounded).max() > self.rounding:  # it is turned, or left-handed
            left, _, right = np.linalg.svd(cell.T @ self.rounded)
            cell = cell @ left @ right
        return cell if np.abs(cell - self.rounded).max() < 2 * self.rounding else self.rounded

    @property
    def is_refined(self) -> bool:
        return sum(len(text.partition(".")[2]) > 4 for text in self.lengths + self.angles) == 6


@dataclass(eq=False)
class Cp2kRun:
    """One start of the program. CP2K appends a second one to the same output."""

    run_type: str = ""
    input_name: str = ""
    ensemble: str = ""
    periodicity: str = ""
    cell: PrintedCell | None = None  # the latest
    first_lengths: str = ""  # Bohr, of the cell with which dynamics starts, at any PRINT_LEVEL
    rows: list[str] = field(default_factory=list)  # of the table of atoms
    length_unit: str = ""  # of that table
    eps_scf: float = 1e-5
    states: dict[str, float] = field(default_factory=dict)
    method: str = ""  # if it is not DFT
    has_metadynamics: bool = False
    bias: str = ""  # what else acts on the atoms
    features: dict[str, set[str]] = field(default_factory=dict)  # by the name of their mark
    kinds: list[dict[str, str]] = field(default_factory=list)  # setting: value

    def note(self, name: str, value: str, text: str) -> None:
        value = value[:200]
        if name in ("run_type", "input_name", "ensemble", "periodicity", "method"):
            setattr(self, name, value)
        elif name == "cell":
            self._note_cell(text)
        elif name == "eps_scf":
            self.eps_scf = number_of(value, name)
        elif name == "state":
            self.states[value.lower()] = number_of(text.split()[-1], value)
        elif name == "metadynamics":
            self.has_metadynamics = True
        elif name in ("restraint", "field"):
            self.bias = FIELD if name == "field" else RESTRAINT
        elif name == "kind":
            self.kinds.append({"Hubbard U": "0"})
        elif name == "hubbard" and self.kinds:
            self.kinds[-1]["Hubbard U"] = f"{number_of(value, 'U'):g}"
        elif name == "basis" and self.kinds:
            what = "basis set" if text.startswith("Orbital") else "pseudopotential"
            self.kinds[-1][what] = _VALENCE.sub("", value[:60].upper()).replace("-LDA", "-PADE")
        else:
            self.features.setdefault(name, set()).add(value[:60])

    def _note_cell(self, text: str) -> None:
        vector = _VECTOR.search(text)
        if vector and (self.cell is None or vector[1] == "a"):
            self.cell = PrintedCell(unit=vector[2])
        if self.cell and vector:
            self.cell.vectors[vector[1]] = vector[3]
            self.cell.lengths.append(vector[4] or "")
        elif self.cell:
            self.cell.angles.append(text.split()[-1])

    @cached_property
    def atoms(self) -> ListedAtoms | None:
        """As the run starts. PRINT_LEVEL LOW does not list them."""
        if not (rows := [row.split() for row in self.rows]):
            return None
        if min(map(len, rows)) < 8:
            raise Fault("incomplete step", "CP2K's table of atoms is cut off. Copy it again.")
        table = table_of([" ".join(row[4:8]) for row in rows], 4, "the coordinates")
        positions = table[:, :3] * factor_of("length", self.length_unit)
        numbers = elements_of([row[3] for row in rows])
        return ListedAtoms(numbers, positions, table[:, 3], [row[1] for row in rows])

    @cached_property
    def settings(self) -> dict[str, str]:
        """Those that shift the energy."""
        found = {name: set(values) for name, values in self.features.items()}
        if self.method or "functional" not in found:
            return {"the method": self.method} if self.method else {}
        if found["functional"] == _PBE_OF_LIBXC:
            found["functional"] = {"PBE"}
        fractions = sorted(number_of(text, "FRACTION") for text in found.get("exact_exchange", ()))
        values = {
            "the method": found.get("correlation", {"DFT"}),
            "the functional": found["functional"] | found.get("scaling", set()),
            "the dispersion correction": found.get("dispersion", {"none"}),
            "the share of exact exchange": {f"{share:g}" for share in fractions or [0]},
            "the implicit solvent": found.get("solvent", {"none"}),
        }
        if atoms := self.atoms:
            real = np.flatnonzero(~atoms.is_ghost)
            examples = {atoms.kinds[atom]: atom for atom in real}
            for index, kind in enumerate(self.kinds, start=1):
                if (atom := examples.get(str(index))) is not None:
                    symbol = chemical_symbols[atoms.numbers[atom]]
                    for what, value in (kind | {"valence": f"{atoms.valences[atom]:g}"}).items():
                        values.setdefault(f"the {what} of {symbol}", set()).add(value)
        return {name: " and ".join(sorted(texts)) for name, texts in values.items()}


def periodic_directions(periodicity: str) -> Flags:
    return np.array([axis in periodicity.upper() for axis in "XYZ"])
