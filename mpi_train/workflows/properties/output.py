"""properties.json, properties.html and the table for the log."""

import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from mpi_train import __version__
from mpi_train.config.properties import CalculationOptions, PropertiesConfig
from mpi_train.config.values import fields_of
from mpi_train.files import explaining_write_errors, write_whole
from mpi_train.report.rendering import write_page
from mpi_train.tables import Row, format_table
from mpi_train.workflows.properties import figures
from mpi_train.workflows.properties.comparison import TITLES, Line, problems, table_lines
from mpi_train.workflows.properties.references import References
from mpi_train.workflows.properties.results import members_of

PAGE, NUMBERS = "properties.html", "properties.json"
MOST_HEADLINES = 4
# These follow from the elastic constants, and would only repeat their news.
DERIVED = ("shear_modulus", "youngs_modulus", "poisson_ratio")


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
        "first_plots": figures.bar_chart(results, constants, "elastic constant, GPa")
        + figures.phonon_plots(results),
        "plots": figures.curves(results, "equation_of_state", volume, energy)
        + figures.bar_chart(results, vacancies, "vacancy energy, eV")
        + figures.curves(results, "hot_run", *radial)
        + figures.curves(results, "hot_run", time, change),
    }


def _headlines(lines: list[Line], model: int) -> list[Line]:
    """The largest changes from the model's start."""

    def notability(line: Line) -> float:
        return line.notability(line.cells[model])

    notable = [line for line in lines if notability(line) > 1 and line.quantity.name not in DERIVED]
    return sorted(notable, key=notability, reverse=True)[:MOST_HEADLINES]
