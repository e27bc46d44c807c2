"""properties.json, properties.html with its plots, and the table for the log."""

import html
import itertools
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np

from mpi_train import __version__
from mpi_train.config.option import fields_of
from mpi_train.config.properties import CalculationOptions, PropertiesConfig
from mpi_train.files import explaining_write_errors, write_whole
from mpi_train.report.figures import COLOURS, Figure, figure_of
from mpi_train.report.page import write_page
from mpi_train.tables import Row, format_table
from mpi_train.workflows.properties.comparison import TITLES, Line, problems, table_lines
from mpi_train.workflows.properties.references import References
from mpi_train.workflows.properties.results import members_of

PAGE, NUMBERS = "properties.html", "properties.json"
MOST_HEADLINES = 4
# These follow from the elastic constants, and would only repeat their news.
DERIVED = ("shear_modulus", "youngs_modulus", "poisson_ratio")
MOST_BARS = 9  # the constants that even an orthorhombic crystal has


def write_properties(
    folder: Path, results: list[Row], references: References, config: PropertiesConfig
) -> None:
    settings = {name: getattr(config, name) for name in fields_of(CalculationOptions)}
    content = {"models": results, "references": references, "settings": settings}
    with explaining_write_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(content | {"version": __version__}, allow_nan=False)
    write_whole(folder / NUMBERS, text.encode())
    sections = [_section(own, lines) for own, lines in _by_structure(results, references)]
    values = {"sections": sections, "settings": settings, "titles": TITLES, "version": __version__}
    write_page(folder / PAGE, "workflows/properties/page.html", **values)


def summary_text(results: list[Row], references: References) -> str:
    parts = []
    for own, lines in _by_structure(results, references):
        has_references = any(line.reference is not None for line in lines)
        header = ["", "", *(result["label"] for result in own)]
        rows = [
            [line.quantity.name, line.quantity.unit, *map(line.text, line.cells)] for line in lines
        ]
        if has_references:
            header.append("reference")
            rows = [
                [*row, line.number(line.reference)] for row, line in zip(rows, lines, strict=True)
            ]
        parts.append(f"{own[0]['formula']}, from {own[0]['structure']}:")
        parts += [format_table(header, rows)] if rows else []
        if taken_by := _reservoirs_of(own):
            parts.append(f"  A vacancy's atom goes to: {'; '.join(taken_by)}")
        parts += [f"  {problem}" for problem in problems(own)]
    return "\n".join(parts)


def _by_structure(
    results: list[Row], references: References
) -> Iterator[tuple[list[Row], list[Line]]]:
    for name, group in groupby(results, lambda result: result["structure"]):
        own = list(group)
        yield own, table_lines(own, references.get(name, {}))


def _reservoirs_of(results: list[Row]) -> list[str]:
    """The structures that take the atoms of vacancies. That a crystal does so itself is usual."""
    members = [member for result in results for member in members_of(result)]
    names = {own["pure_element"] for m in members for own in (m["vacancies"] or {}).values()}
    return sorted(names - {results[0]["structure"]} if results[0]["kind"] == "crystal" else names)


def _section(results: list[Row], lines: list[Line]) -> Row:
    constants = [line for line in lines if line.quantity.place[0] == "elastic_tensor"]
    vacancies = [line for line in lines if line.quantity.calculation == "vacancies"]
    volume, energy = ("volumes", "volume, Å³/atom"), ("energies", "energy, eV/atom")
    time, change = ("times", "time, ps"), ("energies", "change of total energy, meV/atom")
    distribution = "g(r)" if results[0]["kind"] == "crystal" else "neighbours per Å"
    radial = ("distances", "distance in the hot run, Å"), ("radial_distribution", distribution)
    return {
        "results": results,
        "lines": lines,
        "problems": list(problems(results)),
        "headlines": [_headlines(lines, index) for index in range(len(results))],
        "pure_elements": _reservoirs_of(results),
        "first_plots": _bar_chart(results, constants, "elastic constant, GPa")
        + _phonon_plots(results),
        "plots": _curves(results, "equation_of_state", volume, energy)
        + _bar_chart(results, vacancies, "vacancy energy, eV")
        + _curves(results, "hot_run", *radial)
        + _curves(results, "hot_run", time, change),
    }


def _headlines(lines: list[Line], model: int) -> list[Line]:
    """The largest changes from the model's start."""

    def notability(line: Line) -> float:
        return line.notability(line.cells[model])

    notable = [line for line in lines if notability(line) > 1 and line.quantity.name not in DERIVED]
    return sorted(notable, key=notability, reverse=True)[:MOST_HEADLINES]


def _bar_chart(results: list[Row], lines: list[Line], title: str) -> list[Figure]:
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


def _curves(results: list[Row], key: str, x: tuple[str, str], y: tuple[str, str]) -> list[Figure]:
    """Plots each member. `x` and `y` are each a key within a result's `key`, and an axis title."""
    traces = [
        style | {"x": member[key][x[0]], "y": member[key][y[0]]}
        for member, style in _styled(results, key)
    ]
    return [figure_of(traces, x[1], y[1])] if traces else []


def _phonon_plots(results: list[Row]) -> list[Figure]:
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
    """Each member that has `key`, with its line. A model keeps its colour; a start's is dotted."""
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
