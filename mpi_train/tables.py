"""Tables for the log."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = dict[str, Any]  # of a history, a lineage or a figure
# Letter in a metric's name: label and unit, and the factor from the metric's own unit.
ERROR_UNITS = {"e": ("energy, meV/atom", 1e3), "f": ("forces, meV/Å", 1e3), "s": ("stress, GPa", 1)}


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def error_table(metrics_by_set: Mapping[str, Mapping[str, float]]) -> str:
    rows = [
        [name, label, *(f"{factor * metrics[f'{kind}_{letter}']:.3f}" for kind in ("mae", "rmse"))]
        for name, metrics in metrics_by_set.items()
        for letter, (label, factor) in ERROR_UNITS.items()
        if f"mae_{letter}" in metrics
    ]
    return format_table(["set", "label", "MAE", "RMSE"], rows)
