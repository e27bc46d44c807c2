"""The `predict` command. Frames stream through in rounds, so any amount fits the memory."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from loguru import logger

from mpi_train import __version__
from mpi_train.config.accept import Doubts
from mpi_train.config.predict import PredictConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.data.rounds import GraphBuilder, work_in_rounds
from mpi_train.data.summary import report_notes
from mpi_train.errors import InputError
from mpi_train.evaluation.committee import find_models, force_spreads
from mpi_train.evaluation.evaluator import Evaluator
from mpi_train.evaluation.likeness import signature_of
from mpi_train.evaluation.placement import evaluator_on, place_ranks
from mpi_train.evaluation.prediction_file import annotate, as_extended_xyz, error_sums
from mpi_train.evaluation.selection import Candidate, Selection, candidate_from
from mpi_train.evaluation.shipping import ship_model
from mpi_train.files import explaining_write_errors, replacing
from mpi_train.loss import SUMS_SHAPE, Loss
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.record import require_seen_elements
from mpi_train.model.stock_files import read_model
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Frame
from mpi_train.run.log import RunLog
from mpi_train.stop_signals import StopRequest
from mpi_train.tables import error_table


class Part(NamedTuple):
    """One rank's results for one round."""

    text: bytes
    candidates: list[Candidate]  # instead of the text, for --select
    frames: int
    sums: Floats
    counts: Floats
    refusals: list[str]


class Output:
    """On rank 0. The file takes its name only when all of it has been written."""

    def __init__(
        self, config: PredictConfig, notes: ReadNotes, open_files: contextlib.ExitStack
    ) -> None:
        self.config, self.notes, self._open_files = config, notes, open_files
        self.path = path = Path(config.output).expanduser()
        self._stream = open_files.enter_context(replacing(path))
        with explaining_write_errors(path):
            spool = open_files.enter_context(tempfile.TemporaryFile(dir=path.parent))  # noqa: SIM115
        self._selection = Selection(spool)
        self.frames, self.sums, self.counts = 0, np.zeros(SUMS_SHAPE), np.zeros(3)

    def add(self, parts: list[Part]) -> None:
        for part in parts:
            with explaining_write_errors(self.path):
                self._stream.write(part.text)
                self._selection.add(part.candidates)
            self.frames += part.frames
            self.sums += part.sums
            self.counts += part.counts
            self.notes.left_out |= dict.fromkeys(part.refusals, 1)

    def finish(self) -> None:
        report_notes(self.notes, Doubts(()))
        if not self.frames:
            raise InputError("--data_path has no frame that can be used.")
        written = self._write_selection(self.config.select) if self.config.select else self.frames
        self._open_files.close()
        logger.info(f"Wrote {written:,} frames to {self.path}")
        if self.counts.any():
            logger.info("Errors:\n" + error_table({"data": Loss().metrics(self.sums, self.counts)}))

    def _write_selection(self, count: int) -> int:
        with explaining_write_errors(self.path):
            chosen = self._selection.choose(count, self.config.select_distance)
            self._stream.writelines(candidate.text for candidate in chosen)
        return len(chosen)


def run(world: World, config: PredictConfig, log: RunLog, stop: StopRequest) -> None:
    notes, path = ReadNotes(), Path(config.output).expanduser()
    model_files = world.from_root(lambda: _model_files(config))
    sources = world.from_root(lambda: _sources(config, model_files, path, notes))
    device = place_ranks(world, config)
    models = [ship_model(world, partial(read_model, file)) for file in model_files]
    evaluators = world.each(lambda: [evaluator_on(device, model, config) for model in models])
    log.relay_warnings()

    frames = read_frames(sources, config, notes, keep_extras=True, needs=Needs((), config.accept))
    doubts = Doubts(config.accept)
    frames = _with_seen_elements(_without_doubts(frames, notes, doubts), models, doubts)
    with contextlib.ExitStack() as open_files:
        output = world.on_root(lambda: Output(config, notes, open_files))
        work = partial(_predict, evaluators=evaluators, config=config)
        for parts in work_in_rounds(world, frames, work, "Predicting"):
            world.each(partial(output.add, parts) if output else lambda: None)
        world.each(output.finish if output else lambda: None)
    log.relay_warnings()


