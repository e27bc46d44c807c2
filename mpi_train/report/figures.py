"""Plotly figures as plain values. The browser draws them, so they cost the run next to nothing."""

import html
import math
from typing import Any

from mpi_train.tables import ERROR_UNITS, Row

Figure = dict[str, Any]
SET_NAMES = {"train": "training", "valid": "validation", "replay": "replay", "test": "test"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777", "#000000")
SET_COLOURS = dict(zip(SET_NAMES, COLOURS, strict=False))
PARITY_AXES = {"e": "energy, eV/atom", "f": "force, eV/Å", "s": "stress, GPa"}
GUIDE = {"color": "#888", "width": 1, "dash": "dot"}


def learning_curves(history: list[Row], best_epoch: int | None) -> list[Figure]:
    axes = {f"rmse_{key}": (f"RMSE of {title}", unit) for key, (title, unit) in ERROR_UNITS.items()}
    figures = []
    for metric, (title, factor) in (axes | {"loss": ("loss", 1)}).items():
        traces = [
            curve(history, f"{name}_{metric}", SET_NAMES[name], colour, factor)
            for name, colour in SET_COLOURS.items()
            if name != "test"  # it has no curve
        ]
        if any(trace["x"] for trace in traces):
            figures.append(over_epochs(traces, title))
    if history:
        figures.append(over_epochs([curve(history, "lr", "", COLOURS[2])], "learning rate"))
        seconds = curve(history, "train_seconds", "", COLOURS[2])
        figures.append(_figure([seconds], "epoch", "seconds of training", rangemode="tozero"))
    marker = {"type": "line", "x0": best_epoch, "x1": best_epoch, "yref": "paper", "y0": 0, "y1": 1}
    for figure in figures if best_epoch is not None else []:
        figure["layout"]["shapes"] = [marker | {"line": GUIDE}]
    return figures


def parity_plots(sets: dict[str, Row]) -> list[Figure]:
    figures = []
    for letter, title in PARITY_AXES.items():
        shown = {name: statistics["parity"].get(letter) for name, statistics in sets.items()}
        traces = [_scatter(name, shown[name]) for name in SET_NAMES if shown.get(name)]
        if traces:
            values = [value for trace in traces for value in trace["x"] + trace["y"]]
            ends = [min(values), max(values)]
            diagonal = {"x": ends, "y": ends, "mode": "lines", "line": GUIDE, "hoverinfo": "skip"}
            traces.append(diagonal | {"showlegend": False})
            figures.append(_figure(traces, f"reference {title}", f"predicted {title}"))
    return figures


def rank_times(ranks: list[Row]) -> Figure:
    # Plotly reads tags in any text.
    names = [html.escape(rank["name"], quote=False) for rank in ranks]
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": phase,
            "y": names,
            "x": [rank["seconds"][phase] for rank in ranks],
            "marker": {"color": colour},
        }
        for phase, colour in zip(ranks[0]["seconds"], COLOURS, strict=False)
    ]
    figure = _figure(traces, "seconds", "", autorange="reversed")
    figure["layout"] |= {"barmode": "stack", "height": 130 + 24 * len(ranks)}
    figure["layout"]["legend"]["traceorder"] = "normal"
    return figure


def curve(rows: list[Row], key: str, name: str, colour: str, factor: float = 1) -> Row:
    rows = [row for row in rows if row.get(key) is not None]
    return {
        "x": [row["epoch"] for row in rows],
        "y": [float(f"{factor * row[key]:.5g}") for row in rows],
        "name": name,
        "showlegend": bool(name),
        "mode": "lines+markers" if len(rows) < 20 else "lines",
        "line": {"color": colour},
    }


def _scatter(set_name: str, points: Row) -> Row:
    files = [html.escape(path, quote=False) for path in points["files"]]
    places = zip(points["file"], points["frame"], strict=True)
    opacity = [round(min(1, 0.5 + 0.25 * math.log10(count)), 1) for count in points["counts"]]
    return {
        "x": points["labels"],
        "y": points["predictions"],
        "text": [f"{files[file]}, frame {frame}" for file, frame in places],
        "hovertemplate": "%{text}<br>reference %{x}<br>predicted %{y}<extra></extra>",
        "name": SET_NAMES[set_name],
        "mode": "markers",
        "marker": {
            "color": SET_COLOURS[set_name],
            "size": 5,
            "opacity": opacity,
            "line": {"width": 0},
        },
    }


def over_epochs(traces: list[Row], title: str) -> Figure:
    traces = [trace for trace in traces if trace["x"]]
    values = [value for trace in traces for value in trace["y"] if value and value > 0] or [1]
    # Over a few decades, Plotly would label every digit, one on top of another.
    ticks = {"dtick": "D2"} if 8 < max(values) / min(values) < 1000 else {}
    figure = _figure(traces, "epoch", title, type="log", minorloglabels="complete", **ticks)
    if all((epoch or 0) < 8 for trace in traces for epoch in trace["x"]):
        figure["layout"]["xaxis"]["dtick"] = 1  # or it would mark half epochs
    return figure


def _figure(traces: list[Row], x_title: str, y_title: str, **y_axis: Any) -> Figure:
    axis = {"automargin": True, "zeroline": False, "showline": True, "exponentformat": "e"}
    layout = {
        "xaxis": axis | {"title": {"text": x_title}},
        "yaxis": axis | {"title": {"text": y_title, "standoff": 8}} | y_axis,
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
        "margin": {"l": 60, "r": 12, "t": 34, "b": 46},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "modebar": {"orientation": "v"},  # clear of the legend
        "height": 310,
    }
    return {"data": traces, "layout": layout}
