"""The second line of an extended XYZ frame: its keys and values."""

import json
import re
from typing import Any

import numpy as np

from mpi_train.data.readers.notes import Fault, quoted
from mpi_train.data.readers.values import parse_flag, parse_float

BAD_HEADER = "bad second line"
_END = r"(?=[,;]?(?:\s|$))"
_PAIR = re.compile(
    rf"""
    ("[^"=]*"(?=\s*=)|[^\s=]+)                   # the key
    (?:\s*(=)
      (?:(?!\s+[^\s="']+\s*=)\s*                 # in `a= b=1`, a is empty
        (?:"([^"\\]*(?:\\.[^"\\]*)*)             # in double quotes,
           (?<!=)(?<!=\s)"{_END}[,;]?            # but not up to those that open the next value
          |("[^"]*"{_END}                        # without escapes, as a Windows path ends
           |'[^']*'{_END}
           |“[^“”]*”{_END}
           |\{{[^{{}}]*\}}{_END}
           |\[(?:[^\[\]]|\[[^\[\]]*\])*\]{_END}
           |\S+)
        )
      )?
    )?
    """,
    re.VERBOSE,
)
# With a single quotation mark in the place of each quoted value.
_PLAIN_LINE = re.compile(r'(?:[\w.-]+=(?:"|[\w.:/^+-]+)(?: +|$))+', re.ASCII)
_CLOSERS = {'"': '"', "'": "'", "“": "”", "{": "}", "[": "]"}
_ESCAPE = re.compile(r'\\(["\\])')
# Keys whose loss would change a frame silently, so that damage to them is an error.
_VITAL = re.compile(
    r"(?:ref_)?(?:energy|stress|virials?)|lattice|properties|pbc|(?:config_\w*|energy_)?weight",
    re.IGNORECASE,
)
_INTEGER = re.compile(r"-?(?:0|[1-9][0-9]{0,17})")


def parse_header(line: str) -> dict[str, Any]:
    """Values are text, or True for a word that stands alone."""
    if "=" not in line:
        return {"comment": line} if line else {}
    if plain := _plain_pairs(line):
        return plain
    info: dict[str, Any] = {}
    words: list[str] = []
    key = ""
    for name, equals, text, other in _PAIR.findall(line):
        if not equals:
            _check_word(name, key)
            words.append(name)
            key = ""
            continue
        key = name.strip('"')
        if other:
            text = _unwrapped(key, other)
        elif "\\" in text:
            text = _ESCAPE.sub(r"\1", text)
        if info.setdefault(key, text) != text and _VITAL.fullmatch(key):
            problem = f"{key} is given twice, as {quoted(info[key])} and {quoted(text)}."
            raise Fault(BAD_HEADER, f"{problem} Remove one.")
    if words:
        given = {key.lower() for key in info}
        for word in words:
            if word.lower() not in given:
                info[word] = "" if _VITAL.fullmatch(word) else True
    return info


def _plain_pairs(line: str) -> dict[str, Any] | None:
    """For a line as programs write it, in a third of the time. None for any other."""
    parts = line.split('"')
    values, outside = parts[1::2], '"'.join(parts[::2])
    if not len(parts) % 2 or not _PLAIN_LINE.fullmatch(outside) or "\\" in line:
        return None
    if "=" in "".join(values):
        return None
    words, in_quotes = outside.replace("=", " ").split(), iter(values)
    pairs = zip(words[::2], words[1::2], strict=True)
    info = {key: next(in_quotes) if value == '"' else value for key, value in pairs}
    return info if 2 * len(info) == len(words) else None


def _check_word(word: str, key_before: str) -> None:
    """Refuse a lone word that is the remains of a key's value."""
    is_item = word.lstrip("+-.")[:1].isdigit()
    is_item |= key_before.lower() == "pbc" and parse_flag(word) is not None
    if is_item and _VITAL.fullmatch(key_before):
        problem = f"{quoted(word)} follows the value of {key_before}."
        raise Fault(BAD_HEADER, f"{problem} Put a list in double quotes, and no space in a number.")
    if (vital := _VITAL.match(word[:40])) and re.match(r':?(?:"|-?\.?\d)', word[vital.end() :]):
        raise Fault(BAD_HEADER, f"{quoted(word)} has no '='. Write it as key=value.")


def _unwrapped(key: str, value: str) -> str:
    closer = _CLOSERS.get(value[0])
    if closer and len(value) > 1 and value[-1] == closer:
        return value[1:-1]
    if closer == '"':
        problem = f"the quotes of {quoted(f'{key}={value}')} are not closed before a space."
        raise Fault(BAD_HEADER, f'{problem} Close them, and write a quote inside them as \\".')
    return value.rstrip(",;")


def typed(value: Any) -> Any:
    """A value that is only passed on, as the type that ASE writes the same way."""
    if not isinstance(value, str):
        return value
    if value.startswith("_JSON "):
        try:
            content = json.loads(value.removeprefix("_JSON "))
        except (ValueError, RecursionError):
            return value
        return content if isinstance(content, list | dict) else value
    words = value.split()
    items: list[Any]
    if all(word in ("T", "F") for word in words):
        items = [word == "T" for word in words]
    elif all(_INTEGER.fullmatch(word) for word in words):
        items = [int(word) for word in words]
    elif "." in value:  # so that an identifier such as 007 or 12e4 stays as it is
        try:
            items = [parse_float(word) for word in words]
        except ValueError:
            return value
    else:
        return value
    return items[0] if len(items) == 1 else np.array(items)
