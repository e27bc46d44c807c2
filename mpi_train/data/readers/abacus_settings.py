"""What an ABACUS run's settings mean for its labels. Where the log shows one, it outranks INPUT."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import numpy as np
from ase.data import chemical_symbols

from mpi_train.data.readers.abacus_files import Stru
from mpi_train.data.readers.abacus_log import Run
from mpi_train.data.readers.labels import Labeller
from mpi_train.data.readers.notes import Fault
from mpi_train.data.readers.values import element_of_kind, element_of_pseudopotential, number_of
from mpi_train.records import Frame, Integers

_KEYS = {"energy": "final etot", "forces": "TOTAL-FORCE", "stress": "TOTAL-STRESS"}
_FUNCTIONALS = {"LDA": "PZ|SLAPZ(NOGXNOGC)?", "PBE": "SLAPWPB[XE]PB[CE]", "PBESOL": "SLAPWPSXPSC"}
_CORES = (0, 2, 4, 10, 12, 18, 28, 30, 36)  # electrons. From 46 on, any shell may be cut in two.
_NOT_GROUND_STATE = {"lj": "a Lennard-Jones potential", "dp": "DeePMD", "nep": "NEP"}
_NOT_GROUND_STATE |= dict.fromkeys(("tddft", "tdofdft"), "real-time TDDFT")
_HIDDEN_STATES = {"sc_mag_switch": "magnetic moments", "ocp": "occupations"}
_USUAL_SMEARING = 0.05  # Ry. A wider one is an electronic temperature, which changes the forces.


class Settings:
    def __init__(self, run: Run, parameters: dict[str, list[str]], stru: Stru | None) -> None:
        """`parameters` is empty if the run's INPUT is lost."""
        self._run, self._parameters = run, parameters
        self._kinds = kinds = run.facts["kind"] or list(stru.pseudopotentials if stru else ())
        files = dict(zip(kinds, run.facts["pseudopotential"], strict=False))
        self._pseudopotentials = files or (stru.pseudopotentials if stru else {})
        self._orbitals = stru.orbitals if stru else {}
        self._valences = dict(zip(kinds, map(_number, run.facts["valence"]), strict=False))
        self._solver = "".join(run.facts["solver"][-1:]) or self._word("esolver_type", "ksdft")
        self._levels: dict[tuple[str, ...], dict[str, str]] = {}

    def is_on(self, keyword: str) -> bool:
        return self._word(keyword, "0").strip(".") not in ("0", "f", "false", "n", "no", "off")

    def elements_of(self, kinds: tuple[str, ...]) -> Integers:
        """[atoms], with 0 for an empty atom, which is only a place for orbitals."""
        elements = {kind: self._element(kind) for kind in set(kinds)}
        return np.array([elements[kind] for kind in kinds], dtype=np.int64)

    def why_no_label(self) -> str | None:
        for word in self._solver.split("_"):
            if word in _NOT_GROUND_STATE:
                return f"ABACUS run with {_NOT_GROUND_STATE[word]} (esolver_type {word})"
        if self._has("E_gatefield", "gate_flag"):
            return "ABACUS run beside a charged plate (gate_flag)"
        if self._has("E_sol_el", "imp_sol"):  # 4 to 27% off in 3.10.1, by finite differences
            return "ABACUS run in implicit solvent (imp_sol), whose forces do not fit its energy"
        if self._has("E_efield", "efield_flag"):
            if self._value("efield_amp"):
                return "ABACUS run under an electric field (efield_amp)"
            if not self.is_on("efield_flag"):
                return "ABACUS run with efield_flag, whose own INPUT must show that efield_amp is 0"
        return None

    def account_for(self, frame: Frame, kinds: tuple[str, ...], labeller: Labeller) -> None:
        labeller.label_fixed(frame, _KEYS)
        if kinds not in self._levels:
            self._levels[kinds] = self._level_of_run() | self._level_of_elements(set(kinds))
        labeller.levels.assign(frame, self._levels[kinds])
        if (charge := self._charge(kinds)) is not None:
            labeller.levels.note_state(frame, "charge", charge)
        if self._parameters:
            labeller.levels.note_state(frame, "spin (nupdown)", abs(self._value("nupdown")))
        for keyword, what in _HIDDEN_STATES.items():
            if self.is_on(keyword) and frame.has_labels:
                cause = f"the run constrains its {what} ({keyword}), which the model cannot see."
                mend = f"Use runs without {keyword}."
                labeller.report.doubt_training("charge_or_spin", frame.origin, cause, mend)

    def _element(self, kind: str) -> int:
        """A kind may have any name, so its pseudopotential decides, if that shows an element."""
        if "empty" in kind:
            return 0
        number = element_of_pseudopotential(self._pseudopotentials.get(kind, ""))
        core = number - self._valences.get(kind, np.nan)
        if core in _CORES or core >= 46:
            return number
        return element_of_kind(kind, "STRU")

    def _charge(self, kinds: tuple[str, ...]) -> float | None:
        added, stated = self._value("nelec_delta"), self._run.facts["electrons"]
        if stated:
            electrons = _number(stated[-1])
        elif self._value("nelec"):
            electrons = self._value("nelec") + added
        else:
            return 0.0 - added if self._parameters else None
        if not self._valences.keys() >= set(kinds):
            return None
        return sum(self._valences[kind] for kind in kinds) - electrons

    def _level_of_run(self) -> dict[str, str]:
        facts, level = self._run.facts, {}
        asked = self._word("dft_functional", "default")
        # ABACUS takes that of the pseudopotentials, unless it is asked for another.
        names = facts["chosen_functional"] or [asked] * (asked != "default" and not self._is_recent)
        for name in map(str.upper, (names or facts["functional"])[:1]):
            usual = (usual for usual, others in _FUNCTIONALS.items() if re.fullmatch(others, name))
            level["the functional"] = next(usual, name)
        method = self._word("vdw_method", "none")
        shown = [term[-2:] for term in self._run.terms if term.startswith("E_vdw")] or ["none"]
        dispersion = shown[0] if self._is_recent else method.partition("_")[0]
        level["the dispersion correction (vdw_method)"] = dispersion
        if dispersion.lower() == "d3" and method.startswith("d3"):
            level["the form of D3"] = method + " with vdw_abc" * self.is_on("vdw_abc")
        level["DeePKS (deepks_scf)"] = _on(self._has("E_DeePKS", "deepks_scf"))
        level["orbital-free DFT (esolver_type)"] = _on(self._solver == "ofdft")
        if self._parameters or self._solver.startswith("ksdft_"):
            level["the basis (basis_type)"] = self._basis
        if self._parameters:
            level["spin-orbit coupling (lspinorb)"] = _on(self.is_on("lspinorb"))
            width = self._value("smearing_sigma")
            is_hot = width > _USUAL_SMEARING and self._word("smearing_method") != "fixed"
            level["the smearing (smearing_sigma)"] = f"{width:g} Ry" if is_hot else "narrow"
            if fraction := self._value("exx_hybrid_alpha"):
                level["the fraction of exact exchange (exx_hybrid_alpha)"] = f"{fraction:g}"
        return level

    def _level_of_elements(self, present: set[str]) -> dict[str, str]:
        values: dict[str, set[str]] = defaultdict(set)
        for index, kind in enumerate(self._kinds):
            if kind not in present or not (number := self._element(kind)):
                continue
            symbol = chemical_symbols[number]
            if file := self._pseudopotentials.get(kind):
                values[f"the pseudopotential of {symbol}"].add(Path(file).name)
            if self._basis != "pw" and (file := self._orbitals.get(kind)):
                values[f"the orbital file of {symbol}"].add(Path(file).name)
            if self._parameters:
                is_hubbard = self.is_on("dft_plus_u") and self._value("orbital_corr", index) >= 0
                hubbard = self._value("hubbard_u", index) if is_hubbard else 0.0
                values[f"the Hubbard U of {symbol} (hubbard_u)"].add(f"{hubbard:.2f} eV")
        return {name: " and ".join(sorted(own)) for name, own in values.items()}

    @property
    def _basis(self) -> str:
        shown = {"ksdft_pw": "pw", "ksdft_lcao": "lcao"}.get(self._solver)
        return shown or self._word("basis_type", "pw")

    @property
    def _is_recent(self) -> bool:
        """Such a log lists just the terms that are on, and says if the functional was chosen."""
        return "E_entropy" in self._run.terms

    def _has(self, term: str, keyword: str) -> bool:
        return term in self._run.terms if self._is_recent else self.is_on(keyword)

    def _word(self, keyword: str, default: str = "") -> str:
        return self._parameters.get(keyword, [default])[0].lower()

    def _value(self, keyword: str, index: int = 0) -> float:
        return _number("".join(self._parameters.get(keyword, [])[index : index + 1]))


def _number(text: str) -> float:
    """0 for no value, or for a word such as `default`."""
    with suppress(Fault):
        return number_of(text, "")
    return 0.0


def _on(is_on: bool) -> str:
    return "on" if is_on else "off"
