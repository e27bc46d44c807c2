"""The `predict` command: from files to a file, around `predict` and `select`."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from mpi_train.config.accept import Doubts
from mpi_train.config.given import is_given
from mpi_train.config.option import check_paths
from mpi_train.config.predict import PredictConfig
from mpi_train.console import logger
from mpi_train.data.readers import Needs, ReadNotes, find_sources, read_frames
from mpi_train.data.summary import report_notes
from mpi_train.data.xyz_output import as_extended_xyz
from mpi_train.devices.device import Device
from mpi_train.errors import InputError
from mpi_train.files import refuse_to_replace_inputs
from mpi_train.inference.committee import find_models, spread_factor
from mpi_train.inference.output import PredictionFile
from mpi_train.inference.prediction import NamedModel, Totals, load_models, predict
from mpi_train.inference.selection import select
from mpi_train.parallel.world import World
from mpi_train.records import Frame
from mpi_train.session import Session
from mpi_train.tables import error_table

NAMING_OPTIONS = ("energy_key", "forces_key", "stress_key", "virial_key", "head")


def run(session: Session, config: PredictConfig) -> None:
    world, log = session.world, session.log
    notes = ReadNotes()
    world.on_root(lambda: check_paths(config))
    output = PredictionFile(Path(config.output))
    frames = world.on_root(lambda: _open_input(config, notes)) or ()
    with contextlib.closing(output):
        world.on_root(output.open)
        device = session.device_for(config)
        models = load_models(world, config.load_model_path)
        for name, _ in models:
            logger.info(f"Model: {name}")
        log.relay_warnings()
        written, totals = _write(world, device, models, frames, config, output)
        world.on_root(lambda: _finish(output, written, totals, notes))
    log.relay_warnings()


def _open_input(config: PredictConfig, notes: ReadNotes) -> Iterator[Frame]:
    sources = find_sources(config.data_path, notes)
    if unread := notes.doubts.pop("unread_files", None):
        notes.warnings.append(" ".join(unread))
    inputs = [*sources, *find_models(config.load_model_path)]
    refuse_to_replace_inputs(Path(config.output).expanduser(), inputs)
    # The keys of a training's settings file need not be in structures that have no labels yet.
    require_keys = any(is_given(config, name) for name in NAMING_OPTIONS)
    needs = Needs((), config.accept)
    frames = read_frames(
        sources, config, notes, keep_extras=True, require_keys=require_keys, needs=needs
    )
    return _without_doubts(frames, notes, Doubts(config.accept))


def _without_doubts(frames: Iterable[Frame], notes: ReadNotes, doubts: Doubts) -> Iterator[Frame]:
    """The readers have dropped the doubtful labels, so what is left is about structures."""
    for frame in frames:
        while notes.doubts:
            name, (cause, mend) = notes.doubts.popitem()
            if name not in doubts.accepted:
                doubts.refuse(name, cause, mend)
        yield frame


def _write(
    world: World,
    device: Device,
    models: list[NamedModel],
    frames: Iterable[Frame],
    config: PredictConfig,
    output: PredictionFile,
) -> tuple[int, Totals]:
    """Also returns how many frames were written."""
    factor = world.from_root(lambda: spread_factor(find_models(config.load_model_path)))
    if config.select:
        count, distance, folder = config.select, config.select_distance, output.scratch_folder
        chosen, totals = select(
            world, device, models, frames, config, count, distance, folder, factor
        )
        world.on_root(lambda: output.write(as_extended_xyz(chosen)))
        return len(chosen), totals
    totals = predict(
        world,
        device,
        models,
        frames,
        config,
        output.write,
        lambda own: as_extended_xyz(own.atoms),
        config.per_atom,
        factor,
    )
    return totals.frames, totals


def _finish(output: PredictionFile, written: int, totals: Totals, notes: ReadNotes) -> None:
    notes.left_out |= dict.fromkeys(totals.left_out, 1)
    report_notes(notes, Doubts(()))
    if not totals.frames:
        raise InputError("--data_path has no frame that can be used.")
    output.finish()
    logger.info(f"Wrote {written:,} frames to {output.path}")
    if errors := totals.errors():
        logger.info("Errors:\n" + error_table({"data": errors}))
