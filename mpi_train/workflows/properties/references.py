"""The user's own values, from words such as C44=109 or Mo:C44=109."""

import math
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from mpi_train.config.option import suggestion
from mpi_train.errors import InputError
from mpi_train.workflows.properties.results import quantities
from mpi_train.workflows.properties.structures import Structure

References = dict[str, dict[str, float]]  # by the structure's name, and then the quantity's


def parse_references(words: Sequence[str], structures: Sequence[Structure]) -> References:
    references: References = {}
    for word in words:
        # A Chinese keyboard types full-width colons, equals signs and digits.
        key, _, number = unicodedata.normalize("NFKC", word).rpartition("=")
        prefix, _, given = key.rpartition(":")
        try:
            value = float(number.replace("−", "-"))
        except ValueError:
            value = math.nan
        if not (given and math.isfinite(value)):
            raise InputError(
                f"--reference needs a name and a number without a unit, as in C44=109, but got "
                f"{word!r}. Put spaces between several."
            )
        structure = _structure_named(prefix.strip(), structures, word)
        name = _quantity_named(given.strip(), structure)
        if references.setdefault(structure.name, {}).setdefault(name, value) != value:
            raise InputError(f"--reference gives {name} of {structure.name} twice. Remove one.")
    return references


def _structure_named(prefix: str, structures: Sequence[Structure], word: str) -> Structure:
    matches = [own for own in structures if not prefix or prefix in _names_of(own)]
    if len(matches) != 1:
        names = "; ".join(structure.name for structure in structures)
        raise InputError(
            f"--reference {word} fits {len(matches)} of the structures. Put one's name or formula "
            f"first, with a colon. Their names are: {names}."
        )
    return matches[0]


def _names_of(structure: Structure) -> set[str]:
    path, formula = Path(structure.name), structure.atoms.symbols.formula
    formulas = (formula, formula.reduce()[0])
    names = {structure.name, path.name, path.stem}
    names |= {own.format(style) for own in formulas for style in ("metal", "hill", "reduce")}
    return {unicodedata.normalize("NFKC", name) for name in names}


def _quantity_named(given: str, structure: Structure) -> str:
    known = {quantity.name.lower(): quantity.name for quantity in quantities(structure.elements)}
    key = given.lower().replace("-", "_")
    if re.fullmatch(r"c\d\d", key):  # the tensor is symmetric
        key = "c" + "".join(sorted(key[1:]))
    if key not in known:
        raise InputError(
            f"--reference has {given!r}, which is no property of {structure.name}. "
            + suggestion(key, known.values(), "one")
        )
    return known[key]
