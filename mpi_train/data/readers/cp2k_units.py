"""CP2K's units, which are products of powers of named ones, such as eV*angstrom^-1."""

import re
from functools import lru_cache

from ase.units import Bohr, Hartree

from mpi_train.data.readers.notes import Fault, quoted

# In atomic units, by CP2K's own constants (CODATA 2006), so that its conversions cancel.
_ANGSTROM, _PASCAL = 1.88972613288564, 1 / 2.94210107994716e13
_ENERGIES = {"hartree": 1.0, "au_e": 1.0, "ry": 0.5, "k_e": 1 / 3.15774647902944e5}
_ENERGIES |= {"ev": 1 / 27.2113838565563, "kev": 1e3 / 27.2113838565563}
_ENERGIES |= {"kjmol": 1 / 2625.49961709828, "jmol": 1e-3 / 2625.49961709828}
_ENERGIES |= {"kcalmol": 1 / 627.509468713739, "wavenumber_e": 1 / 219474.63137054}
_ENERGIES |= dict.fromkeys(("j", "joule"), 1 / 4.35974393937059e-18)
_LENGTHS = {"angstrom": _ANGSTROM, "bohr": 1.0, "au_l": 1.0}
_LENGTHS |= {"nm": 10 * _ANGSTROM, "pm": 1e-2 * _ANGSTROM, "m": 1e10 * _ANGSTROM}
_FORCES = dict.fromkeys(("n", "newton"), 1 / 8.2387220549184e-8) | {"au_f": 1.0}
_FORCES |= dict.fromkeys(("mn", "mnewton"), 1e-3 / 8.2387220549184e-8)
_PASCALS = {"pa": 1.0, "bar": 1e5, "atm": 101325.0, "mpa": 1e6, "kbar": 1e8, "gpa": 1e9}
_PRESSURES = {name: size * _PASCAL for name, size in _PASCALS.items()} | {"au_p": 1.0}
# Quantity: its powers of energy and length, its named units, and one atomic unit in eV and Å.
_QUANTITIES = {
    "energy": ((1, 0), _ENERGIES, Hartree),
    "length": ((0, 1), _LENGTHS, 1 / _ANGSTROM),
    "forces": ((1, -1), _FORCES, Hartree / Bohr),
    "stress": ((1, -3), _PRESSURES, Hartree / Bohr**3),
}
_NAMED = {
    name: (size, powers)
    for powers, names, _ in _QUANTITIES.values()
    for name, size in names.items()
}
_TERM = re.compile(r"([*/]?)([a-z_]+)(?:\^([-+]?[0-3]))?")


@lru_cache(maxsize=64)
def factor_of(quantity: str, unit: str) -> float:
    """From `unit` to eV, Å, eV/Å or eV/Å³."""
    wanted, _, atomic_unit = _QUANTITIES[quantity]
    text = re.sub(r"[\s\[\]\"']", "", unit.lower())[:60]
    if text in ("a.u.", "au", "internal_cp2k"):
        return atomic_unit
    terms = _TERM.findall(text)
    if not _TERM.sub("", text) and len(terms) < 5 and all(term[1] in _NAMED for term in terms):
        size, energy, length = 1.0, 0, 0
        for sign, name, exponent in terms:
            power = int(exponent or 1) * (-1 if sign == "/" else 1)
            own, (of_energy, of_length) = _NAMED[name]
            size *= own**power
            energy, length = energy + power * of_energy, length + power * of_length
        if (energy, length) == wanted:
            return size / _ANGSTROM if quantity == "length" else size * atomic_unit
    problem = f"CP2K's unit {quoted(unit)} is not known as one of {quantity}."
    raise Fault(None, f"{problem} Print it in CP2K's default unit.")
