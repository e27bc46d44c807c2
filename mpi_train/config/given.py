"""Which settings the user gave. A continued run takes its stored values for the others."""

import dataclasses
from dataclasses import InitVar, dataclass
from typing import Any, TypeVar

from mpi_train.config.option import fields_of

# Giving either one rules out the other's value from a file or from a stored run.
ALTERNATIVES = (("from_scratch", "load_model_path"), ("valid_fraction", "valid_data_path"))

Config = TypeVar("Config", bound="RemembersGiven")


@dataclass(frozen=True, kw_only=True)
class RemembersGiven:
    """A keyword counts as given even if it has the default's value, unless that is None."""

    # The settings that were not given, and the values that stand in for them. As an InitVar it is
    # no option, yet dataclasses.replace hands it on, along with every field.
    _fallbacks: InitVar[dict[str, Any] | None] = None

    def __new__(cls: type[Config], *_: Any, **keywords: Any) -> Config:
        inherited = keywords.get("_fallbacks") or {}
        fallbacks = {}
        for name, field in fields_of(cls).items():
            value = keywords.get(name, field.default)
            # A NumPy value can only be the caller's, and comparing it may give an array.
            is_plain = type(value) in (bool, int, float, str, tuple)
            is_unchanged = is_plain and name in inherited and inherited[name] == value
            if name not in keywords or value is None or is_unchanged:
                fallbacks[name] = value
        config = object.__new__(cls)
        object.__setattr__(config, "_fallbacks", fallbacks)
        return config


def is_given(config: RemembersGiven, name: str) -> bool:
    return name not in vars(config)["_fallbacks"]


def with_fallbacks(config: Config, values: dict[str, Any]) -> Config:
    """With these values, which do not count as given."""
    fallbacks = vars(config)["_fallbacks"] | values
    return dataclasses.replace(config, **values, _fallbacks=fallbacks)


def ruled_out_by(given: dict[str, Any]) -> set[str]:
    pairs = (*ALTERNATIVES, *(pair[::-1] for pair in ALTERNATIVES))
    return {other for name, other in pairs if given.get(name)}