def _model_files(config: PredictConfig) -> list[Path]:
    files = find_models(config.load_model_path)
    if config.select and len({file.resolve() for file in files}) < 2:
        raise InputError(
            "--select needs the spread of several models. Give --load_model_path two or more, or "
            "the folder of a run with --population_mode committee."
        )
    return files


def _sources(
    config: PredictConfig, model_files: list[Path], output: Path, notes: ReadNotes
) -> list[Path]:
    sources = find_sources(config.data_path, notes)
    if unread := notes.doubts.pop("unread_files", None):
        notes.warnings.append(" ".join(unread))
    inputs = [*sources, *model_files]
    if output.exists() and any(output.samefile(path) for path in inputs):
        raise InputError(f"--output {output} is one of the inputs, and would replace it.")
    if output.suffix not in (".xyz", ".extxyz"):
        raise InputError(f"--output {output} will be extended XYZ. End its name with .xyz.")
    if output.exists() and not output.is_file():
        raise InputError(f"--output {output} is no regular file. Name a file to write.")
    with explaining_write_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    return sources


def _without_doubts(frames: Iterable[Frame], notes: ReadNotes, doubts: Doubts) -> Iterator[Frame]:
    """The readers have dropped the doubtful labels, so what is left is about structures."""
    for frame in frames:
        while notes.doubts:
            name, (cause, mend) = notes.doubts.popitem()
            if name not in doubts.accepted:
                doubts.refuse(name, cause, mend)
        yield frame


def _with_seen_elements(
    frames: Iterable[Frame], models: list[M3GNet], doubts: Doubts
) -> Iterator[Frame]:
    checked: set[int] = set()
    for frame in frames:
        if not checked.issuperset(frame.numbers.tolist()):
            checked.update(frame.numbers.tolist())
            for model in models:
                # An element beyond the model's table is a bad frame, which may be skipped.
                numbers = frame.numbers[frame.numbers <= model.shape.max_z]
                require_seen_elements(model.record, numbers, str(frame.origin), doubts)
        yield frame


def _predict(frames: Sequence[Frame], evaluators: list[Evaluator], config: PredictConfig) -> Part:
    shapes = [evaluator.model.shape for evaluator in evaluators]
    max_z = min(shape.max_z for shape in shapes)
    datasets, refusals = {}, list[str]()
    # A frame that passes the checks at the longest cutoff passes at the others.
    for cutoff in sorted({shape.cutoff for shape in shapes}, reverse=True):
        datasets[cutoff], reasons = GraphBuilder(cutoff, max_z, False, config.skip_bad_frames)(
            frames
        )
        frames = [frame for frame, reason in zip(frames, reasons, strict=True) if reason is None]
        refusals += filter(None, reasons)
    by_model = [
        evaluator.predict(Subset.whole(datasets[evaluator.model.shape.cutoff]))
        for evaluator in evaluators
    ]
    annotated = annotate(frames, by_model, f"mpi_train-{__version__}")
    tallies = (len(frames), *error_sums(frames, annotated), refusals)
    if not config.select:
        return Part(as_extended_xyz(annotated), [], *tallies)
    cutoff = min(datasets)  # the last to be built, so its rows are `frames`
    data = datasets[cutoff]
    by_atom = force_spreads(np.stack([predicted.forces for predicted in by_model]))
    spreads = np.split(by_atom, data.atom_start[1:-1])
    candidates = [
        candidate_from(atoms, frame.origin, signature_of(data, row, cutoff, spreads[row]))
        for row, (frame, atoms) in enumerate(zip(frames, annotated, strict=True))
    ]
    return Part(b"", candidates, *tallies)
