"""A model's results for one structure, as properties.json holds them, and their numbers' names."""

from itertools import combinations_with_replacement
from typing import Any, NamedTuple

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


class Quantity(NamedTuple):
    name: str
    title: str
    unit: str
    decimals: int
    calculation: str  # whose absence explains a missing value
    place: tuple[Any, ...]  # the keys and indices that lead to it in a result
    # A change from the start counts if it is above this part of the start's value...
    notable: float | None = 0.1
    least: float = 0.0  # ...and above this much. None is for values that cannot be compared.

    def of(self, result: Row | None) -> float | None:
        value: Any = result
        for key in self.place:
            value = None if value is None else value[key]
        return value


def quantities(elements: list[str]) -> list[Quantity]:
    def cell(name: str, title: str, unit: str, *place: Any) -> Quantity:
        return Quantity(name, title, unit, 2 if unit == "°" else 4, "cell", place, 0.01)

    def elastic(name: str, title: str, *place: Any) -> Quantity:
        return Quantity(name, title, "GPa", 1, "elastic_tensor", place or (name,), least=2)

    def plain(name: str, title: str, unit: str, decimals: int, *rest: Any) -> Quantity:
        calculation, *limits = rest
        return Quantity(name, title, unit, decimals, calculation, (name,), *limits)

    angles = {"alpha": "α", "beta": "β", "gamma": "γ"}
    # As they are usually listed: C11 C22 C33, C12 C13 C23, C44 C55 C66, and then the rest.
    pairs = sorted(combinations_with_replacement(range(6), 2), key=elastic_class)
    return [
        *(cell(name, name, "Å", "cell_lengths", axis) for axis, name in enumerate("abc")),
        *(cell(name, angles[name], "°", "cell_angles", axis) for axis, name in enumerate(angles)),
        *(
            cell(
                f"conventional_{name}", f"conventional {name}", "Å", "conventional_cell_lengths", i
            )
            for i, name in enumerate("abc")
        ),
        plain("volume_per_atom", "volume per atom", "Å³", 3, "cell", 0.03),
        plain("bulk_modulus", "bulk modulus", "GPa", 1, "equation_of_state"),
        *(
            elastic(f"C{i + 1}{j + 1}", f"C{i + 1}{j + 1}", "elastic_tensor", i, j)
            for i, j in pairs
        ),
        elastic("shear_modulus", "shear modulus"),
        elastic("youngs_modulus", "Young's modulus"),
        plain("poisson_ratio", "Poisson's ratio", "", 3, "elastic_tensor", 0.1, 0.02),
        plain("lowest_phonon", "lowest phonon", "THz", 2, "phonons", 0.1, 0.3),
        plain("highest_phonon", "highest phonon", "THz", 2, "phonons", 0.05),
        *(
            Quantity(f"vacancy_{e}", f"{e} vacancy", "eV", 3, "vacancies", ("vacancy_energy", e))
            for e in elements
        ),
        plain("energy_drift", "energy drift", "meV/atom/ps", 3, "hot_run", None),
        plain("mean_temperature", "mean temperature", "K", 0, "hot_run", None),
        plain("shortest_distance", "shortest distance", "Å", 2, "hot_run", None),
    ]


def elastic_class(indices: tuple[int, int]) -> int:
    """0 for C11 and its like, 1 for C12, 2 for C44, and 3 for those that symmetry often makes 0."""
    row, column = indices
    if column < 3:
        return int(row != column)
    return 2 if row == column else 3
