"""A result's single numbers, under the names that the table and --reference use."""

from itertools import combinations_with_replacement
from typing import Any, NamedTuple

from mpi_train.tables import Row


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
