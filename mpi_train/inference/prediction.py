"""Predicting frames with one model or several. They stream through, so any amount fits."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

from mpi_train.config.accept import Doubts
from mpi_train.config.predict import PredictOptions
from mpi_train.console import logger
from mpi_train.data.dataset import Dataset, Subset
from mpi_train.data.distributed_read import GraphBuilder, work_in_rounds
from mpi_train.data.moving_neighbours import MovingNeighbours
from mpi_train.devices.device import Device
from mpi_train.inference.committee import find_models
from mpi_train.inference.distributed import FramePredictor, broadcast_model
from mpi_train.inference.domain_results import AtomResults
from mpi_train.inference.evaluator import Evaluator, Predicted, evaluator_on, log_kernels
from mpi_train.inference.prediction_file import add_per_atom, annotate, error_sums
from mpi_train.loss import SUMS_SHAPE, Loss
from mpi_train.model.files import model_digest, read_model
from mpi_train.model.potential import Potential
from mpi_train.model.record import require_seen_elements
from mpi_train.parallel.group import Group
from mpi_train.records import Floats, Frame

SMALLEST_SHARED = 200  # atoms; dividing a smaller frame among the ranks gains nothing


class NamedModel(NamedTuple):
    name: str  # recorded with each prediction
    model: Potential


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


def load_models(
    group: Group, names: Iterable[str], read: Callable[[Path], Potential] = read_model
) -> list[NamedModel]:
    """Gives all ranks the checkpoints, run folders or releases that the root has. Collective."""
    models = []
    for file in group.from_root(lambda: find_models(names)):
        model = broadcast_model(group, partial(read, file))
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
    per_atom: bool = False,
    spread_factor: float | None = None,
) -> Totals:
    """Predicts `frames` on all ranks, which all get the totals. Collective. No model changes.

    Only the root reads `frames`. Each rank passes its predictions through `convert`, and the root
    passes the results to `receive`, in the frames' order. A large frame is divided among the ranks.
    """
    evaluators = group.each(
        lambda: [evaluator_on(device, copy.deepcopy(model), options) for _, model in models]
    )
    log_kernels(group, evaluators[0].predictor.backend)
    names, totals = "; ".join(name for name, _ in models), Totals()

    def work(own: Sequence[Frame]) -> tuple[Any, Totals]:
        found, left_out = _predict_round(
            group, own, evaluators, names, options, per_atom, spread_factor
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
    return f"{' '.join(str(file).split())} (sha256 {model_digest(file)[:12]})"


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


def _predict_round(
    group: Group,
    frames: Sequence[Frame],
    evaluators: list[Evaluator],
    names: str,
    options: PredictOptions,
    per_atom: bool,
    spread_factor: float | None,
) -> tuple[Predictions, list[str]]:
    """Predicts each rank's own frames, and says why any is left out. Collective."""
    frames, graphs, left_out = group.each(partial(_graphs_of, frames, evaluators, options))
    shared = _frames_to_share(group, frames)
    # All that is collective comes first, since the rest may fail on one rank alone.
    by_model = [_predict_shared(group, e, frames, shared, options, per_atom) for e in evaluators]
    limit = options.micro_batch_edges
    predicted = [
        own.predict(Subset.whole(graphs[own.model.shape.cutoff]), found, limit, per_atom)
        for own, found in zip(evaluators, by_model, strict=True)
    ]
    atoms, shortest = annotate(frames, predicted, names, spread_factor), min(graphs)
    for row, annotated in enumerate(atoms if per_atom else ()):
        add_per_atom(annotated, [found[row] for found in by_model])
    return Predictions(frames, atoms, predicted, graphs[shortest], shortest), left_out


def _graphs_of(
    frames: Sequence[Frame], evaluators: list[Evaluator], options: PredictOptions
) -> tuple[Sequence[Frame], dict[float, Dataset], list[str]]:
    """The usable frames, their graphs by cutoff, and a reason for each other frame."""
    shapes = [evaluator.model.shape for evaluator in evaluators]
    max_z = min(shape.max_z for shape in shapes)
    graphs, left_out = dict[float, Dataset](), list[str]()
    # A frame that passes the checks at the longest cutoff passes at the others.
    for cutoff in sorted({shape.cutoff for shape in shapes}, reverse=True):
        build = GraphBuilder(cutoff, max_z, False, options.skip_bad_frames)
        graphs[cutoff], reasons = build(frames)
        frames = [frame for frame, reason in zip(frames, reasons, strict=True) if reason is None]
        left_out += filter(None, reasons)
    return frames, graphs, left_out


def _frames_to_share(group: Group, frames: Sequence[Frame]) -> list[tuple[int, int]]:
    """The rank and the row of each frame that is more than one rank's fair share. Collective."""
    sizes = group.all_gather([len(frame.numbers) for frame in frames])
    most = max(SMALLEST_SHARED, sum(map(sum, sizes)) / group.size)
    shared = [
        (rank, row) for rank, own in enumerate(sizes) for row, size in enumerate(own) if size > most
    ]
    for rank, row in shared if group.is_root else ():
        logger.info(f"A frame's {sizes[rank][row]:,} atoms are divided among {group.size} ranks.")
    return shared


def _predict_shared(
    group: Group,
    evaluator: Evaluator,
    frames: Sequence[Frame],
    shared: list[tuple[int, int]],
    options: PredictOptions,
    per_atom: bool,
) -> dict[int, AtomResults]:
    """The results for this rank's frames among `shared`, by row. Collective."""
    results = {}
    for rank, row in shared:
        predictor = group.each(lambda: evaluator.by_domain(options.micro_batch_edges))
        together = FramePredictor(group, predictor, MovingNeighbours(predictor.cutoff, skin=0))
        found = together(frames[row] if rank == group.rank else None, per_atom, rank)
        if found is not None:
            results[row] = found
    return results
