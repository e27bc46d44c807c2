"""Factors from the units that files and flags name to eV, eV/Å and eV/Å³."""

import re
from functools import lru_cache

from ase import units

from mpi_train.records import GPA_PER_EV_A3

EV_A3_PER_KBAR = 0.1 / GPA_PER_EV_A3
KNOWN_UNITS = {
    "energy": "eV, meV, Hartree, Ry, kcal/mol or kJ/mol",
    "forces": "an energy unit over A or Bohr, such as eV/A",
    "stress": "eV/A^3, GPa, MPa, kbar, bar or vasp_kbar",
}
_ENERGIES = {
    "ev": 1.0,
    "mev": 1e-3,
    "ha": units.Hartree,
    "hartree": units.Hartree,
    "ry": units.Rydberg,
    "rydberg": units.Rydberg,
    "kcal/mol": units.kcal / units.mol,
    "kj/mol": units.kJ / units.mol,
}
_LENGTHS = {"a": 1.0, "å": 1.0, "aa": 1.0, "ang": 1.0, "angstrom": 1.0, "bohr": units.Bohr}
_PRESSURES = {
    "gpa": 10 * EV_A3_PER_KBAR,
    "mpa": 1e-2 * EV_A3_PER_KBAR,
    "kbar": EV_A3_PER_KBAR,
    "bar": 1e-3 * EV_A3_PER_KBAR,
    "vasp_kbar": -EV_A3_PER_KBAR,
}


@lru_cache(maxsize=64)
def unit_factor(label: str, unit: str) -> float | None:
    """What a label in `unit` is multiplied by; None if the unit is not known."""
    unit = unit.lower().replace(" ", "")
    if label == "energy":
        return _ENERGIES.get(unit)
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
