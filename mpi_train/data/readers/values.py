"""Numbers and elements from text or from arrays, refused unless they are sound."""

import math
import re
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
from ase.data import chemical_symbols

from mpi_train.data import limits
from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.records import Floats, Integers

BAD_NUMBER = "bad number"
BAD_SHAPE = "wrong number of values"
# Fortran writes D for E, and drops the letter from an exponent of three digits.
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])(?:[dD](?=[+-]?\d+$)|(?=[+-]\d{3}$))")
_SEPARATORS = str.maketrans("[]{}(),", "       ")
_HEAVIEST = len(chemical_symbols) - 1
ATOMIC_NUMBERS = {
    spelling: number
    for number, symbol in enumerate(chemical_symbols[1:], start=1)
    for spelling in (symbol, symbol.lower(), symbol.upper(), str(number), f"{number}.0")
}
SHEAR_ORDERS = {
    "voigt": ("yz", "xz", "xy"),
    "vasp": ("xy", "yz", "xz"),
    "lammps": ("xy", "xz", "yz"),
}
# DeePMD's Ni_spin is a virtual atom, and no nickel.
_KIND = re.compile(r"([A-Za-z]{1,2}|[0-9]+)(?:(?<![0-9])(?!_spin)[0-9_+.-].*)?")
_FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


def parse_float(text: str) -> float:
    """As `float`, with Fortran's exponents and the typographic minus, and without 1_000."""
    if "_" in text:
        raise ValueError(text)
    try:
        return float(text)
    except ValueError:
        return float(_FORTRAN_EXPONENT.sub("e", text.replace("−", "-"), count=1))


def parse_flag(text: str) -> bool | None:
    return _FLAGS.get(text.strip(".").lower())


def number_of(text: str, what: str, line: int = 0) -> float:
    """One finite number."""
    try:
        value = parse_float(text)
    except ValueError:
        if "**" in text:
            advice = "It overflowed the field of the program that wrote it; compute it again."
        elif "," in text:
            advice = "Write numbers with a decimal point and no commas."
        else:
            advice = "Correct it."
        problem = f"{what} has {quoted(text)}, which is not a number."
        raise Fault(BAD_NUMBER, f"{problem} {advice}", line) from None
    if not abs(value) <= limits.MAX_MAGNITUDE:
        raise _out_of_range(text, what, line)
    return value


def _out_of_range(value: object, what: str, line: int = 0) -> Fault:
    return Fault(
        BAD_NUMBER,
        f"{what} has {quoted(value)}, and must be finite and within ±{limits.MAX_MAGNITUDE:g}."
        " The calculation probably failed; repeat it or remove the frame.",
        line,
    )


def words_of(text: str) -> list[str]:
    """The items of `1 2 3`, `1, 2, 3` or `[[1, 2], [3, 4]]`."""
    return text.removeprefix("_JSON").translate(_SEPARATORS).split()


def numbers_of(value: Any, what: str, sizes: Sequence[int]) -> list[float]:
    """A key's value, text or array, as a flat list with one of the allowed lengths."""
    if isinstance(value, str):
        numbers = _parse_list(value, what, sizes)
    else:
        numbers = floats_of(value, what).ravel().tolist()
    if not numbers:
        raise Fault("empty value", f"{what} has an empty value. Give it one, or remove the key.")
    if len(numbers) not in sizes:
        raise Fault(
            BAD_SHAPE,
            f"{what} needs {' or '.join(map(str, sizes))} number(s), but {quoted(value)} has"
            f" {len(numbers)}. Put a list in double quotes, and write decimals with a point.",
        )
    return numbers


def _parse_list(text: str, what: str, sizes: Sequence[int]) -> list[float]:
    try:
        numbers = list(map(float, text.split()))
        if math.hypot(*numbers) <= limits.MAX_MAGNITUDE and "_" not in text:
            return numbers
    except ValueError:
        pass
    # Commas separate only where they cannot be decimal commas: "1,5 2,5 3,5" is not six numbers.
    spaced = text.split()
    if max(sizes) == 1 or (len(spaced) > 1 and "." not in text and ", " not in text):
        return [number_of(word, what) for word in (spaced if "," in text else words_of(text))]
    return [number_of(word, what) for word in words_of(text)]


