"""A `pair_style` line that names the model, and the lines that LAMMPS gets for it."""

import re
from collections.abc import Callable
from typing import NamedTuple

from mpi_train.errors import InputError

STYLE = "mpi_train"
OVERLAY, SCALED = "hybrid/overlay", "hybrid/scaled"


class SubStyle(NamedTuple):
    name: str
    settings: list[str]  # which follow the name in `pair_style`
    per_type: list[str]  # what `pair_coeff * *` takes for each atom type


class PairStyle:
    """LAMMPS gets sub-styles of ours for the model. They come last, so the user's keep their
    numbers. The first of ours takes the model's factor."""

    def __init__(self, words: list[str], is_style: Callable[[str], bool]) -> None:
        self.hybrid = None if words[1] == STYLE else words[1]
        if self.hybrid not in (None, OVERLAY, SCALED) or words.count(STYLE) > 1:
            raise InputError(
                f"`{' '.join(words)}` cannot be used: the model acts once, on all atoms. To add "
                f"other terms to it, write `pair_style {OVERLAY} {STYLE} ...`. To scale it, write "
                f"`pair_style {SCALED} FACTOR {STYLE} ...`."
            )
        place, lead = words.index(STYLE), int(self.hybrid == SCALED)  # a factor leads each style
        self.factor = words[place - 1] if lead else "1"  # a number, or v_NAME
        if not re.fullmatch(r"v_\w+|[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", self.factor):
            raise InputError(f"{SCALED} needs a number or v_NAME before {STYLE}.")
        after = words[place + 1 :]
        if after and not (self.hybrid and after[lead:] and is_style(after[lead])):
            raise InputError(f"pair_style {STYLE} takes no arguments. {self.usage}")
        self._others = words[2 : place - lead] + after

    @property
    def usage(self) -> str:
        return (
            f"Write `pair_coeff * * {f'{STYLE} ' if self.hybrid else ''}MODEL El1 El2 ...`, with "
            "an element for each atom type."
        )

    def declaration(self, own: list[SubStyle]) -> list[str]:
        words = ["pair_style", *self._hybrid_for(own), *self._others]
        for number, style in enumerate(own):
            factor = ["1" if number else self.factor] if self.hybrid == SCALED else []
            words += [*factor, style.name, *style.settings]
        return words

    def coefficients(self, own: list[SubStyle], types: int) -> list[list[str]]:
        """A `pair_coeff` line for each of ours."""
        labels = self._labels_of(own) if self._hybrid_for(own) else [[]]
        return [
            ["pair_coeff", "*", "*", *label, *style.per_type * types]
            for label, style in zip(labels, own, strict=True)
        ]

    def renamed(self, words: list[str], place: int, own: list[SubStyle]) -> list[str]:
        """A command whose word at `place` names a sub-style, as LAMMPS knows that."""
        name = words[place]
        label = self._labels_of(own)[0] if name == STYLE else [name]
        if self._others.count(name) == 1 and any(style.name == name for style in own):
            label.append("1")
        return [*words[:place], *label, *words[place + 1 :]]

    def _hybrid_for(self, own: list[SubStyle]) -> list[str]:
        return [self.hybrid or OVERLAY] if self.hybrid or len(own) > 1 else []

    def _labels_of(self, own: list[SubStyle]) -> list[list[str]]:
        """LAMMPS numbers the sub-styles that share a name."""
        names = [*self._others, *(style.name for style in own)]
        return [
            [name, str(names[: place + 1].count(name))] if names.count(name) > 1 else [name]
            for place, name in enumerate(names)
            if place >= len(self._others)
        ]
