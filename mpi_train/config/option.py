"""An option: its declaration, the checks of what a user wrote, and its spelling in messages.

Flags, TOML keys and help all derive from the declaration.
"""

import contextlib
import dataclasses
import difflib
import math
import os
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

from mpi_train.errors import InputError
from mpi_train.paths import readable_path, require_working_directory, writable_file, writable_folder

SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
BOOLEAN_WORDS = {"true": True, "false": False, "1": True, "0": False}
# Beyond any real use, and finite in the int64 or float32 that a value may become.
LARGEST = {int: 10**12, float: 1e30}
LEAST_LIKENESS = 0.7  # of a slip to the name that was meant, as difflib measures it
MOST_NAMES_LISTED = 50
Field = dataclasses.Field[Any]
_has_keywords = ContextVar("has_keywords", default=False)
PATH_CHECKS = {
    "input": readable_path,
    "output_file": writable_file,
    "output_folder": writable_folder,
}


@dataclass(frozen=True)
class Option:
    help: str
    choices: tuple[str, ...] = ()  # of a list: any of them, which `help` names itself
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    duration: bool = False  # seconds, which may be written as 90s, 30m or 12h
    path: Literal["input", "output_file", "output_folder"] | None = None
    on_every_host: bool = False  # of a path; otherwise it is on rank 0's host
    used_with: str | None = None  # the switch without which a path is not used
    repeatable: bool = True  # of a list: whether a repeated flag adds to it, or is refused
    changes_result: bool = True  # so a run cannot be continued with another value
    command_line_only: bool = False  # neither read from nor written to a file


def option(default: Any, help: str, **details: Any) -> Any:
    """A dataclass field that is an option. `details` are the fields of `Option`."""
    declared = Option(help, **details)
    # A printed config must not show a key.
    return dataclasses.field(
        default=default, repr=not declared.command_line_only, metadata={"option": declared}
    )


def free_option(default: Any, help: str, **details: Any) -> Any:
    """An option that may differ when a run is continued."""
    return option(default, help, changes_result=False, **details)


def fields_of(config_class: Any) -> dict[str, Field]:
    return {field.name: field for field in dataclasses.fields(config_class)}


def option_of(field: Field) -> Option:
    return field.metadata["option"]


def kind_of(field: Field) -> type:
    """bool, int, float, str, or tuple for a list."""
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


def check_paths(config: Any, is_first_host: bool = True) -> None:
    """Before any work. A path keeps its spelling, as each host has its own meaning of `~`."""
    require_working_directory()
    for name, field in fields_of(config).items():
        option, value = option_of(field), getattr(config, name)
        is_in_use = value and (option.used_with is None or getattr(config, option.used_with))
        if option.path and is_in_use and (is_first_host or option.on_every_host):
            for path in [value] if isinstance(value, str) else value:
                PATH_CHECKS[option.path](path, f"--{name}")


def convert(field: Field, given: Any, where: str) -> Any:
    option, kind = option_of(field), kind_of(field)
    item = typing.get_args(field.type)[0] if kind is tuple else kind
    try:
        value: Any = _duration(given) if option.duration else _as_kind(kind, given, item)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"{where} needs {_expected(option, item)}, but got {given!r}.") from None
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


def _as_kind(kind: type, given: Any, of_items: type = str) -> Any:
    if kind is tuple:
        return tuple(_as_kind(of_items, item) for item in _items_of(given))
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
        return " ".join(map(str, value)) or "unset"
    return "unset" if value is None else str(value)


def setting(name: str, value: str | int | None = None) -> str:
    """What the user would write to give the option this value: a flag, or a program's keyword."""
    if _has_keywords.get():
        written = f'"{value}"' if isinstance(value, str) else value
        return name if value is None else f"{name}={written}"
    if value is None or isinstance(value, bool):
        return f"--no-{name}" if value is False else f"--{name}"
    return f"--{name} {value}"


@contextlib.contextmanager
def options_as_keywords() -> Iterator[None]:
    token = _has_keywords.set(True)
    try:
        yield
    finally:
        _has_keywords.reset(token)
