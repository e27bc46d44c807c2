"""One structure's table: a line per quantity and a cell per model, for the page and the log."""

from collections.abc import Iterator
from typing import NamedTuple

from ase.formula import Formula

from mpi_train.tables import Row
from mpi_train.workflows.properties.results import Quantity, elastic_class, members_of, quantities

IMAGINARY_BELOW = -0.1  # THz; interpolation alone can give less than that near Γ
# Within these, a value only repeats an earlier one, or is 0 or a right angle, by symmetry.
SAME_WITHIN = {"Å": 1e-3, "°": 0.01, "GPa": 0.3}
TITLES = {
    "relaxation": "Relaxation",
    "cell": "Relaxed cell",
    "equation_of_state": "Equation of state",
    "elastic_tensor": "Elastic constants",
    "phonons": "Phonons",
    "vacancies": "Vacancy energies",
    "hot_run": "Hot run",
}


class Cell(NamedTuple):
    value: float | None
    spread: float | None
    start: float | None  # the value of the model that this one started from


class Line(NamedTuple):
    quantity: Quantity
    cells: list[Cell]
    reference: float | None

    def number(self, value: float | None) -> str:
        decimals = self.quantity.decimals
        return "–" if value is None else f"{round(value, decimals) + 0.0:.{decimals}f}"

    def text(self, cell: Cell) -> str:
        spread = "" if cell.spread is None else f" ± {self.number(cell.spread)}"
        return self.number(cell.value) + spread

    def percent(self, value: float | None, base: float | None) -> str:
        """The change from `base`. Empty where a part of `base` would mean nothing."""
        if value is None or base is None or self.quantity.notable is None:
            return ""
        if abs(base) <= self.quantity.least:
            return ""
        part = (value - base) / abs(base)
        return f"{round(part, 3) + 0.0:+.{0 if abs(part) >= 0.1 else 1}%}"

    def notability(self, cell: Cell) -> float:
        """The change from the start, in units of the least that is worth pointing out."""
        quantity = self.quantity
        if cell.value is None or cell.start is None or quantity.notable is None:
            return 0.0
        threshold = max(quantity.notable * abs(cell.start), quantity.least, 1e-6)
        return abs(cell.value - cell.start) / threshold


def table_lines(results: list[Row], references: dict[str, float]) -> list[Line]:
    """A line per quantity, but for those that no model has or that symmetry makes redundant."""
    lines: list[Line] = []
    for quantity in quantities(list(Formula(results[0]["formula"]).count())):
        values = [quantity.of(result) for result in results]
        starts = [None if own["start"] is None else values[own["start"]] for own in results]
        spreads = [quantity.of(result.get("spread")) for result in results]
        cells = list(map(Cell, values, spreads, starts))
        line = Line(quantity, cells, references.get(quantity.name))
        if line.reference is not None or not _is_redundant(line, lines):
            lines.append(line)
    return lines


def problems(results: list[Row]) -> Iterator[str]:
    """What is missing or unstable, and why. What holds for all models is said once."""
    found: dict[str, list[str]] = {}
    for result in results:
        for text in _problems_of(result):
            found.setdefault(text, []).append(result["label"])
    for text, labels in found.items():
        yield text if len(labels) == len(results) else f"{', '.join(labels)}: {text}"


def _problems_of(result: Row) -> Iterator[str]:
    yield from result["notes"]
    for name, reason in result["missing"].items():
        if name not in result["not_tried"]:
            yield f"{TITLES[name]}: no value. {reason}"
    if result["is_elastically_stable"] is False:
        yield "The crystal is unstable under strain, so it has no shear or Young's modulus."
    lowest = min(member["lowest_phonon"] or 0 for member in members_of(result))
    if lowest < IMAGINARY_BELOW:
        yield (
            f"There are imaginary phonons, down to {lowest:.2f} THz: the structure is unstable at "
            "0 K, or the supercell is too small."
        )
    for element, vacancy in (members_of(result)[0]["vacancies"] or {}).items():
        if vacancy["sites_tried"] < vacancy["sites"]:
            yield (
                f"The {element} vacancy is the lowest of only {vacancy['sites_tried']} of its "
                f"{vacancy['sites']} different sites."
            )


def _is_redundant(line: Line, earlier: list[Line]) -> bool:
    values = [cell.value for cell in line.cells]
    if all(value is None for value in values):
        return True
    family = _family(line.quantity)
    if family is None:
        return False
    alike = [
        [c.value for c in other.cells] for other in earlier if _family(other.quantity) == family
    ]
    if family == "angles":
        alike.append([90.0] * len(values))
    if family == "elastic 3":
        alike.append([0.0] * len(values))
    tolerance = SAME_WITHIN[line.quantity.unit]
    return any(
        all(
            value is None or (other is not None and abs(value - other) < tolerance)
            for value, other in zip(values, others, strict=True)
        )
        for others in alike
    )


def _family(quantity: Quantity) -> str | None:
    """Of the quantities that symmetry can make equal."""
    key, *indices = quantity.place
    if key == "elastic_tensor":
        return f"elastic {elastic_class((indices[0], indices[1]))}"
    lengths = dict.fromkeys(("cell_lengths", "conventional_cell_lengths"), "lengths")
    return (lengths | {"cell_angles": "angles"}).get(key)
