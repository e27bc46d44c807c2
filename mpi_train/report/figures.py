"""Plotly figures as plain values. The browser draws them, so they cost the run next to nothing."""

import html
import itertools
import math
from collections import Counter
from itertools import pairwise
from typing import Any, NamedTuple

from mpi_train.tables import ERROR_UNITS, Row

Figure = dict[str, Any]
SET_NAMES = {"train": "training", "valid": "validation", "replay": "replay", "test": "test"}
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#777777", "#000000")
SET_COLOURS = dict(zip(SET_NAMES, COLOURS, strict=False))
PARITY_AXES = {"e": "E − E₀, eV/atom", "f": "force, eV/Å", "s": "stress, GPa"}
GUIDE = {"color": "#888", "width": 1, "dash": "dot"}
LINEAGE_AXES = {
    "score": "score",
    "lr": "peak learning rate",
    "force_loss_ratio": "force loss ratio",
    "stress_loss_ratio": "stress loss ratio",
}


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
    if any("drift" in row for row in history):
        drift = curve(history, "drift", "", COLOURS[2], 1e3)
        figures.append(figure_of([drift], "epoch", "drift, meV/Å", rangemode="tozero"))
    if history:
        figures.append(over_epochs([curve(history, "lr", "", COLOURS[2])], "learning rate"))
        seconds = curve(history, "train_seconds", "", COLOURS[2])
        figures.append(figure_of([seconds], "epoch", "seconds of training", rangemode="tozero"))
    marker = {"type": "line", "x0": best_epoch, "x1": best_epoch, "yref": "paper", "y0": 0, "y1": 1}
    for figure in figures if best_epoch is not None else []:
        figure["layout"]["shapes"] = [marker | {"line": GUIDE}]
    return figures


class Colouring(NamedTuple):
    """Of a report's dots, the same in all its plots."""

    key: str  # "config_type" or "file"; empty where the colours tell the sets apart
    colours: dict[str, str]  # by group; the small ones share the last of COLOURS

    @classmethod
    def of(cls, sets: dict[str, Row]) -> "Colouring":
        for key in ("config_type", "file"):
            frames = Counter[str]()
            for statistics in sets.values():
                groups = statistics.get(f"by_{key}", {})
                frames.update({name: own["count"] for name, own in groups.items()})
            # Sets with a file each, or a name for every frame, are no groups.
            has_groups = len(frames) > 1 if key != "file" else len(frames) > len(sets)
            if has_groups and 2 * len(frames) <= frames.total():
                largest = [name for name, _ in frames.most_common(len(COLOURS) - 1)]
                return cls(key, dict(zip(largest, COLOURS, strict=False)))
        return cls("", {})


def parity_plots(sets: dict[str, Row], colouring: Colouring) -> list[Figure]:
    """Also the energies' residuals: unlike frames can lie so far apart that no error shows."""
    figures = []
    for letter, title in PARITY_AXES.items():
        shown = {name: points for name in sets if (points := _points(sets[name], letter))}
        if not shown:
            continue
        traces = [own for name in shown for own in _scatters(name, shown[name], colouring)]
        values = [value for trace in traces for value in trace["x"] + trace["y"]]
        ends = [min(values), max(values)]
        labels = f"labelled {title}"
        figures.append(figure_of([*traces, guide(ends, ends)], labels, f"predicted {title}"))
        if letter == "e":
            residuals = [_residuals(trace) for trace in traces]
            error = "predicted − labelled, meV/atom"
            figures.append(figure_of(residuals, labels, error, zeroline=True, rangemode="tozero"))
    return figures


def hole_plots(pairs: list[Row]) -> list[Figure]:
    """One plot of all pairs. It ends a little above the energies that dynamics can reach."""
    traces = []
    for pair, colour in zip(pairs, itertools.cycle(COLOURS)):
        for name, dash in (("model", "solid"), ("start", "dot")):
            if name in pair:
                line = {"mode": "lines", "line": {"color": colour, "dash": dash}}
                legend = {"legendgroup": pair["elements"], "showlegend": name == "model"}
                points = {"x": pair["distances"], "y": pair[name]["energies"]}
                traces.append(points | line | legend | {"name": pair["elements"]})
    limits = {"clipmin": -20, "clipmax": 50}
    axes = ("distance of the pair, Å", "change of energy, eV")
    return [figure_of(traces, *axes, zeroline=True, autorangeoptions=limits)] if traces else []


def speed_against_error(comparison: Row) -> list[Figure]:
    """Teacher and student, on the set of the user's labels that flatters them least."""
    models = comparison["models"]
    scored = [name for name, own in models["teacher"]["errors"].items() if "mae_f" in own]
    if not scored:
        return []
    name = max(scored, key=list(SET_NAMES).index)
    traces = [
        {
            "x": [comparison["atoms"] / model["seconds"]],
            "y": [1e3 * model["errors"][name]["mae_f"]],
            "name": role,
            "mode": "markers",
            "marker": {"color": colour, "size": 14},
        }
        for (role, model), colour in zip(models.items(), COLOURS, strict=False)
    ]
    figure = figure_of(traces, "atoms per second", f"{SET_NAMES[name]} force MAE, meV/Å")
    for axis, values in (("xaxis", "x"), ("yaxis", "y")):
        figure["layout"][axis]["range"] = [0, 1.15 * max(trace[values][0] for trace in traces)]
    return [figure]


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
    figure = figure_of(traces, "seconds", "", autorange="reversed")
    figure["layout"] |= {"barmode": "stack", "height": 130 + 24 * len(ranks)}
    figure["layout"]["legend"]["traceorder"] = "normal"
    return figure


