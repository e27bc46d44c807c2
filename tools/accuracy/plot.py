"""Force error against wall time, for the runs of the main table."""

from pathlib import Path

import numpy as np
from plotly import graph_objects

from tests import jobs


def write_plot(output: Path) -> Path:
    figure = graph_objects.Figure()
    for history in sorted(output.glob("*/history.jsonl")):
        rows = jobs.history(history.parent)
        kind = "valid" if rows and "valid_mae_f" in rows[0] else "train"
        figure.add_scatter(
            x=np.cumsum([row["train_seconds"] for row in rows]),
            y=[1e3 * row[f"{kind}_mae_f"] for row in rows],
            name=f"{history.parent.name} ({kind})",
        )
    figure.update_xaxes(type="log", title="Wall time of the steps, s")
    figure.update_yaxes(type="log", title="Force MAE, meV/Å")
    figure.write_html(path := output / "error_against_time.html")
    return path
