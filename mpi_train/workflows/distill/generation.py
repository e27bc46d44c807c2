"""Writing the model-labelled structures. The ranks share the batches, and rank 0 keeps them."""

import itertools
import math
import os
from functools import partial

from mpi_train.console import logger
from mpi_train.data.xyz_output import as_extended_xyz
from mpi_train.errors import InputError, StoppedEarly
from mpi_train.files import explaining_write_errors
from mpi_train.progress_bar import ProgressBar
from mpi_train.run_folder.folder import MODEL_LABELLED, RunFolder
from mpi_train.session import Session
from mpi_train.workflows.distill.folder import UNFINISHED, Record
from mpi_train.workflows.distill.given_data import Sources
from mpi_train.workflows.distill.teacher import Label
from mpi_train.workflows.distill.variation import BATCH, DEFORMED, Variation

Batch = tuple[bytes, list[str]]  # its text, and each frame's config_type


def generate(
    session: Session, folder: RunFolder, record: Record, sources: Sources, label: Label
) -> None:
    """Makes the batches that are left. Collective, but only the root's `record` follows them."""
    world, batches = session.world, math.ceil(record.structures / BATCH)
    world.on_root(lambda: record.rewind_if_frames_are_lost(folder))
    first = world.broadcast(record.batches)

    def make(number: int) -> Batch | None:
        if number >= batches:
            return None
        variation = Variation(sources.__getitem__, label, record.motion, record.seed, number)
        try:
            frames = list(itertools.islice(variation, record.structures - number * BATCH))
        except StoppedEarly:  # the other ranks' batches may be whole
            return None
        return as_extended_xyz(frames), [atoms.info["config_type"] for atoms in frames]

    def keep(made: list[Batch | None]) -> None:
        for batch in made:
            if batch is None:
                return
            record.append(folder, *batch)

    logger.info(
        f"Continuing after {min(first * BATCH, record.structures):,} generated structures"
        if first
        else f"Generating {record.structures:,} structures, at up to {record.temperature:g} K"
    )
    if note := coverage_note(record.structures, len(sources)):
        logger.info(note)
    shown = ProgressBar("Labelling", "batches", is_shown=world.is_root, total=batches, done=first)
    with shown as progress:
        for start in range(first, batches, world.size):
            made = world.gather(world.each(partial(make, start + world.rank)))
            world.on_root(partial(keep, made))
            progress.advance(min(world.size, batches - start))
            try:
                session.stop_if_asked(or_late=True)
            except StoppedEarly as stop:
                count = world.broadcast(sum(record.kinds.values()))
                raise StoppedEarly(
                    f"{stop} {count:,} generated structures are saved. The same command, without "
                    "any --overwrite, continues the run."
                ) from None
    world.on_root(lambda: _finish(folder, record))


def coverage_note(structures: int, given: int) -> str | None:
    """Says so if some of the `given` structures have no part in the generated ones."""
    whole, rest = divmod(structures, BATCH)
    varied = whole * len(DEFORMED) + min(rest, len(DEFORMED))
    if varied >= given:
        return None
    return (
        f"Only {varied:,} of your {given:,} structures are varied, drawn at random, so the student "
        "may miss a rare phase or defect. To vary all, start a run with --structures "
        f"{math.ceil(given / len(DEFORMED)) * BATCH}."
    )


def _finish(folder: RunFolder, record: Record) -> None:
    count, path = sum(record.kinds.values()), folder.path / MODEL_LABELLED
    if count < record.structures / 2:
        raise InputError(
            f"Only {count:,} of {record.structures:,} generated structures could be used. In the "
            "others, atoms collapse or the teacher's forces are huge. Check the teacher on your "
            "structures with predict, or start again with a lower --temperature and --overwrite."
        )
    folder.require_in_place()
    with explaining_write_errors(path):
        os.truncate(folder.path / UNFINISHED, record.length)
        (folder.path / UNFINISHED).replace(path)
    kinds = ", ".join(f"{own:,} {kind}" for kind, own in record.kinds.items())
    logger.info(f"Wrote {count:,} model-labelled structures to {path}: {kinds}")
    if count < record.structures:
        logger.info(
            f"{record.structures - count:,} more were left out, where the teacher let atoms "
            "collapse or gave huge forces."
        )
