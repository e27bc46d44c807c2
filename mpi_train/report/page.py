"""Filling the pages' templates, and report.html's from the other files of a run folder."""

import contextlib
import functools
import json
import time
from pathlib import Path
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from mpi_train.files import NEP_MODEL, write_whole
from mpi_train.inference.committee import committee_size
from mpi_train.report import figures
from mpi_train.report.figures import SET_NAMES
from mpi_train.report.holes import LOWEST_SAFE_BARRIER
from mpi_train.run_folder.folder import (
    BEST_MODEL,
    CONFIG,
    FINDINGS,
    HISTORY,
    LINEAGE,
    MEMBERS,
    METHODS,
    MODEL_LABELLED,
    REPORT,
    RunFolder,
)
from mpi_train.run_folder.log import WarningList
from mpi_train.tables import ERROR_UNITS, Row, errors_by_set

MOST_ROWS = 200  # some files give each frame a config_type of its own


def lines_that_load(folder: RunFolder) -> list[str]:
    path = folder.path.resolve()
    members = committee_size(path)
    source = path if members else path / BEST_MODEL
    lines = ["from mpi_train import Calculator", f"atoms.calc = Calculator({str(source)!r})"]
    note = f"# That is the mean of {members} members. The errors above are those of {BEST_MODEL}."
    if folder.read_summary().get("model_for_gpumd"):
        lines.append(f"# In GPUMD's run.in: potential {path / NEP_MODEL}")
    return [*lines, note] if members else lines


def write_report(folder: RunFolder, contents: dict[str, Any]) -> None:
    """`contents` is what report.json holds.

    Its "sets" are results of `predict_set`, by name, each with the name of its "model". It may
    also have the start's "before", "ranks", "best_epoch", and the "holes" of `check_holes`.
    """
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
    tested = {"test": sets["test"]} if "test" in sets else {}
    holes, settings = contents.get("holes"), _text(path / CONFIG)
    distillation = summary.get("distillation")
    before, colouring = contents.get("before", {}), figures.Colouring.of(sets)
    errors_before = {name: statistics["errors"] for name, statistics in before.items()}
    write_page(
        path / REPORT,
        "report/page.html",
        units=ERROR_UNITS,
        set_names=SET_NAMES,
        most_rows=MOST_ROWS,
        name=path.resolve().name,
        summary=summary,
        epochs=len(history),
        sets=sets,
        scores=scores | ({"test": summary["test"]} if "test" in summary else {}),
        start=errors_before | errors_by_set(summary.get("start") or {}),
        loading=lines_that_load(folder) if (path / BEST_MODEL).exists() else None,
        curves=figures.learning_curves(start + history, contents.get("best_epoch")),
        parity=figures.parity_plots(
            {name: sets[name] for name in sets if name != "test"}, colouring
        ),
        test_parity=figures.parity_plots(tested, colouring),
        holes=holes,
        hole_plots=figures.hole_plots(holes["pairs"]) if holes else [],
        safe_barrier=LOWEST_SAFE_BARRIER,
        by_file=_groups(sets, before, "by_file"),
        by_element=_groups(sets, before, "by_element"),
        by_config_type=_groups(sets, before, "by_config_type"),
        rank_times=[figures.rank_times(ranks)] if ranks else [],
        lineage=figures.lineage_plots(lineage),
        members=figures.member_curves(dict(sorted(members.items()))),
        settings=settings,
        methods=_text(path / METHODS) if summary.get("verdict") else "",
        is_student=MODEL_LABELLED in settings,
        distillation=distillation,
        speed_plots=figures.speed_against_error(distillation) if distillation else [],
    )


def mark_the_end(folder: RunFolder, warnings: WarningList, status: str, message: str) -> None:
    """For a job that ends outside the training. It leaves a finished run as it is."""
    folder.follow_a_move()
    summary = folder.read_summary() if folder.is_claimed else {}
    if summary.get("status") in ("running", "stopped", "failed"):
        warnings.take_over(summary, "model", "job", "run")
        summary |= warnings.for_summary(summary.get("warnings", ()))
        folder.write_summary(summary | {"status": status, "message": message})
        redraw_report(folder)


def redraw_report(folder: RunFolder) -> None:
    """After a change to the summary."""
    if findings := folder.read_json(FINDINGS):
        write_report(folder, findings)


def _groups(sets: dict[str, Row], before: dict[str, Row], key: str) -> list[Row]:
    """A row for each group and set. The groups with the largest force errors come first."""
    rows = [
        {"group": group, "set": name, "before": before.get(name, {}).get(key, {}).get(group, {})}
        | errors
        for name, statistics in sets.items()
        for group, errors in statistics.get(key, {}).items()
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


def write_page(path: Path, template: str, **values: Any) -> None:
    """Fills `template`, a path in the package. Values are escaped, so users' text stays text."""
    written = time.strftime("%Y-%m-%d %H:%M:%S %Z")
    page = _environment().get_template(template).render(written=written, **values)
    write_whole(path, page.encode(errors="replace"))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mpi_train", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["plotly"] = get_plotlyjs()
    return environment
