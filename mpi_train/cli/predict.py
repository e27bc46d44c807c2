"""The `predict` command. Frames stream through in rounds, so any amount fits the memory."""

import contextlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from loguru import logger

from mpi_train import __version__
from mpi_train.config.predict import PredictConfig
from mpi_train.data.dataset import Subset
from mpi_train.data.readers import ReadNotes, find_sources, read_frames
from mpi_train.data.rounds import GraphBuilder, work_in_rounds
from mpi_train.data.summary import report_notes
from mpi_train.errors import InputError
from mpi_train.evaluation.evaluator import Evaluator
from mpi_train.evaluation.placement import evaluator_on, place_ranks
from mpi_train.evaluation.prediction_file import annotate, as_extended_xyz, error_sums
from mpi_train.evaluation.shipping import ship_model
from mpi_train.files import explaining_write_errors, replacing
from mpi_train.loss import SUMS_SHAPE, Loss
from mpi_train.model.m3gnet import M3GNet
from mpi_train.model.pretrained import find_model
from mpi_train.model.stock_files import read_model
from mpi_train.parallel.world import World
from mpi_train.records import Floats, Frame
from mpi_train.run.log import RunLog
from mpi_train.stop_signals import StopRequest
from mpi_train.tables import error_table


class Part(NamedTuple):
    """One rank's results for one round."""

    text: bytes
    frames: int
    sums: Floats
    counts: Floats
    refusals: list[str]


class Output:
    """On rank 0. The file takes its name only when all of it has been written."""

    def __init__(self, path: Path, notes: ReadNotes, open_files: contextlib.ExitStack) -> None:
        self.path, self.notes, self._open_files = path, notes, open_files
        self._stream = open_files.enter_context(replacing(path))
        self.frames, self.sums, self.counts = 0, np.zeros(SUMS_SHAPE), np.zeros(3)

    def add(self, parts: list[Part]) -> None:
        for part in parts:
            with explaining_write_errors(self.path):
                self._stream.write(part.text)
            self.frames += part.frames
            self.sums += part.sums
            self.counts += part.counts
            self.notes.left_out |= dict.fromkeys(part.refusals, 1)

    def finish(self) -> None:
        report_notes(self.notes)
        if not self.frames:
            raise InputError("--data_path has no frame that can be used.")
        self._open_files.close()
        logger.info(f"Wrote {self.frames:,} frames to {self.path}")
        if self.counts.any():
            logger.info("Errors:\n" + error_table({"data": Loss().metrics(self.sums, self.counts)}))


def run(world: World, config: PredictConfig, log: RunLog, stop: StopRequest) -> None:
    notes, path = ReadNotes(), Path(config.output).expanduser()
    sources = world.from_root(lambda: _sources(config, path, notes))
    device = place_ranks(world, config)
    models = [ship_model(world, partial(_read, name)) for name in config.load_model_path]
    evaluators = world.each(lambda: [evaluator_on(device, model, config) for model in models])
    log.relay_warnings()

    frames = read_frames(sources, config, notes, keep_extras=True)
    with contextlib.ExitStack() as open_files:
        output = world.on_root(lambda: Output(path, notes, open_files))
        work = partial(_predict, evaluators=evaluators, config=config)
        for parts in work_in_rounds(world, frames, work, "Predicting"):
            world.each(partial(output.add, parts) if output else lambda: None)
        world.each(output.finish if output else lambda: None)
    log.relay_warnings()


def _read(name_or_path: str) -> M3GNet:
    return read_model(find_model(name_or_path))


def _sources(config: PredictConfig, output: Path, notes: ReadNotes) -> list[Path]:
    sources = find_sources(config.data_path, notes)
    inputs = [*sources, *map(find_model, config.load_model_path)]
    if output.exists() and any(output.samefile(path) for path in inputs):
        raise InputError(f"--output {output} is one of the inputs, and would replace it.")
    if output.suffix not in (".xyz", ".extxyz"):
        raise InputError(f"--output {output} will be extended XYZ. End its name with .xyz.")
    if output.exists() and not output.is_file():
        raise InputError(f"--output {output} is no regular file. Name a file to write.")
    with explaining_write_errors(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    return sources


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
    return Part(as_extended_xyz(annotated), len(frames), *error_sums(frames, annotated), refusals)
