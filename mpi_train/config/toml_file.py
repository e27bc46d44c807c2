"""Settings in a TOML file, whose keys are the flags' names."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import tomli_w

from mpi_train.config.option import convert, fields_of, option_of, suggestion
from mpi_train.errors import InputError
from mpi_train.files import decoded

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DEFAULT_FILE = "mpi_train.toml"
ESCAPED_PATH = "file:"  # begins a path whose bytes are not UTF-8, which TOML cannot hold


def values_from_toml(config_class: type, path: Path) -> dict[str, Any]:
    return _values(config_class, _parse(path), path)


def values_by_owner(
    path: Path, owner_of: Callable[[set[str]], type]
) -> tuple[type, dict[str, Any]]:
    """For the class that `owner_of` chooses by the keys. It reads once, as a pipe needs."""
    content = _parse(path)
    owner = owner_of(set(map(_name_of, content)))
    return owner, _values(owner, content, path)


def _values(config_class: type, content: dict[str, Any], path: Path) -> dict[str, Any]:
    fields = fields_of(config_class)
    values = {}
    for key, given in content.items():
        name = _name_of(key)
        if isinstance(given, dict):
            raise InputError(f"{path}: [{key}] starts a table. Remove it: all keys are top-level.")
        if name not in fields:
            raise InputError(f"{path}: unknown key {key!r}. {suggestion(name, fields)}")
        if name in values:
            raise InputError(f"{path}: {name} is set twice, in two spellings. Remove one.")
        if option_of(fields[name]).command_line_only:
            raise InputError(f"{path}: --{name} works on the command line only. Remove it here.")
        values[name] = convert(fields[name], given, f"{path}: {key}")
        if option_of(fields[name]).path:
            values[name] = _map_texts(_path_from_text, values[name])
    return values


def storable_values(config: Any) -> dict[str, Any]:
    """The settings that may be written down, which excludes secrets."""
    return {
        name: getattr(config, name)
        for name, field in fields_of(config).items()
        if not option_of(field).command_line_only
    }


def to_toml(config: Any) -> str:
    """Text that `--config` reads back. TOML has no null, so unset options are left out."""
    values = storable_values(config).items()
    return tomli_w.dumps(
        {name: _map_texts(_as_text, value) for name, value in values if value not in (None, ())}
    )


def _name_of(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_map_texts(change, item) for item in value)
    return change(value) if isinstance(value, str) else value


def _as_text(word: str) -> str:
    """Python holds the bytes of a path that the locale cannot decode as surrogates."""
    content = word.encode(errors="surrogateescape")
    try:
        return content.decode()
    except UnicodeDecodeError:
        return ESCAPED_PATH + quote(content)


def _path_from_text(text: str) -> str:
    if text.startswith(ESCAPED_PATH) and "%" in text:
        return os.fsdecode(unquote_to_bytes(text.removeprefix(ESCAPED_PATH)))
    try:
        os.fsencode(text)
    except UnicodeEncodeError:  # under an ASCII locale, where names on the disk are still UTF-8
        return os.fsdecode(text.encode())
    return text


def _parse(path: Path) -> dict[str, Any]:
    try:
        text = "".join(decoded([path.read_bytes()]))
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        # Escaped, so that a no-break space or a curly quote from a web page shows.
        at = re.search(r"at line (\d+)", str(error))
        shown = ascii(text.rstrip().split("\n")[: int(at[1]) if at else None][-1][:120])
        raise InputError(
            f"{path} is not valid TOML: {error}: {shown}. Write lines such as lr = 1e-3, "
            "use_amp = true or save_path = 'results', with plain spaces and quotes."
        ) from None
