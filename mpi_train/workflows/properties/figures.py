"""One structure's plots. A model keeps its colour throughout, and a start's lines are dotted."""

import html
import itertools
from collections.abc import Iterator

import numpy as np

from mpi_train.report.figures import COLOURS, Figure, figure_of
from mpi_train.tables import Row
from mpi_train.workflows.properties.comparison import Line
from mpi_train.workflows.properties.results import members_of

MOST_BARS = 9  # the constants that even an orthorhombic crystal has


def bar_chart(results: list[Row], lines: list[Line], title: str) -> list[Figure]:
    lines = lines[:MOST_BARS]
    names = [line.quantity.title for line in lines]
    traces = []
    for index, (result, colour) in enumerate(zip(results, itertools.cycle(COLOURS))):
        cells = [line.cells[index] for line in lines]
        bars = _bars(_legend_name(result), colour, names, [cell.value for cell in cells])
        if "spread" in result:
            bars["error_y"] = {"array": [cell.spread for cell in cells], "thickness": 1}
        traces.append(bars)
    traces.append(_bars("reference", "#444", names, [line.reference for line in lines]))
    traces = [trace for trace in traces if any(value is not None for value in trace["y"])]
    return [figure_of(traces, "", title, zeroline=True)] if traces else []


def curves(results: list[Row], key: str, x: tuple[str, str], y: tuple[str, str]) -> list[Figure]:
    """Plots each member. `x` and `y` are each a key within a result's `key`, and an axis title."""
    traces = [
        style | {"x": member[key][x[0]], "y": member[key][y[0]]}
        for member, style in _styled(results, key)
    ]
    return [figure_of(traces, x[1], y[1])] if traces else []


def phonon_plots(results: list[Row]) -> list[Figure]:
    """The bands. Models share a plot unless they have relaxed to lattices with different paths."""
    by_path: dict[str, list[tuple[list[Row], Row]]] = {}
    for member, style in _styled(results, "phonon_bands"):
        segments = member["phonon_bands"]
        by_path.setdefault(str([own["ends"] for own in segments]), []).append((segments, style))
    return [_band_plot(models) for models in by_path.values()]


def _band_plot(models: list[tuple[list[Row], Row]]) -> Figure:
    first = models[0][0]
    ticks = np.cumsum([0, *(segment["length"] for segment in first)])
    traces = []
    for segments, style in models:
        x: list[float | None] = []
        y: list[float | None] = []
        for segment, start, end in zip(segments, ticks, ticks[1:], strict=False):
            for band in zip(*segment["frequencies"], strict=True):
                x += [*np.linspace(start, end, len(band)).round(5).tolist(), None]
                y += [*band, None]
        traces.append(style | {"x": x, "y": y, "hovertemplate": "%{y} THz"})
    starts, ends = ([segment["ends"][side] for segment in first] for side in (0, 1))
    meeting = zip([starts[0], *ends], [*starts, ends[-1]], strict=True)
    labels = ["|".join(dict.fromkeys(pair)).replace("G", "Γ") for pair in meeting]
    figure = figure_of(traces, "", "phonon frequency, THz", zeroline=True)
    figure["layout"]["xaxis"] |= {"tickvals": ticks.tolist(), "ticktext": labels, "tickangle": 0}
    return figure


def _styled(results: list[Row], key: str) -> Iterator[tuple[Row, Row]]:
    """Each member that has `key`, with the looks of its line."""
    for index, (result, colour) in enumerate(zip(results, itertools.cycle(COLOURS))):
        members = [member for member in members_of(result) if member[key] is not None]
        line = {"color": colour, "width": 1 if len(members) > 1 else 1.7}
        line["dash"] = "dot" if result["is_start"] else "solid"
        for member in members:
            legend = {"legendgroup": str(index), "showlegend": member is members[0]}
            yield member, legend | {"name": _legend_name(result), "mode": "lines", "line": line}


def _bars(name: str, colour: str, names: list[str], values: list[float | None]) -> Row:
    labels = {"texttemplate": "%{y:.3r}", "textposition": "outside", "cliponaxis": False}
    bars = {"type": "bar", "x": names, "y": values, "marker": {"color": colour}}
    return bars | labels | {"name": name, "showlegend": True}


def _legend_name(result: Row) -> str:
    return html.escape(result["label"], quote=False)  # Plotly reads tags in any text
