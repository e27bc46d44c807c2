"""Tables for the log."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = dict[str, Any]  # of a history, a lineage or a figure
Errors = Mapping[str, Mapping[str, float]]  # by set, and then by metric
# Letter in a metric's name: label and unit, and the factor from the metric's own unit.
ERROR_UNITS = {"e": ("energy, meV/atom", 1e3), "f": ("forces, meV/Å", 1e3), "s": ("stress, GPa", 1)}


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def errors_by_set(row: Row) -> dict[str, dict[str, float]]:
    """From the keys of a history's row, such as valid_mae_f."""
    sets: dict[str, dict[str, float]] = {}
    for key, value in row.items():
        name, _, metric = key.partition("_")
        if metric:
            sets.setdefault(name, {})[metric] = value
    return sets


def error_table(errors: Errors, start: Errors | None = None) -> str:
    """With the errors of the `start` beside them, for the sets that have those."""

    def cells(metrics: Mapping[str, float], letter: str) -> list[str]:
        keys, factor = (f"mae_{letter}", f"rmse_{letter}"), ERROR_UNITS[letter][1]
        return [f"{factor * metrics[key]:.3f}" if key in metrics else "-" for key in keys]

    columns = [errors, start] if start else [errors]
    rows = [
        [name, label, *(cell for own in columns for cell in cells(own.get(name, {}), letter))]
        for name, metrics in errors.items()
        for letter, (label, _) in ERROR_UNITS.items()
        if f"mae_{letter}" in metrics
    ]
    header = ["set", "label", "MAE", "RMSE", "start's MAE", "start's RMSE"]
    return format_table(header[: 2 + 2 * len(columns)], rows)
