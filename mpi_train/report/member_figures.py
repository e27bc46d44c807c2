"""A population's figures: each member's errors, and who took over whose weights."""

from itertools import pairwise

from mpi_train.report.figures import COLOURS, SET_NAMES, Figure, curve, over_epochs
from mpi_train.tables import ERROR_UNITS, Row

LINEAGE_AXES = {
    "score": "score",
    "lr": "peak learning rate",
    "force_loss_ratio": "force loss ratio",
    "stress_loss_ratio": "stress loss ratio",
}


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
