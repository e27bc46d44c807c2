"""What a VASP run's settings mean for its labels. OUTCAR and vasprun.xml share this."""

import re
from dataclasses import dataclass, field

import numpy as np

from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault, Report
from mpi_train.data.readers.values import parse_flag
from mpi_train.records import Frame, Origin

VASP_KEYS = {"energy": "free_energy", "forces": "forces", "stress": "stress"}
UNCONVERGED = "ionic step whose electronic loop did not converge before NELM"
PREDICTED = "prediction of VASP's own machine-learned force field"
TAGS = (
    *("ICHARG", "ALGO", "IALGO", "NELM", "IBRION", "LEPSILON", "LCALCEPS", "LCHIMAG", "PSTRESS"),
    *("GGA", "METAGGA", "LHFCALC", "AEXX", "HFSCREEN", "IVDW", "LUSE_VDW", "LSORBIT"),
    *("LDAU", "LDAUL", "LDAUU", "LDAUJ", "NELECT", "ZVAL", "NUPDOWN", "NWRITE"),
    *("ISPIN", "MAGMOM"),
)
_HUBBARD = ("LDAUL", "LDAUU", "LDAUJ")
_FIXED_ORBITALS = {2: "None", 3: "Eigenval", 4: "Subrot"}  # IALGO: its ALGO
_BEYOND_DFT = re.compile(r"(?:EV|QP|SC)?G0?W|BSE|CHI|TDHF|TIMEEV|ACFDT|C?RPA")
_POTCAR_FUNCTIONALS = {"PAW_PBE": "PE", "PAW_GGA": "91", "PAW_RPBE": "RP"}


@dataclass
class VaspSettings:
    tags: dict[str, str] = field(default_factory=dict)  # the text after each "="
    # By species: its element, its POTCAR's title and its number of atoms.
    species: list[tuple[str, str, int]] = field(default_factory=list)
    has_band_path: bool = False

    def numbers(self, tag: str) -> list[float]:
        """Those that the value starts with. An OUTCAR explains each tag after them."""
        start = re.match(r"[-+.0-9\s]*", self.tags.get(tag, "")[:4000])
        return [
            float(word) for word in re.findall(r"-?\d{1,9}(?:\.\d*)?", start[0] if start else "")
        ]

    def number(self, tag: str, default: float = 0.0) -> float:
        return next(iter(self.numbers(tag)), default)

    def word(self, tag: str) -> str:
        return next(iter(self.tags.get(tag, "").upper().replace(";", " ").split()), "")[:20]

    def is_on(self, tag: str) -> bool:
        return bool(parse_flag(self.word(tag)))

    @property
    def is_response(self) -> bool:
        """Whether more electronic loops follow the ground state's, which is a sound label."""
        is_on = any(map(self.is_on, ("LEPSILON", "LCALCEPS", "LCHIMAG")))
        return is_on or self.number("IBRION") in (7, 8)

    def why_no_label(self) -> str | None:
        algorithm = int(self.number("IALGO"))
        if (start := self.number("ICHARG")) >= 10:
            return f"non-self-consistent run (ICHARG = {start:g}), as for bands or a DOS"
        if _BEYOND_DFT.match(self.word("ALGO")):
            return f"run beyond the ground state (ALGO = {self.word('ALGO')})"
        if (meta := self.word("METAGGA")) in ("MBJ", "LMBJ"):
            return f"run for band gaps with a potential but no energy (METAGGA = {meta})"
        if algorithm in _FIXED_ORBITALS:
            return f"run with fixed orbitals (ALGO = {_FIXED_ORBITALS[algorithm]})"
        if algorithm == 90 and self.number("NELM") == 1:
            return "single diagonalisation (ALGO = Exact, NELM = 1), as for optics"
        if self.has_band_path:
            return "band-structure run (KPOINTS in line mode)"
        return None

    def reject(self, origin: Origin, fault: Fault, report: Report) -> None:
        """Damage to a step costs nothing if the run gives no labels anyway."""
        if reason := self.why_no_label():
            report.leave_out(origin.path, reason)
        else:
            report.reject(origin, fault)

    def account_for(self, frame: Frame, labeller: Labeller, is_converged: bool) -> None:
        if reason := self.why_no_label() or (None if is_converged else UNCONVERGED):
            labeller.report.discard(frame, reason)
        labeller.label_fixed(frame, VASP_KEYS)
        labeller.levels.assign(frame, self._level())
        valences = self.numbers("ZVAL")
        if "NELECT" in self.tags and len(valences) == len(self.species):
            pairs = zip(valences, self.species, strict=True)
            neutral = sum(valence * count for valence, (_, _, count) in pairs)
            labeller.levels.note_state(frame, "charge", neutral - self.number("NELECT"))
        if (spin := self.number("NUPDOWN", -1)) >= 0:
            labeller.levels.note_state(frame, "spin (NUPDOWN)", spin)
        if moments := self._first_moments(len(frame.numbers)):
            labeller.levels.note_moments(frame, np.array(moments))

    def _first_moments(self, atoms: int) -> list[float]:
        """In μB, if they are stated. They decide which magnetic order a run finds."""
        if self.number("ISPIN") != 2:
            return []
        runs = re.findall(r"(?:(\d{1,6})\*)?(-?\d{1,3}(?:\.\d*)?)", self.tags.get("MAGMOM", ""))
        if sum(int(count or 1) for count, _ in runs) != atoms:
            return []
        return [float(value) for count, value in runs for _ in range(int(count or 1))]

    def _level(self) -> dict[str, str]:
        level = {"the functional": self._functional()}
        level["spin-orbit coupling (LSORBIT)"] = "on" if self.is_on("LSORBIT") else "off"
        shells, u, j = (self.numbers(tag) + [0.0] * len(self.species) for tag in _HUBBARD)
        is_hubbard = self.is_on("LDAU") or "LDAU" not in self.tags
        values: dict[str, set[str]] = {}
        for index, (symbol, title, _) in enumerate(self.species):
            hubbard = u[index] - j[index] if is_hubbard and shells[index] >= 0 else 0
            values.setdefault(f"the Hubbard U of {symbol} (LDAUU)", set()).add(f"{hubbard:.2f} eV")
            if title:
                values.setdefault(f"the pseudopotential of {symbol} (POTCAR)", set()).add(title)
        return level | {name: " and ".join(sorted(own)) for name, own in values.items()}

    def _functional(self) -> str:
        gga, meta = self.word("GGA"), self.word("METAGGA")
        if gga in ("", "--"):
            family = self.species[0][1].partition(" ")[0] if self.species else ""
            gga = _POTCAR_FUNCTIONALS.get(family, "CA")
        # An OUTCAR cuts the name of a meta-GGA to five letters.
        is_meta = meta.strip(".") not in ("", "--", "F", "FALSE", "NONE")
        parts = [f"METAGGA = {meta[:5].replace('R2SCA', 'R2SCAN')}" if is_meta else f"GGA = {gga}"]
        if self.is_on("LHFCALC"):
            parts.append(f"AEXX = {self.number('AEXX'):.2f}")
            parts.append(f"HFSCREEN = {self.number('HFSCREEN'):.2f}")
        if dispersion := self.number("IVDW"):
            parts.append(f"IVDW = {dispersion:g}")
        if self.is_on("LUSE_VDW"):
            parts.append("LUSE_VDW")
        return ", ".join(parts)
