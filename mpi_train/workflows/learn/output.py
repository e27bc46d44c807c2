"""What the user reads of a loop. All of it follows from the rounds' records. On rank 0 alone."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from mpi_train import __version__
from mpi_train.config.learn import LearnConfig
from mpi_train.files import BEST_MODEL, NEP_MODEL, explaining_write_errors, write_whole
from mpi_train.report.figures import COLOURS, Figure, curve, figure_of, guide, over_epochs
from mpi_train.report.page import write_page
from mpi_train.run_folder.folder import REPORT, SMALL_REFERENCES_MODEL
from mpi_train.run_folder.log import WarningList
from mpi_train.tables import Row, format_table
from mpi_train.workflows.learn import folder as files
from mpi_train.workflows.learn.folder import LearnFolder
from mpi_train.workflows.learn.results import left_out_warning
from mpi_train.workflows.learn.trainings import write_joined

COLUMNS = {
    "round": "round",
    "explored": "explored",
    "doubtful": "doubtful",
    "labelled": "labelled",
    "total_labels": "in all",
    "expected_rmse_f": "expected",
    "new_rmse_f": "new frames",
    "valid_rmse_f": "validation",
    "new_rmse_e": "new frames",
    "valid_rmse_e": "validation",
}
CURVES = {
    "new_rmse_f": "new frames, before training",
    "expected_rmse_f": "expected for them",
    "valid_rmse_f": "validation, after training",
}


def publish(
    folder: LearnFolder, said: WarningList, config: LearnConfig, status: str, **details: Any
) -> None:
    """Writes the joined labels, the table of rounds, the summary and the report."""
    rows, frames = _rounds(folder)
    if rows:
        write_joined(folder, [row["round"] for row in rows], config.offset_per_file)
    write_whole(
        folder.path / files.ROUNDS,
        "".join(f"{json.dumps(row)}\n" for row in rows if row["round"]).encode(),
    )
    summary = {
        "status": status,
        "rounds": rows[-1]["round"] if rows else 0,
        "labels": rows[-1]["total_labels"] if rows else 0,
        "accepted": folder.accepted(),
    }
    summary |= _warnings(folder, frames, said) | details | {"versions": {"mpi_train": __version__}}
    folder.write_summary(summary)
    write_page(
        folder.path / REPORT,
        "workflows/learn/page.html",
        summary=summary,
        rounds=rows,
        header=COLUMNS.values(),
        table=_table(rows),
        figures=[*_error_curves(rows), *_calibration_plot(frames)],
    )


def publish_models(folder: LearnFolder, best: Path, committee: Path) -> None:
    """Copies the best model to the top, and links the committee. Both are folders of `train`."""
    with explaining_write_errors(folder.path / BEST_MODEL):
        for name in (BEST_MODEL, SMALL_REFERENCES_MODEL, NEP_MODEL):
            if (best / name).exists():
                write_whole(folder.path / name, (best / name).read_bytes())
    with contextlib.suppress(OSError):  # some file systems have no links
        (folder.path / files.COMMITTEE).unlink(missing_ok=True)
        (folder.path / files.COMMITTEE).symlink_to(committee.relative_to(folder.path))


def summary_text(folder: LearnFolder) -> str:
    rows, frames = _rounds(folder)
    failed = sum(bool(own["failure"]) for own in frames)
    warnings = len(folder.read_summary()["warnings"])
    return (
        "Frames per round, RMSEs of forces in meV/Å, and in the last two columns, of energies in "
        "meV/atom:\n"
        f"{format_table(list(COLUMNS.values()), _table(rows))}\n"
        + f"Results left out: {failed}. Mend the cause, and repeat the command.\n" * bool(failed)
        + f"Warnings: {warnings}. The report begins with them.\n" * bool(warnings)
        + f"The model is {folder.path / BEST_MODEL}, and the report {folder.path / REPORT}"
        + f". For GPUMD, it is {folder.path / NEP_MODEL}" * (folder.path / NEP_MODEL).exists()
    )


def _warnings(folder: LearnFolder, frames: list[Row], said: WarningList) -> Row:
    """The trainings' own, of which those on the latest model come first, and then the loop's."""
    places: dict[str, list[str]] = {}
    for run in folder.trainings():
        for text in run.read_summary().get("warnings", ()):
            places.setdefault(text, []).append(str(run.path.relative_to(folder.path)))
    of_trainings = [
        f"In the training of {', '.join(own)}, which goes on from the model before it: {text}"
        for text, own in places.items()
        if text not in said.scopes
    ]
    left_out = [
        left_out_warning(folder.path / own["folder"], own["failure"])
        for own in frames
        if own["failure"]
    ]
    return said.for_summary([*of_trainings, *left_out])


def _rounds(folder: LearnFolder) -> tuple[list[Row], list[Row]]:
    """A row per round that has its labels, and one per structure that it asked for."""
    rows, all_frames, total = [], [], 0
    for number in folder.closed_rounds():
        labelling = folder.labelling(number)
        selection = folder.record(number, files.SELECTION) or {"frames": [], "explosions": []}
        pairs = zip(selection.pop("frames"), labelling.pop("labels"), strict=True)
        frames = [chosen | label | {"round": number} for chosen, label in pairs]
        used = [own for own in frames if not own["failure"]]
        labelling.pop("accepted", None)
        count = labelling.pop("given", len(used))
        total += count
        row = {"round": number, "selected": len(frames), "labelled": count, "total_labels": total}
        if used and all(spreads := [own["calibrated_force_spread"] for own in used]):
            row["expected_rmse_f"] = float(np.sqrt(np.square(spreads).mean()))
        failures = {own["folder"]: own["failure"] for own in frames if own["failure"]}
        trained = folder.record(number, files.TRAINED) or {}
        rows.append(row | labelling | trained | selection | {"failures": failures})
        all_frames += frames
    return rows, all_frames


def _table(rows: list[Row]) -> list[list[str]]:
    def cell(row: Row, key: str) -> str:
        if key not in row:
            return "-"
        if key == "round":
            return str(row[key] or "given")
        return f"{1e3 * row[key]:.1f}" if "rmse" in key else str(row[key])

    return [[cell(row, key) for key in COLUMNS] for row in rows]


def _error_curves(rows: list[Row]) -> list[Figure]:
    pairs = zip(CURVES.items(), COLOURS, strict=False)
    traces = {key: curve(rows, key, name, colour, 1e3, "round") for (key, name), colour in pairs}
    traces["expected_rmse_f"]["line"]["dash"] = "dot"
    figure = over_epochs(list(traces.values()), "force RMSE, meV/Å", "round")
    return [figure] if figure["data"] else []


def _calibration_plot(frames: list[Row]) -> list[Figure]:
    frames = [own for own in frames if own["calibrated_force_spread"] and not own["failure"]]
    frames = [own for own in frames if own["force_rmse"] is not None]
    if not frames:
        return []
    x, y = ([1e3 * own[key] for own in frames] for key in ("calibrated_force_spread", "force_rmse"))
    points = {"x": x, "y": y, "text": [own["folder"] for own in frames], "showlegend": False}
    ends, looks = [0, max(x + y)], {"mode": "markers", "marker": {"color": COLOURS[0]}}
    traces = [points | looks, guide(ends, ends)]
    return [figure_of(traces, "calibrated spread of a new frame, meV/Å", "its force RMSE, meV/Å")]