def floats_of(value: Any, what: str) -> Floats:
    """A finite float64 copy of an array."""
    try:
        if value is None or np.iscomplexobj(value):
            raise TypeError
        with np.errstate(invalid="ignore"):
            array = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        problem = f"{what} has {quoted(value)}, which is not numeric."
        raise Fault(BAD_NUMBER, f"{problem} Correct it.") from None
    sound = np.abs(array) <= limits.MAX_MAGNITUDE
    if not sound.all():
        raise _out_of_range(array[~sound].flat[0], what)
    return array


def element_of(text: str, line: int = 0) -> int:
    """The atomic number of a symbol, or of an atomic number as text."""
    if text not in ATOMIC_NUMBERS:
        raise Fault(
            "unknown element",
            f"{quoted(text)} is not an element. Use chemical symbols or atomic numbers from 1 to"
            f" {_HEAVIEST}.",
            line,
        )
    return ATOMIC_NUMBERS[text]


def elements_of(names: Sequence[Any]) -> Integers:
    return np.array([element_of(str(name)) for name in names], dtype=np.int64)


def element_of_kind(name: str, where: str) -> int:
    """Of an atom type's name, which may have a number or a tag, as in Cu1 or Fe_up."""
    match = _KIND.fullmatch(name)
    if not match or match[1] not in ATOMIC_NUMBERS:
        problem = f"{quoted(name)} is not an element."
        raise Fault("unknown element", f"{problem} Write its chemical symbol in {where}.")
    return ATOMIC_NUMBERS[match[1]]


def element_of_pseudopotential(file: str) -> int:
    """The one that the file's name starts with, as in Si.pz-vbc.UPF or O_ONCV.upf; else 0."""
    start = re.split("[._-]", file.rpartition("/")[2])[0]
    return ATOMIC_NUMBERS.get(start, 0) if start.isalpha() else 0


def check_row_count(rows: Sized, count: int, what: str, line: int) -> None:
    """Of a table in a DFT code's output."""
    if len(rows) != count:
        problem = f"{what} needs {count} rows, but has {len(rows)}."
        raise Fault(BAD_SHAPE, f"{problem} The file is damaged: copy it again.", line)


def table_of(texts: Sequence[str], columns: int, what: str, line: int = 0) -> Floats:
    """[lines, columns]"""
    rows = [text.split(None, columns) for text in texts]
    for row, text in zip(rows, texts, strict=True):
        if len(row) != columns:
            problem = f"{what} needs {columns} numbers a line, but has {quoted(text)}."
            raise Fault(BAD_SHAPE, f"{problem} Correct it.", line)
    return np.array([number_of(word, what, line) for row in rows for word in row]).reshape(
        -1, columns
    )


def count_of(text: str, line: int = 0) -> int:
    """A number of atoms."""
    if not re.fullmatch("[0-9]{1,100}", text):
        raise Fault("atom count", f"the atom count is {quoted(text)}. Correct it.", line)
    check_atom_count(int(text), line)
    return int(text)


def volume_of(cell: Floats) -> float:
    """Å³, and 0 for a flat cell. NumPy's determinant would cost a tenth of a frame's parse."""
    (a, b, c), (d, e, f), (g, h, i) = cell.tolist()
    volume = abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))
    return volume if volume > 1e-6 else 0.0


def tensor_of(six: Sequence[float] | Floats, order: str) -> Floats:
    """[3, 3] from six numbers in one of SHEAR_ORDERS."""
    (xx, yy, zz), shear = six[:3], dict(zip(SHEAR_ORDERS[order], six[3:], strict=True))
    yz, xz, xy = shear["yz"], shear["xz"], shear["xy"]
    return np.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])


def check_atom_count(atoms: int, line: int = 0) -> None:
    if not 1 <= atoms <= limits.MAX_ATOMS:
        raise Fault(
            "atom count",
            f"the atom count is {atoms}, and must be from 1 to the limit of {limits.MAX_ATOMS}."
            " Correct it.",
            line,
        )
