"""How a message names an option: as a flag, or as a keyword where the caller is a program."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_has_keywords = ContextVar("has_keywords", default=False)


def setting(name: str, value: str | int | None = None) -> str:
    """What the user would write to give the option this value."""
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
