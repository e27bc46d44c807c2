"""Declaring an option. Flags, TOML keys, help and checks all derive from the declaration."""

from dataclasses import dataclass, field
from typing import Any, Literal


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
    return field(
        default=default, repr=not declared.command_line_only, metadata={"option": declared}
    )


def free_option(default: Any, help: str, **details: Any) -> Any:
    """An option that may differ when a run is continued."""
    return option(default, help, changes_result=False, **details)
