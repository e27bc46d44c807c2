"""Factors from the units that files and flags name to eV, Å, eV/Å and eV/Å³."""

import re
from functools import lru_cache

from ase import units

from mpi_train.records import GPA_PER_EV_A3, Floats

EV_A3_PER_KBAR = 0.1 / GPA_PER_EV_A3
KNOWN_UNITS = {
    "energy": "eV, meV, Hartree, Ry, kcal/mol or kJ/mol",
    "virial": "a unit of energy, such as eV",
    "forces": "an energy unit over A or Bohr, such as eV/A",
    "stress": "eV/A^3, GPa, MPa, kbar, bar, vasp_kbar or lammps_bar",
    "length": "A, Bohr or nm",
}
# The keys of our own files. The stamp says that flags meant for other files do not apply.
OWN_STAMP = "written_by_mpi_train"
LENGTH_UNIT = {"length_unit": "Angstrom"}
LABEL_UNITS = {
    "energy_unit": "eV",
    "forces_unit": "eV/Angstrom",
    "stress_unit": "eV/Angstrom^3",
    "stress_sign": "positive_when_stretched",
    "stress_order": "voigt",
    OWN_STAMP: True,
}
_ENERGIES = {
    "ev": 1.0,
    "mev": 1e-3,
    "ha": units.Hartree,
    "hartree": units.Hartree,
    "eh": units.Hartree,
    "au": units.Hartree,
    "ry": units.Rydberg,
    "rydberg": units.Rydberg,
    "kcal/mol": units.kcal / units.mol,
    "kj/mol": units.kJ / units.mol,
}
_LENGTHS = dict.fromkeys(("a", "å", "aa", "ang", "angst", "angstrom", "ångström"), 1.0)
_LENGTHS |= dict.fromkeys(("bohr", "a0", "au"), units.Bohr) | {"nm": 10.0}
_PRESSURES = {
    "gpa": 10 * EV_A3_PER_KBAR,
    "mpa": 1e-2 * EV_A3_PER_KBAR,
    "kbar": EV_A3_PER_KBAR,
    "bar": 1e-3 * EV_A3_PER_KBAR,
    "kb": EV_A3_PER_KBAR,
    "kpa": 1e-5 * EV_A3_PER_KBAR,
    "pa": 1e-8 * EV_A3_PER_KBAR,
    "atm": 1.01325e-3 * EV_A3_PER_KBAR,
    "vasp_kbar": -EV_A3_PER_KBAR,
    "lammps_bar": -1e-3 * EV_A3_PER_KBAR,
}
_RESPELLINGS = (
    (r"[\s()]", ""),
    (r"a\.u\.?|atomic_?units?", "au"),
    (r"(hartree|rydberg|angstrom|bohr)s|(ang)\.", r"\1\2"),
    (r"[_/]mole?\*?", "/mol"),
)
_QUANTITIES = {
    "energy": "energy|energies",
    "forces": "forces?",
    "stress": "stress|stresses",
    "virial": "virials?",
    "length": "lengths?|distances?|positions?|pos|coords?|coordinates",
}


def stress_of_kbar(kbar: Floats) -> Floats:
    """[3, 3]. VASP and ABACUS print it in kbar, and positive when compressed."""
    return -EV_A3_PER_KBAR * (kbar + kbar.T) / 2


@lru_cache(maxsize=1024)
def unit_key_subject(key: str) -> str | None:
    """What a key such as force-unit gives the unit of: a quantity, or else another key."""
    match = re.fullmatch(r"_?(?:(.+?)[-_ .]?units?|units?[-_ .](.+))", key.lower())
    if not match:
        return None
    subject = match[1] or match[2]
    return next((q for q, names in _QUANTITIES.items() if re.fullmatch(names, subject)), subject)


@lru_cache(maxsize=64)
def unit_factor(label: str, unit: str) -> float | None:
    """What a label in `unit` is multiplied by; None if the unit is not known."""
    unit = unit.lower()
    for pattern, replacement in _RESPELLINGS:
        unit = re.sub(pattern, replacement, unit)
    if label in ("energy", "virial"):
        return _ENERGIES.get(unit)
    if label == "length":
        return _LENGTHS.get(unit)
    if unit == "au":
        unit = "au/au^3" if label == "stress" else "au/au"
    if label == "stress" and unit in _PRESSURES:
        return _PRESSURES[unit]
    power = 1
    if label == "stress":
        unit, power = re.subn(r"(?:\^3|\*\*3|3|³)$", "", unit, count=1)
        power *= 3
    energy, _, length = unit.rpartition("/")
    if power and energy in _ENERGIES and length in _LENGTHS:
        return _ENERGIES[energy] / _LENGTHS[length] ** power
    return None
