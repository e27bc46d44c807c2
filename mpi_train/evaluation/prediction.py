"""Predicting frames with one model or several. They stream through, so any amount fits."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from mpi_train.config.accept import Doubts
from mpi_train.config.predict import PredictOptions
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.distributed_read import GraphBuilder, work_in_rounds
from mpi_train.devices.device import Device
from mpi_train.evaluation.committee import find_models
from mpi_train.evaluation.distributed import broadcast_model
from mpi_train.evaluation.evaluator import Evaluator, Predicted
from mpi_train.evaluation.placement import evaluator_on, log_kernels
from mpi_train.evaluation.prediction_file import annotate, error_sums
from mpi_train.loss import SUMS_SHAPE, Loss
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.record import require_seen_elements
from mpi_train.model.stock_files import read_model
from mpi_train.parallel.group import Group
from mpi_train.records import Floats, Frame


class NamedModel(NamedTuple):
    name: str  # recorded with each prediction
    model: M3GNet


class Predictions(NamedTuple):
    """Of one rank's frames in one round."""

    frames: Sequence[Frame]
    atoms: list[Atoms]  # the same, with the models' mean as results and the labels as REF_ keys
    by_model: list[Predicted]
    graphs: Dataset  # a row per frame
    cutoff: float  # Å, of `graphs`: the shortest of the models'


@dataclasses.dataclass
class Totals:
    frames: int = 0
    left_out: list[str] = dataclasses.field(default_factory=list)  # a reason per bad frame
    sums: Floats = dataclasses.field(default_factory=lambda: np.zeros(SUMS_SHAPE))
    counts: Floats = dataclasses.field(default_factory=lambda: np.zeros(3))  # of each label

    def add(self, other: "Totals") -> None:
        self.frames += other.frames
        self.left_out += other.left_out
        self.sums += other.sums
        self.counts += other.counts

    def errors(self) -> dict[str, float]:
        """Empty without labels."""
        return Loss().metrics(self.sums, self.counts) if self.counts.any() else {}


def load_models(group: Group, names: Iterable[str]) -> list[NamedModel]:
    """Collective. `names` are checkpoints, run folders or releases, which only the root needs."""
    models = []
    for file in group.from_root(lambda: find_models(names)):
        model = broadcast_model(group, partial(read_model, file))
        models.append(NamedModel(group.from_root(partial(_name_of, file)), model))
    return models


def predict(
    group: Group,
    device: Device,
    models: Sequence[NamedModel],
    frames: Iterable[Frame],
    options: PredictOptions,
    receive: Callable[[Any], None],
    convert: Callable[[Predictions], Any] = lambda predictions: predictions.atoms,
    spread_factor: float | None = None,
) -> Totals:
    """Collective. The models are left as they are, and every rank gets the totals.

    Only the root reads `frames`. Each rank passes its predictions through `convert`, and the root
    passes the results to `receive`, in the frames' order.
    """
    evaluators = group.each(
        lambda: [evaluator_on(device, copy.deepcopy(model), options) for _, model in models]
    )
    log_kernels(group, evaluators[0].predictor.backend)
    names, totals = "; ".join(name for name, _ in models), Totals()

    def work(own: Sequence[Frame]) -> tuple[Any, Totals]:
        found, left_out = _predict_here(
            own, evaluators, names, options.skip_bad_frames, spread_factor
        )
        errors = error_sums(found.frames, found.atoms)
        return convert(found), Totals(len(found.frames), left_out, *errors)

    def collect(parts: list[tuple[Any, Totals]]) -> None:
        for result, own_totals in parts:
            receive(result)
            totals.add(own_totals)

    checked = _with_seen_elements(frames, models, Doubts(options.accept))
    for parts in work_in_rounds(group, checked, work, "Predicting"):
        group.on_root(partial(collect, parts))
    return group.broadcast(totals)


def _name_of(file: Path) -> str:
    """With a digest, since a run replaces its best model as it goes on."""
    digest = hashlib.sha256(file.read_bytes()).hexdigest()
    return f"{' '.join(str(file).split())} (sha256 {digest[:12]})"


def _with_seen_elements(
    frames: Iterable[Frame], models: Sequence[NamedModel], doubts: Doubts
) -> Iterator[Frame]:
    checked: set[int] = set()
    for frame in frames:
        if not checked.issuperset(frame.numbers.tolist()):
            checked.update(frame.numbers.tolist())
            for _, model in models:
                # An element beyond the model's table is a bad frame, which may be skipped.
                numbers = frame.numbers[frame.numbers <= model.shape.max_z]
                require_seen_elements(model.record, numbers, str(frame.origin), doubts)
        yield frame


def _predict_here(
    frames: Sequence[Frame],
    evaluators: list[Evaluator],
    names: str,
    skip_bad_frames: bool,
    spread_factor: float | None,
) -> tuple[Predictions, list[str]]:
    """Also the reason for each frame that is left out."""
    shapes = [evaluator.model.shape for evaluator in evaluators]
    max_z = min(shape.max_z for shape in shapes)
    graphs, left_out = dict[float, Dataset](), list[str]()
    # A frame that passes the checks at the longest cutoff passes at the others.
    for cutoff in sorted({shape.cutoff for shape in shapes}, reverse=True):
        graphs[cutoff], reasons = GraphBuilder(cutoff, max_z, False, skip_bad_frames)(frames)
        frames = [frame for frame, reason in zip(frames, reasons, strict=True) if reason is None]
        left_out += filter(None, reasons)
    by_model = [
        evaluator.predict(Subset.whole(graphs[evaluator.model.shape.cutoff]))
        for evaluator in evaluators
    ]
    atoms, shortest = annotate(frames, by_model, names, spread_factor), min(graphs)
    return Predictions(frames, atoms, by_model, graphs[shortest], shortest), left_out
