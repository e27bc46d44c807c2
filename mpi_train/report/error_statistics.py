"""What a model's predictions say about one data set, gathered a round of frames at a time."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from ase.data import chemical_symbols
from ase.formula import Formula

from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.shards import split_into_micro_batches
from mpi_train.files import explaining_write_errors, replacing
from mpi_train.inference.evaluator import Evaluator, Predicted
from mpi_train.parallel.group import Group
from mpi_train.progress_bar import ProgressBar
from mpi_train.records import GPA_PER_EV_A3, LABELS, LETTERS, SIX_COMPONENTS, Floats, Integers
from mpi_train.report.figures import SET_NAMES
from mpi_train.run_folder.folder import RunFolder
from mpi_train.run_folder.nep_files import NEP_SET_NAMES, prediction_files, prediction_lines

MOST_POINTS = 2000
FIRST_CELLS_ACROSS = 4096
FORCES = LABELS.index("forces")
WORST_FRAMES = 10
# Labels and predictions [entries, components], and each entry's place among the round's frames.
Pairs = tuple[Floats, Floats, Integers]
ATOMS_PER_RANK = 5_000  # of a round; a stop waits for its end
MOST_ATOMS = 200_000


class ThinnedPoints:
    """A scatter plot in bounded memory. Unlike a random sample, it never loses an outlier.

    It keeps the worst point of each cell of a grid, which coarsens until few cells are in use.
    """

    def __init__(self) -> None:
        self.points: Floats = np.zeros((0, 2))  # [points, 2]: label, prediction
        self.frames: Integers = np.zeros(0, np.int64)  # [points], rows of the dataset
        self.counts: Integers = np.zeros(0, np.int64)  # [points], how many each stands for
        self._width = 0.0  # of a cell; 0 while every point is kept

    def add(self, labels: Floats, predictions: Floats, frames: Integers) -> None:
        is_finite = np.isfinite(predictions)
        added = np.column_stack([labels, predictions])[is_finite]
        self.points = np.concatenate([self.points, added])
        self.frames = np.concatenate([self.frames, frames[is_finite]])
        self.counts = np.concatenate([self.counts, np.ones(len(added), np.int64)])
        if self._width:
            self._merge()
        while len(self.points) > MOST_POINTS:
            self._width = 2 * self._width or self._first_width()
            self._merge()

    def _first_width(self) -> float:
        low, high = np.percentile(self.points[:, 0], [1, 99])
        return max(float(high - low), 1e-6) / FIRST_CELLS_ACROSS

    def _merge(self) -> None:
        cells = np.floor(self.points / self._width)
        error = np.abs(self.points[:, 1] - self.points[:, 0])
        order = np.lexsort([-error, *cells.T])
        is_first = np.concatenate([[True], np.diff(cells[order], axis=0).any(axis=1)])
        self.counts = np.add.reduceat(self.counts[order], np.flatnonzero(is_first))
        self.points, self.frames = self.points[order[is_first]], self.frames[order[is_first]]


class ErrorStatistics:
    """A tally is [3]: the number of values, and the sums of their absolute and squared errors."""

    def __init__(self, dataset: Dataset, reference_energies: Floats) -> None:
        """`reference_energies` [max_z + 1], in eV, are taken off the plotted energies."""
        self._data, self._reference_energies = dataset, reference_energies
        # Each frame's index into the dataset's texts, for each way of grouping the frames.
        self._groups = {"by_config_type": dataset.config_type, "by_file": dataset.place[:, 0]}
        texts = len(dataset.texts)
        self._frames = {key: np.zeros(texts, np.int64) for key in self._groups}
        self._tallies = {key: np.zeros((texts, len(LABELS), 3)) for key in self._groups}
        self._by_element = np.zeros((len(chemical_symbols), len(LABELS), 3))
        self._squared_forces = 0.0  # of the labels
        self._parity = [ThinnedPoints() for _ in LABELS]
        self._worst: list[list[tuple[float, int]]] = [[] for _ in LABELS]  # RMSE, frame

    def add(self, subset: Subset, predicted: Predicted) -> None:
        data, rows = subset
        for key, group in self._groups.items():
            np.add.at(self._frames[key], group[rows], 1)
        pairs = _pairs(subset, predicted, self._reference_energies)
        for kind, (labels, predictions, owners) in enumerate(pairs):
            has_label = data.has_label[rows[owners], kind]
            if kind == FORCES:
                has_label = data.has_force_label(rows)
            labels, predictions = labels[has_label], predictions[has_label]
            owners, errors = owners[has_label], np.abs(predictions - labels)
            tallies = np.stack([np.ones_like(errors), errors, errors**2], axis=2).sum(axis=1)
            for key, group in self._groups.items():
                np.add.at(self._tallies[key][:, kind], group[rows[owners]], tallies)
            if kind == FORCES:
                self._squared_forces += float(np.square(labels).sum())
                numbers = data.numbers[data.atoms_of(rows)][has_label]
                np.add.at(self._by_element[:, kind], numbers, tallies)
            self._note_worst(kind, rows, owners, tallies)
            if labels.shape[1] == 9:
                labels, predictions = labels[:, SIX_COMPONENTS], predictions[:, SIX_COMPONENTS]
            frames = np.repeat(rows[owners], labels.shape[1])
            self._parity[kind].add(labels.ravel(), predictions.ravel(), frames)

    def as_plain_values(self) -> dict[str, Any]:
        """For JSON. Errors are in eV/atom, eV/Å and GPa."""
        atoms = self._by_element[:, FORCES, 0] // 3
        return {
            "frames": int(self._frames["by_file"].sum()),
            "errors": _metrics(self._tallies["by_file"].sum(axis=0)),
            "force_rms": (self._squared_forces / max(1, 3 * int(atoms.sum()))) ** 0.5,
            "by_element": {
                chemical_symbols[number]: {"count": int(atoms[number])}
                | _metrics(self._by_element[number])
                for number in np.flatnonzero(atoms)
            },
            **{key: self._by_group(key) for key in self._groups},
            "worst": {
                letter: [self._describe(row) | {"rmse": rmse} for rmse, row in worst]
                for letter, worst in zip(LETTERS, self._worst, strict=True)
                if worst
            },
            "plots_energy_less_references": True,
            "parity": {
                letter: self._plotted(thinned)
                for letter, thinned in zip(LETTERS, self._parity, strict=True)
                if len(thinned.points)
            },
        }

    def _by_group(self, key: str) -> dict[str, dict[str, float]]:
        frames, tallies = self._frames[key], self._tallies[key]
        return {
            self._data.texts[index]: {"count": int(frames[index])} | _metrics(tallies[index])
            for index in np.flatnonzero(frames).tolist()
        }

    def _note_worst(self, kind: int, rows: Integers, owners: Integers, tallies: Floats) -> None:
        count, squared = (np.bincount(owners, tallies[:, column]) for column in (0, 2))
        labelled = np.flatnonzero(count)
        rmse = np.nan_to_num(np.sqrt(squared[labelled] / count[labelled]), nan=np.inf)
        candidates = [*self._worst[kind], *zip(rmse.tolist(), rows[labelled].tolist(), strict=True)]
        self._worst[kind] = sorted(candidates, reverse=True)[:WORST_FRAMES]

    def _describe(self, row: int) -> dict[str, Any]:
        data, origin = self._data, self._data.origin(row)
        numbers = data.numbers[data.atoms_of(np.array([row]))]
        return {
            "file": origin.path,
            "frame": origin.frame,
            "line": origin.line,
            "formula": Formula.from_list([chemical_symbols[z] for z in numbers]).format("metal"),
            "config_type": data.texts[data.config_type[row]],
        }

    def _plotted(self, thinned: ThinnedPoints) -> dict[str, list[Any]]:
        places = self._data.place[thinned.frames]
        files, file_of_point = np.unique(places[:, 0], return_inverse=True)
        types = self._data.config_type[thinned.frames]
        types, type_of_point = np.unique(types, return_inverse=True)
        return {
            "labels": thinned.points[:, 0].round(6).tolist(),
            "predictions": thinned.points[:, 1].round(6).tolist(),
            "counts": thinned.counts.tolist(),
            "files": [self._data.texts[index] for index in files],
            "file": file_of_point.tolist(),
            "frame": places[:, 1].tolist(),
            "config_types": [self._data.texts[index] for index in types],
            "config_type": type_of_point.tolist(),
        }


def predict_set(
    group: Group,
    evaluator: Evaluator,
    set_name: str,
    subset: Subset,
    folder: RunFolder | None,
    between_rounds: Callable[[], None],
) -> dict[str, Any] | None:
    """Predicts a set. The root gets its error statistics, and writes any NEP files. Collective."""
    data, rows = subset
    limit = min(ATOMS_PER_RANK * group.size, MOST_ATOMS)
    names = prediction_files(set_name) if set_name in NEP_SET_NAMES else []
    paths = [folder.path / name for name in names] if folder else []
    statistics = ErrorStatistics(data, evaluator.model.reference_energies)
    title = f"Predicting the {SET_NAMES[set_name]} data"

    def record(part: Subset, predicted: Predicted) -> None:
        with np.errstate(all="ignore"):  # a diverged model's errors are reported as they are
            statistics.add(part, predicted)
            texts = prediction_lines(part, predicted) if paths else []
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


def _pairs(subset: Subset, predicted: Predicted, reference_energies: Floats) -> Iterator[Pairs]:
    """In eV/atom for each frame, in eV/Å for each atom, and in GPa for each frame."""
    data, rows = subset
    atoms, frames = data.atom_count[rows][:, None], np.arange(len(rows))
    references = data.sum_by_element(rows, reference_energies)
    labels, predictions = data.energy[rows] - references, predicted.energy - references
    yield labels[:, None] / atoms, predictions[:, None] / atoms, frames
    yield data.forces[data.atoms_of(rows)], predicted.forces, data.owners(rows)
    labels, predictions = data.stress[rows].reshape(-1, 9), predicted.stress.reshape(-1, 9)
    yield labels * GPA_PER_EV_A3, predictions * GPA_PER_EV_A3, frames


def _metrics(tallies: Floats) -> dict[str, float]:
    metrics: dict[str, float] = {}
    for letter, (count, absolute, squared) in zip(LETTERS, tallies.tolist(), strict=True):
        if count:
            metrics |= {
                f"mae_{letter}": absolute / count,
                f"rmse_{letter}": (squared / count) ** 0.5,
            }
    return metrics
