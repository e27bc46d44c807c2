"""Turning what a user wrote, on the command line or in TOML, into an option's checked value."""

import dataclasses
import difflib
import math
import os
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from typing import Any

from mpi_train.config.option import Option
from mpi_train.errors import InputError

SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
BOOLEAN_WORDS = {"true": True, "false": False, "1": True, "0": False}
# Beyond any real use, and finite in the int64 or float32 that a value may become.
LARGEST = {int: 10**12, float: 1e30}
LEAST_LIKENESS = 0.7  # of a slip to the name that was meant, as difflib measures it
MOST_NAMES_LISTED = 50
Field = dataclasses.Field[Any]


def fields_of(config_class: Any) -> dict[str, Field]:
    return {field.name: field for field in dataclasses.fields(config_class)}


def option_of(field: Field) -> Option:
    return field.metadata["option"]


def kind_of(field: Field) -> type:
    """bool, int, float, str, or tuple for a list of strings."""
    if typing.get_origin(field.type) is tuple:
        return tuple
    return typing.cast(type, next(iter(typing.get_args(field.type)), field.type))


def suggestion(word: str, known: Iterable[str], noun: str = "known one") -> str:
    """A sentence for an unknown word: the name that it may be a slip for, or else all of them."""
    names, word = {name.lower(): name for name in known}, word.lower()
    likely = difflib.get_close_matches(word, names, n=1, cutoff=LEAST_LIKENESS)
    likely += [name for name in names if word.lstrip("-") and name.startswith(word)]
    if likely:
        return f"The nearest {noun} is {names[likely[0]]}."
    if len(names) > MOST_NAMES_LISTED:
        return "--help lists the known ones."
    return f"The known ones are {', '.join(names.values())}."


def check_values(config: Any) -> None:
    """Holds a frozen config that was built in Python to the same rules as flags."""
    for name, field in fields_of(config).items():
        value = getattr(config, name)
        if value is not None or field.default is not None:
            object.__setattr__(config, name, convert(field, value, name))


def convert(field: Field, given: Any, where: str) -> Any:
    option, kind = option_of(field), kind_of(field)
    try:
        value: Any = _duration(given) if option.duration else _as_kind(kind, given)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"{where} needs {_expected(option, kind)}, but got {given!r}.") from None
    if option.choices and kind is tuple:
        return known_names(value, option.choices, where)
    if option.choices:
        # Users write Adam, BF16 or GPa in either case.
        by_lower_case = {choice.lower(): choice for choice in option.choices}
        if value.lower() not in by_lower_case:
            raise InputError(f"{where} needs {_expected(option, kind)}, but got {given!r}.")
        return by_lower_case[value.lower()]
    for words, limit, holds in (
        ("at least", option.at_least, lambda limit: value >= limit),
        ("at most", option.at_most or LARGEST.get(kind), lambda limit: abs(value) <= limit),
        ("above", option.above, lambda limit: value > limit),
        ("below", option.below, lambda limit: value < limit),
    ):
        if limit is not None and not holds(limit):
            raise InputError(f"{where} must be {words} {limit:,}, but is {given!r}.")
    return value


def known_names(words: Iterable[str], known: Collection[str], where: str) -> tuple[str, ...]:
    """Each once, as `known` spells it. A word may hold several, between commas."""
    spellings, names = {name.lower(): name for name in known}, []
    for part in filter(None, map(str.strip, ",".join(map(str, words)).split(","))):
        if (name := part.lower().replace("-", "_")) not in spellings:
            raise InputError(f"{where} has the unknown name {name!r}. {suggestion(name, known)}")
        names.append(spellings[name])
    return tuple(dict.fromkeys(names))


def _as_kind(kind: type, given: Any) -> Any:
    if kind is tuple:
        return tuple(_as_kind(str, item) for item in _items_of(given))
    if kind is str:
        if not os.fspath(given) or "\0" in os.fspath(given):
            raise ValueError
        return str(os.fspath(given))  # and so no subclass, such as NumPy's
    if kind is bool:
        if str(given).lower() not in BOOLEAN_WORDS:
            raise ValueError
        return BOOLEAN_WORDS[str(given).lower()]
    number = float(given)
    if str(given) in ("True", "False") or not math.isfinite(number) or kind(number) != number:
        raise ValueError
    return kind(number)


def _items_of(given: Any) -> list[Any]:
    """Of a list, an array, a set or a generator. Anything else is one item."""
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        return [given]
    items = sorted(given, key=str) if isinstance(given, Set) else list(given)
    if isinstance(given, Iterator) and not items:  # as from a glob that matches nothing
        raise ValueError
    return items


def _duration(given: Any) -> float:
    match = re.fullmatch(r"(.*?) *([smhd]?)", str(given).strip().lower(), re.DOTALL)
    if match is None:
        raise ValueError
    return _as_kind(float, match[1]) * SECONDS_PER_UNIT[match[2]]


def _expected(option: Option, kind: type) -> str:
    if option.choices:
        return f"one of {', '.join(option.choices)}"
    if option.duration:
        return "a time such as 90s, 30m or 12h"
    words = {bool: "true or false", int: "a whole number", float: "a finite number"}
    return words.get(kind, "text that is not empty")


def in_words(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, list | tuple):
        return " ".join(value) or "unset"
    return "unset" if value is None else str(value)
