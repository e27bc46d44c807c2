"""Predicting a whole data set in rounds, which bound the memory, for NEP's files and the report."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mpi_train.data.dataset import Subset
from mpi_train.data.shards import split_into_micro_batches
from mpi_train.files import explaining_write_errors, replacing
from mpi_train.inference.evaluator import Evaluator, Predicted
from mpi_train.parallel.group import Group
from mpi_train.progress_bar import ProgressBar
from mpi_train.report.error_statistics import ErrorStatistics
from mpi_train.report.figures import SET_NAMES
from mpi_train.run_folder.folder import RunFolder
from mpi_train.run_folder.nep_files import NEP_SET_NAMES, prediction_files, prediction_lines

ATOMS_PER_RANK = 5_000  # of a round; a stop waits for its end
MOST_ATOMS = 200_000


def predict_set(
    group: Group,
    evaluator: Evaluator,
    set_name: str,
    subset: Subset,
    folder: RunFolder,
    between_rounds: Callable[[], None],
) -> dict[str, Any] | None:
    """Predicts a set. The root gets its error statistics, and writes its NEP files. Collective."""
    data, rows = subset
    limit = min(ATOMS_PER_RANK * group.size, MOST_ATOMS)
    has_files = set_name in NEP_SET_NAMES
    paths = [folder.path / name for name in prediction_files(set_name)] if has_files else []
    statistics = ErrorStatistics(data, evaluator.model.reference_energies)
    title = f"Predicting the {SET_NAMES[set_name]} data"

    def record(part: Subset, predicted: Predicted) -> None:
        with np.errstate(all="ignore"):  # a diverged model's errors are reported as they are
            statistics.add(part, predicted)
            texts = prediction_lines(part, predicted) if has_files else []
        for path, stream, text in zip(paths, streams, texts, strict=True):
            with explaining_write_errors(path):
                stream.write(text)

    with (
        contextlib.ExitStack() as files,
        ProgressBar(title, "frames", is_shown=group.is_root, total=len(rows)) as progress,
    ):
        streams = group.on_root(lambda: [files.enter_context(replacing(p)) for p in paths]) or []
        for part_rows in split_into_micro_batches(rows, data.atom_count[rows], limit):
            if progress.done:
                group.each(between_rounds)
            part = Subset(data, part_rows)
            group.on_root(partial(record, part, evaluator.predict_together(group, part)))
            progress.advance(len(part_rows))
        group.on_root(files.close)
    return group.on_root(statistics.as_plain_values)
