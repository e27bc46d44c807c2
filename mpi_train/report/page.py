"""Writing report.html from the other files of a run folder."""

import contextlib
import functools
import json
import time
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from mpi_train.evaluation.committee import committee_size
from mpi_train.files import write_whole
from mpi_train.report import figures
from mpi_train.report.figures import SET_NAMES
from mpi_train.report.member_figures import lineage_plots, member_curves
from mpi_train.run.folder import (
    BEST_MODEL,
    CONFIG,
    HISTORY,
    LINEAGE,
    MEMBERS,
    REPORT,
    RunFolder,
)
from mpi_train.tables import ERROR_UNITS, Row, errors_by_set

MOST_ROWS = 200  # some files give each frame a config_type of its own


def lines_that_load(folder: RunFolder) -> list[str]:
    path = folder.path.resolve()
    members = committee_size(path)
    source = path if members else path / BEST_MODEL
    lines = ["from mpi_train import Calculator", f"atoms.calc = Calculator({str(source)!r})"]
    note = f"# That is the mean of {members} members. The errors above are those of {BEST_MODEL}."
    return [*lines, note] if members else lines


def write_report(folder: RunFolder, contents: dict[str, Any]) -> None:
    """`contents` has "sets", by name, and may have "ranks" and "best_epoch"."""
    path, sets = folder.path, contents["sets"]
    summary, history = folder.read_summary(), _rows(path / HISTORY)
    lineage, ranks = _rows(path / LINEAGE), contents.get("ranks")
    members = {
        int(file.parent.name): _rows(file)
        for file in path.glob(f"{MEMBERS}/*/{HISTORY}")
        if file.parent.name.isdecimal()
    }
    sets = {name: sets[name] for name in SET_NAMES if name in sets}
    scores = {name: statistics["errors"] for name, statistics in sets.items()}
    start = [summary["start"]] if history and summary.get("start") else []
    page = _template().render(
        name=path.resolve().name,
        written=time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        summary=summary,
        epochs=len(history),
        sets=sets,
        scores=scores | ({"test": summary["test"]} if "test" in summary else {}),
        start=errors_by_set(summary.get("start") or {}),
        loading=lines_that_load(folder) if (path / BEST_MODEL).exists() else None,
        curves=figures.learning_curves(start + history, contents.get("best_epoch")),
        parity=figures.parity_plots(sets),
        by_element=_groups(sets, "by_element"),
        by_config_type=_groups(sets, "by_config_type"),
        rank_times=[figures.rank_times(ranks)] if ranks else [],
        lineage=lineage_plots(lineage),
        members=member_curves(dict(sorted(members.items()))),
        settings=_text(path / CONFIG),
    )
    write_whole(path / REPORT, page.encode(errors="replace"))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    constants = {"units": ERROR_UNITS, "set_names": SET_NAMES, "most_rows": MOST_ROWS}
    return environment.get_template("page.html", globals=constants | {"plotly": get_plotlyjs()})


def _groups(sets: dict[str, Row], key: str) -> list[Row]:
    """A row for each group and set. The groups with the largest force errors come first."""
    rows = [
        {"group": group, "set": name} | errors
        for name, statistics in sets.items()
        for group, errors in statistics[key].items()
    ]
    worst: dict[str, float] = {}
    for row in rows:
        worst[row["group"]] = max(worst.get(row["group"], 0), row.get("rmse_f", 0))
    rows.sort(key=lambda row: (-worst[row["group"]], row["group"]))
    return rows if any(worst) else []


def _rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in _text(path).splitlines(True) if line.endswith("\n")]


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text("utf-8", errors="replace")
    return ""
