"""One model's results for one structure, as properties.json holds them."""

from typing import Any

import numpy as np

from mpi_train.tables import Row

# Each calculation's numbers. A committee has their mean and spread.
NUMBERS = {
    "relaxation": (
        "cell_lengths",
        "cell_angles",
        "conventional_cell_lengths",
        "volume_per_atom",
        "energy_per_atom",
    ),
    "equation_of_state": ("bulk_modulus",),
    "elastic_tensor": ("elastic_tensor", "shear_modulus", "youngs_modulus", "poisson_ratio"),
    "phonons": ("lowest_phonon", "highest_phonon"),
    "vacancies": ("vacancy_energy",),
    "hot_run": ("energy_drift", "mean_temperature", "shortest_distance"),
}
DETAILS = (
    "space_group",
    "is_elastically_stable",
    "equation_of_state",
    "phonon_bands",
    "vacancies",
    "hot_run",
)
NUMBER_KEYS = [key for keys in NUMBERS.values() for key in keys]


class NoValue(Exception):
    """The structure has no such property, or none could be found. The message says why."""


def empty_result() -> Row:
    """One without values. What has none stays None, and "missing" says why, by calculation.

    "not_tried" names those of them that were skipped, or that had no relaxed structure.
    """
    return dict.fromkeys([*NUMBER_KEYS, *DETAILS]) | {"missing": {}, "not_tried": []}


def committee_result(members: list[Row]) -> Row:
    """Means and spreads. A number that any member lacks is left out, or it would hide a failure."""
    result: Row = empty_result() | {"spread": {}, "members": members}
    for key in NUMBER_KEYS:
        values = [member[key] for member in members]
        result[key], result["spread"][key] = _over(values, np.mean), _over(values, np.std)
    if all(groups := [member["space_group"] for member in members]):
        result["space_group"] = " or ".join(dict.fromkeys(groups))
    if None not in (stable := [member["is_elastically_stable"] for member in members]):
        result["is_elastically_stable"] = all(stable)
    result["not_tried"] = sorted({name for member in members for name in member["not_tried"]})
    for index, member in enumerate(members):
        for name, reason in member["missing"].items():
            is_shared = all(other["missing"].get(name) == reason for other in members)
            result["missing"].setdefault(name, reason if is_shared else f"Member {index}: {reason}")
    return result


def members_of(result: Row) -> list[Row]:
    return result.get("members", [result])


def _over(values: list[Any], statistic: Any) -> Any:
    """Of equally nested lists and dictionaries, number by number."""
    if any(value is None for value in values):
        return None
    if isinstance(values[0], dict):
        return {key: _over([value[key] for value in values], statistic) for key in values[0]}
    if isinstance(values[0], list):
        return [_over(list(column), statistic) for column in zip(*values, strict=True)]
    return float(statistic(values))
