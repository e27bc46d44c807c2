"""From settings and files to a distillation's record: a new one, or the one to continue."""

import math
from pathlib import Path

import numpy as np

from mpi_train.config.distill import DEFAULT_ATOMS, FEWEST_BY_DEFAULT, DistillConfig
from mpi_train.console import logger
from mpi_train.data.readers import find_sources
from mpi_train.errors import InputError
from mpi_train.files import PARTIAL_SUFFIX
from mpi_train.inference.committee import find_models
from mpi_train.launcher import is_automatic_restart
from mpi_train.model.files import model_digest
from mpi_train.run_folder.folder import RUN_FILES, RunFolder
from mpi_train.workflows.distill.given_data import GivenData, Sources
from mpi_train.workflows.distill.record import DISTILLATION, OWN_FILES, Record, read_record
from mpi_train.workflows.distill.teacher import Teacher, measure_motion

MEASURED_STRUCTURES = 24


def claim_folder(config: DistillConfig, folder: RunFolder) -> tuple[Record | None, bool]:
    """Locks it, on rank 0. Returns the record to continue, and whether to overwrite."""
    inputs = find_models(config.load_model_path)
    for patterns in (config.train_data_path, config.valid_data_path, config.test_data_path):
        inputs += find_sources(patterns) if patterns else []
    folder.claim()
    for leftover in folder.holding((f".{DISTILLATION}.*{PARTIAL_SUFFIX}",)):
        leftover.unlink(missing_ok=True)
    named = [Path(name).expanduser() for name in config.train_data_path]
    _refuse_to_move(inputs, folder, RUN_FILES)
    _refuse_to_move(named, folder, OWN_FILES)
    if folder.decide_overwrite(config.overwrite, is_automatic_restart()):
        return None, True
    return read_record(folder), False


def open_record(
    config: DistillConfig,
    folder: RunFolder,
    stored: Record | None,
    overwrites: bool,
    data: GivenData,
    teacher: Teacher,
) -> Record:
    """The stored record or a new one, on rank 0. Nothing changes until all input is accepted."""
    digests = list(map(model_digest, find_models(config.load_model_path)))
    if stored is not None and stored.batches:
        stored.require_unchanged(config, digests, data)
        return stored
    if held_out := data.draw_held_out(config.seed):
        logger.info(f"{len(held_out):,} of the structures are not varied, but judge the student")
    sources = Sources(data.holding_out(held_out).varied, config.seed)
    count = max(MEASURED_STRUCTURES, sources.with_every_element)
    sample = [sources[index] for index in range(min(count, len(sources)))]
    motion = measure_motion(sample, teacher, config.temperature)
    usual = math.ceil(DEFAULT_ATOMS / np.mean([len(atoms) for atoms in sample]))
    structures = config.structures or max(usual, FEWEST_BY_DEFAULT)
    record = Record(teacher.name, digests, data.digest, structures, config.seed, *motion)
    record.held_out = held_out
    record.overwrote = overwrites or bool(stored and stored.overwrote)
    if overwrites:
        folder.move_aside((*RUN_FILES, *OWN_FILES), is_expected=True)
    elif stored is None:
        folder.make_room(set(), overwrites=False)
    record.write(folder)
    return record


def _refuse_to_move(inputs: list[Path], folder: RunFolder, names: tuple[str, ...]) -> None:
    own = [path.resolve() for path in folder.holding(names)]
    for path in inputs:
        if any(map(path.resolve().is_relative_to, own)):
            raise InputError(
                f"{path} is an input, and would be replaced by the student's run in {folder.path}. "
                "Give the student a folder of its own, as in --save_path student."
            )