def curve(
    rows: list[Row], key: str, name: str, colour: str, factor: float = 1, x: str = "epoch"
) -> Row:
    rows = [row for row in rows if row.get(key) is not None]
    return {
        "x": [row[x] for row in rows],
        "y": [float(f"{factor * row[key]:.5g}") for row in rows],
        "name": name,
        "showlegend": bool(name),
        "mode": "lines+markers" if len(rows) < 20 else "lines",
        "line": {"color": colour},
    }


def _points(statistics: Row, letter: str) -> Row | None:
    # A run of release 0.1 stored total energies. They are replaced at the next prediction.
    if letter == "e" and not statistics.get("plots_energy_less_references"):
        return None
    return statistics["parity"].get(letter)


def guide(x: list[float], y: list[float]) -> Row:
    line = {"mode": "lines", "line": GUIDE, "hoverinfo": "skip", "showlegend": False}
    return {"x": x, "y": y} | line


def _residuals(scatter: Row) -> Row:
    pairs = zip(scatter["x"], scatter["y"], strict=True)
    return scatter | {
        "y": [round(1e3 * (predicted - label), 3) for label, predicted in pairs],
        "hovertemplate": "%{text}<br>error %{y} meV/atom<extra></extra>",
    }


def _scatters(set_name: str, points: Row, colouring: Colouring) -> list[Row]:
    """One for each group that has a colour. Validation frames are then open circles."""
    files = [html.escape(path, quote=False) for path in points["files"]]
    places_by_look: dict[tuple[str, str], list[int]] = {}
    for place in range(len(points["labels"])):
        look = SET_NAMES[set_name], SET_COLOURS[set_name]
        if colouring.key in points:
            group = points[f"{colouring.key}s"][points[colouring.key][place]]
            name = html.escape(group, quote=False) if group in colouring.colours else "others"
            name = (name or "(none)") + ", validation" * (set_name == "valid")
            look = name, colouring.colours.get(group, COLOURS[-1])
        places_by_look.setdefault(look, []).append(place)
    is_open = set_name == "valid" and colouring.key in points
    return [
        {
            "x": [points["labels"][n] for n in places],
            "y": [points["predictions"][n] for n in places],
            "text": [f"{files[points['file'][n]]}, frame {points['frame'][n]}" for n in places],
            "hovertemplate": "%{text}<br>labelled %{x}<br>predicted %{y}<extra></extra>",
            "name": name,
            "showlegend": True,
            "mode": "markers",
            "marker": {
                "color": colour,
                "symbol": "circle-open" if is_open else "circle",
                "size": 8 if is_open else 5,
                "opacity": [
                    round(min(1, 0.5 + 0.25 * math.log10(points["counts"][n])), 1) for n in places
                ],
                "line": {"width": 1.5 * is_open},
            },
        }
        for (name, colour), places in sorted(places_by_look.items())
    ]


def over_epochs(traces: list[Row], title: str, x: str = "epoch") -> Figure:
    traces = [trace for trace in traces if trace["x"]]
    values = [value for trace in traces for value in trace["y"] if value and value > 0] or [1]
    # Over a few decades, Plotly would label every digit, one on top of another.
    ticks = {"dtick": "D2"} if 8 < max(values) / min(values) < 1000 else {}
    figure = figure_of(traces, x, title, type="log", minorloglabels="complete", **ticks)
    if all((epoch or 0) < 8 for trace in traces for epoch in trace["x"]):
        figure["layout"]["xaxis"]["dtick"] = 1  # or it would mark half epochs
    return figure


def figure_of(traces: list[Row], x_title: str, y_title: str, **y_axis: Any) -> Figure:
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


def member_curves(histories: dict[int, list[Row]]) -> list[Figure]:
    has_validation = any("valid_loss" in row for rows in histories.values() for row in rows[:1])
    prefix, figures = "valid" if has_validation else "train", []
    for letter, (title, factor) in ERROR_UNITS.items():
        key = f"{prefix}_rmse_{letter}"
        traces = [_curve_of(member, rows, key, factor) for member, rows in histories.items()]
        if any(trace["x"] for trace in traces):
            figures.append(_with_members(traces, f"{SET_NAMES[prefix]} RMSE of {title}"))
    return figures


def lineage_plots(lineage: list[Row]) -> list[Figure]:
    """The score, and each setting in which the members differ."""
    members = sorted({row["member"] for row in lineage})
    return [
        _with_members([line for m in members for line in _descent(lineage, m, key)], title)
        for key, title in LINEAGE_AXES.items()
        if len({row.get(key) for row in lineage}) > 1
    ]


def _descent(lineage: list[Row], member: int, key: str) -> list[Row]:
    """A member's line breaks off where it is replaced, and a dotted one comes from its parent."""
    values = {(row["epoch"], row["member"]): row.get(key) for row in lineage}
    rows = [row for row in lineage if row["member"] == member]
    own = _curve_of(member, rows[:1], key)
    links = _curve_of(member, [], key)
    links.update(mode="lines", showlegend=False)
    links["line"]["dash"] = "dot"
    for before, row in pairwise(rows):
        if before["parent"] is not None:
            links["x"] += [before["epoch"], row["epoch"], None]
            links["y"] += [values.get((before["epoch"], before["parent"])), row.get(key), None]
            own["x"].append(None)
            own["y"].append(None)
        own["x"].append(row["epoch"])
        own["y"].append(row.get(key))
    return [own, links]


def _curve_of(member: int, rows: list[Row], key: str, factor: float = 1) -> Row:
    colour = COLOURS[member % len(COLOURS)]
    return curve(rows, key, str(member), colour, factor) | {"legendgroup": str(member)}


def _with_members(traces: list[Row], title: str) -> Figure:
    figure = over_epochs(traces, title)
    figure["layout"]["legend"]["title"] = {"text": "member"}
    return figure
