"""Reading flags, and describing them."""

import dataclasses
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mpi_train.config.option import Field, convert, fields_of, kind_of, option_of, suggestion
from mpi_train.errors import InputError

HELP_WIDTH = 100


class Flag(NamedTuple):
    name: str  # with `_` for `-`
    words: list[str]  # that follow it


def split_flags(words: Sequence[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            flags.append(Flag(name.replace("-", "_"), [value] if equals else []))
        elif not flags:
            raise InputError(f"Expected a flag, starting with --, but got {word!r}. See --help.")
        else:
            flags[-1].words.append(word)
    return flags


def values_from_flags(config_class: type, flags: list[Flag]) -> dict[str, Any]:
    """A repeated flag adds to a list. Of a single value, the last counts."""
    fields = fields_of(config_class)
    negations = {f"no_{name}": name for name, field in fields.items() if kind_of(field) is bool}
    values: dict[str, Any] = {}
    for flag, words in flags:
        field = fields.get(negations.get(flag, flag))
        if field is None:
            known = [f"--{name}" for name in fields] + [f"--no-{n}" for n in negations.values()]
            raise InputError(f"Unknown flag --{flag}. {suggestion(f'--{flag}', known)}")
        kind = kind_of(field)
        given: Any = words if kind is tuple else next(iter(words), True)
        if not words and kind is not bool:
            raise InputError(f"--{flag} needs a value.")
        if len(words) > 1 and kind is not tuple:
            raise InputError(f"--{flag} takes one value, but {words[1]!r} follows it too.")
        value = convert(field, given, f"--{flag}")
        if kind is tuple and field.name in values:
            if not option_of(field).repeatable:
                raise InputError(f"--{flag} is given twice. Give it once, with all its values.")
            value = values[field.name] + value
        values[field.name] = not value if flag in negations else value
    return values


def option_groups(config_class: type) -> Iterator[tuple[str, list[Field]]]:
    """Each heading, with the options that the class of that docstring declares."""
    in_force = list(fields_of(config_class).values())
    for group in config_class.__mro__:
        declared = inspect.get_annotations(group)
        if declared and dataclasses.is_dataclass(group) and fields_of(group):
            # A command may declare an option anew, with a default of its own.
            own = [fields_of(group)[name] for name in declared]
            yield group.__doc__ or "", [field for field in own if field in in_force]


def flag_usage(field: Field) -> str:
    option, kind = option_of(field), kind_of(field)
    if kind is bool:
        return f"--[no-]{field.name}"
    value = {int: "N", float: "X", str: "TEXT", tuple: "TEXT..."}[kind]
    return f"--{field.name} {'TIME' if option.duration else value}"


def flag_meaning(field: Field) -> str:
    option, kind = option_of(field), kind_of(field)
    default: Any = field.default
    choices = f" One of: {', '.join(option.choices)}." if option.choices and kind is str else ""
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
