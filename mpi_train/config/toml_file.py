"""Settings in a TOML file, whose keys are the flags' names."""

import re
import sys
from pathlib import Path
from typing import Any

import tomli_w

from mpi_train.config.values import convert, fields_of, nearest, option_of
from mpi_train.decoding import decoded
from mpi_train.errors import InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DEFAULT_FILE = "mpi_train.toml"


def values_from_toml(config_class: type, path: Path) -> dict[str, Any]:
    fields = fields_of(config_class)
    values = {}
    for key, given in _parse(path).items():
        name = key.lstrip("-").replace("-", "_")
        if isinstance(given, dict):
            raise InputError(f"{path}: [{key}] starts a table. Remove it: all keys are top-level.")
        if name not in fields:
            raise InputError(
                f"{path}: unknown key {key!r}. The nearest known one is {nearest(name, fields)}."
            )
        if name in values:
            raise InputError(f"{path}: {name} is set twice, in two spellings. Remove one.")
        if option_of(fields[name]).command_line_only:
            raise InputError(f"{path}: --{name} works on the command line only. Remove it here.")
        values[name] = convert(fields[name], given, f"{path}: {key}")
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
    return tomli_w.dumps({name: value for name, value in values if value not in (None, ())})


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
