"""Reading flags, and describing them."""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from mpi_train.config.values import Field, convert, fields_of, kind_of, nearest, option_of
from mpi_train.errors import InputError

HELP_WIDTH = 100


def split_flags(words: Sequence[str]) -> dict[str, list[str]]:
    """Each flag's name, with `_` for `-`, and the words that follow it. The last of a name wins."""
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = name.replace("-", "_")
            flags.pop(name, None)  # so that its position is the last one too
            values = flags[name] = [value] if equals else []
        elif values is None:
            raise InputError(f"Expected a flag, starting with --, but got {word!r}. See --help.")
        else:
            values.append(word)
    return flags


def values_from_flags(config_class: type, flags: dict[str, list[str]]) -> dict[str, Any]:
    fields = fields_of(config_class)
    negations = {f"no_{name}": name for name, field in fields.items() if kind_of(field) is bool}
    values = {}
    for flag, words in flags.items():
        field = fields.get(negations.get(flag, flag))
        if field is None:
            suggestion = nearest(flag, [*fields, *negations]).replace("no_", "no-", 1)
            raise InputError(f"Unknown flag --{flag}. The nearest known one is --{suggestion}.")
        kind = kind_of(field)
        given: Any = words if kind is tuple else next(iter(words), True)
        if not words and kind is not bool:
            raise InputError(f"--{flag} needs a value.")
        if len(words) > 1 and kind is not tuple:
            raise InputError(f"--{flag} takes one value, but {words[1]!r} follows it too.")
        value = convert(field, given, f"--{flag}")
        values[field.name] = not value if flag in negations else value
    return values


def option_groups(config_class: type) -> Iterator[tuple[str, list[Field]]]:
    """Each heading, with the options that the class of that docstring declares."""
    for group in config_class.__mro__:
        declared = inspect.get_annotations(group)
        if declared and dataclasses.is_dataclass(group) and fields_of(group):
            yield group.__doc__ or "", [fields_of(group)[name] for name in declared]


def flag_usage(field: Field) -> str:
    option, kind = option_of(field), kind_of(field)
    if kind is bool:
        return f"--[no-]{field.name}"
    value = {int: "N", float: "X", str: "TEXT", tuple: "TEXT..."}[kind]
    return f"--{field.name} {'TIME' if option.duration else value}"


def flag_meaning(field: Field) -> str:
    option = option_of(field)
    default: Any = field.default
    choices = f" One of: {', '.join(option.choices)}." if option.choices else ""
    if default is None or default == () or "Default:" in option.help:
        return option.help + choices
    if isinstance(default, bool):
        default = "on" if default else "off"
    elif isinstance(default, tuple):
        default = " ".join(default)
    elif option.duration:
        default = f"{default / 60:g}m"
    return f"{option.help}{choices} Default: {default}."


def describe_flags(config_class: type) -> str:
    lines = []
    for heading, fields in option_groups(config_class):
        lines += ["", f"{heading}:"]
        for field in fields:
            first = f"  {flag_usage(field):<31} "
            lines += textwrap.wrap(
                flag_meaning(field),
                HELP_WIDTH,
                initial_indent=first,
                subsequent_indent=" " * 34,
                break_on_hyphens=False,
            )
    return "\n".join(lines)
