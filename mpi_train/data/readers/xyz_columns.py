"""The atom lines of an extended XYZ frame, as its Properties key lays them out."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mpi_train.data import limits
from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.values import (
    ATOMIC_NUMBERS,
    element_of,
    number_of,
    parse_flag,
    parse_float,
)
from mpi_train.records import Floats, Integers

PLAIN_XYZ = "species:S:1:pos:R:3"
_SPECIES = ("species", "symbol", "symbols", "element", "elements")
_ATOMIC_NUMBERS = ("z", "numbers", "atomic_number", "atomic_numbers")
_POSITIONS = ("pos", "position", "positions")
_COLUMN = re.compile(r"([^:]+):([SRILsril]):0*([1-9][0-9]{0,8})(?::|$)")
_WORDS_AT_ONCE = 200_000  # as Python strings, words take ten times the memory of their numbers


class Column(NamedTuple):
    name: str
    kind: str  # S, R, I or L: string, real, integer or logical
    start: int
    stop: int


class Layout(NamedTuple):
    properties: str
    columns: dict[str, Column]
    names: tuple[str, ...]  # of the columns other than elements and positions
    elements: list[Column]  # symbols, atomic numbers or both
    positions: Column
    width: int


class Table(NamedTuple):
    numbers: Integers  # [atoms]
    floats: list[Floats]  # [atoms, width] each: the positions, then the columns asked for
    others: list[NDArray[Any]]


@lru_cache(maxsize=64)
def parse_layout(properties: str) -> Layout:
    def fault(problem: str) -> Fault:
        example = f"Write it as in {PLAIN_XYZ}:forces:R:3."
        return Fault("bad Properties", f"Properties={quoted(properties)} {problem}. {example}")

    columns: dict[str, Column] = {}
    text = "".join(properties.split())
    at = width = 0
    while at < len(text):
        match = _COLUMN.match(text, at)
        if not match:
            raise fault(f"cannot be read from {quoted(text[at:])}")
        if match[1] in columns:
            raise fault(f"names {quoted(match[1])} twice")
        columns[match[1]] = Column(match[1], match[2].upper(), width, width + int(match[3]))
        at, width = match.end(), width + int(match[3])
        if width > limits.MAX_COLUMNS:
            raise fault(f"has more than the limit of {limits.MAX_COLUMNS} columns")

    def named(names: tuple[str, ...], size: int) -> list[Column]:
        found = [c for name in names for c in columns.values() if c.name.lower() == name]
        return [column for column in found if column.stop - column.start == size]

    # A real column called z is a coordinate or a charge, unless nothing else gives the elements.
    symbols, numbers = named(_SPECIES, 1)[:1], named(_ATOMIC_NUMBERS, 1)[:1]
    elements = symbols + [column for column in numbers if column.kind == "I" or not symbols]
    positions = named(_POSITIONS, 3)[:1]
    if not elements or not positions:
        raise fault("lacks species:S:1 or pos:R:3")
    names = tuple(name for name, column in columns.items() if column not in elements + positions)
    return Layout(properties, columns, names, elements, positions[0], width)


def parse_atoms(
    texts: list[str], lines: list[int], layout: Layout, floats: list[str], others: list[str]
) -> Table:
    """`floats` name columns that must be finite numbers, and `others` ones that are passed on."""
    step = _WORDS_AT_ONCE // layout.width
    if len(texts) > step:
        parts = [
            parse_atoms(texts[at : at + step], lines[at : at + step], layout, floats, others)
            for at in range(0, len(texts), step)
        ]
        return Table(
            np.concatenate([part.numbers for part in parts]),
            [np.concatenate(same) for same in zip(*(part.floats for part in parts), strict=True)],
            [np.concatenate(same) for same in zip(*(part.others for part in parts), strict=True)],
        )
    rows = [text.split(None, layout.width) for text in texts]
    if set(map(len, rows)) != {layout.width}:
        raise _wrong_width(texts, lines, layout)
    words = list(zip(*rows, strict=True))  # by column
    return Table(
        _elements(words, lines, layout),
        [
            _floats(words, lines, column)
            for column in (layout.positions, *map(layout.columns.__getitem__, floats))
        ],
        [_passed_on(words, layout.columns[name]) for name in others],
    )


def _wrong_width(texts: list[str], lines: list[int], layout: Layout) -> Fault:
    at = next(at for at, text in enumerate(texts) if len(text.split()) != layout.width)
    text, width = texts[at], len(texts[at].split())
    advice = "Correct the line, or Properties."
    if layout.properties == PLAIN_XYZ and width > layout.width:
        rest = "forces:R:3" if width == 7 else f"other:R:{width - layout.width}"
        advice = f"Name the columns in the second line, as in Properties={PLAIN_XYZ}:{rest}."
    if text.isdigit():
        advice = "The next frame seems to start here: correct this frame's atom count."
    problem = f"{quoted(text)} has {width} column(s), where Properties={layout.properties}"
    return Fault("wrong columns", f"{problem[:400]} needs {layout.width}. {advice}", lines[at])


def _elements(words: list[Any], lines: list[int], layout: Layout) -> Integers:
    found = []
    for column in layout.elements:
        try:
            found.append([ATOMIC_NUMBERS[word] for word in words[column.start]])
        except KeyError:
            found.append(list(map(element_of, words[column.start], lines)))
    if found[0] != found[-1]:
        atom = int(np.argmax(np.not_equal(found[0], found[-1])))
        given = " and ".join(f"{c.name} {words[c.start][atom]!r}" for c in layout.elements)
        raise Fault("unknown element", f"{given} are not one element. Correct one.", lines[atom])
    return np.array(found[0], dtype=np.int64)


def _floats(words: list[Any], lines: list[int], column: Column) -> Floats:
    flat = list(chain.from_iterable(zip(*words[column.start : column.stop], strict=True)))
    width = column.stop - column.start
    try:
        numbers = list(map(float, flat))
        sound = math.hypot(*numbers) <= limits.MAX_MAGNITUDE and "_" not in "".join(flat)
    except ValueError:
        sound = False
    if not sound:  # the slow way knows more spellings, and which word is at fault
        what = f"the column {column.name}"
        numbers = [number_of(word, what, lines[at // width]) for at, word in enumerate(flat)]
    return np.fromiter(numbers, np.float64, len(numbers)).reshape(-1, width)


def _passed_on(words: list[Any], column: Column) -> NDArray[Any]:
    """A column that nothing here depends on, so it stays text where it is not as declared."""
    block: Sequence[Sequence[str]] = words[column.start : column.stop]
    try:
        if column.kind == "R":
            array = np.array([list(map(parse_float, texts)) for texts in block])
        elif column.kind == "I":
            array = np.array([list(map(int, texts)) for texts in block], dtype=np.int64)
        elif column.kind == "L":
            array = np.array([[bool(parse_flag(text)) for text in texts] for texts in block])
        else:
            raise ValueError
    except (ValueError, OverflowError):
        array = np.array([[_printable(text) for text in texts] for texts in block])
    return array[0] if len(array) == 1 else array.T.copy()


def _printable(text: str) -> str:
    # Every item of a NumPy string array is as long as the longest.
    return text[:256].encode(errors="replace").decode()
