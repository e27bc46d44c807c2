"""The words of --reference_energies, as in `refit Cu=-3.7`."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from mpi_train.errors import InputError

MODES = ("refit", "keep")


class ReferenceChoice(NamedTuple):
    refits: bool
    given: dict[int, float]  # eV, by atomic number


def reference_choice(words: Iterable[str]) -> ReferenceChoice:
    modes, given = set(), dict[int, float]()
    for word in re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", " ".join(words))):
        if word.lower() in MODES:
            modes.add(word.lower())
            continue
        number, value = _element_and_value(word)
        if given.setdefault(number, value) != value:
            raise InputError(f"--reference_energies has {word} and another value. Give one.")
    if len(modes) > 1:
        raise InputError("--reference_energies has both refit and keep. Give one.")
    return ReferenceChoice("keep" not in modes, given)


def _element_and_value(word: str) -> tuple[int, float]:
    from ase.data import atomic_numbers  # here, since --help should not wait for NumPy

    symbol, _, text = word.partition("=")
    try:
        number, value = atomic_numbers[symbol.capitalize()], float(text)
    except (KeyError, ValueError):
        number, value = 0, math.nan
    if not number or not math.isfinite(value):
        raise InputError(
            "--reference_energies needs refit or keep, or an element's value in eV such as "
            f"Cu=-3.7, but got {word!r}."
        )
    return number, value
