"""Checkpoint files. docs/dev/checkpoints.md describes the format."""

import io
import json
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from loguru import logger

from mpi_train import __version__
from mpi_train.errors import InputError
from mpi_train.files import load_torch_file, torch_bytes, write_whole
from mpi_train.run.folder import CHECKPOINT, PREVIOUS_CHECKPOINT, RunFolder
from mpi_train.run.upgrades import FORMAT, upgrade


class RunIdentity(NamedTuple):
    """What a run was started with. It is the same in all of the run's checkpoints."""

    run_id: str
    settings: dict[str, Any]
    digests: dict[str, str | None]  # of the data and the starting model, by option
    review: dict[str, Any]  # what was decided about the frames: the fields of training.Review


class Checkpoint(NamedTuple):
    identity: RunIdentity
    start: dict[str, Any]  # the model before the first step, as a MatterSim checkpoint
    whitening: dict[str, Any]  # the coordinates in which a fine-tuning steps; or empty
    state: dict[str, Any]
    serial: int  # grows with each checkpoint of a run


class Damaged(Exception):
    pass


def encode(checkpoint: Checkpoint) -> bytes:
    content = checkpoint._asdict() | {"identity": json.dumps(checkpoint.identity._asdict())}
    return torch_bytes({"format": FORMAT, "written_by": __version__} | content)


def decode(content: bytes, name: str) -> Checkpoint:
    try:
        # torch reads past a wrong checksum.
        if zipfile.ZipFile(io.BytesIO(content)).testzip() is not None:
            raise Damaged
        stored = load_torch_file(io.BytesIO(content), name)
        is_known = stored["format"] <= FORMAT
        if is_known:
            stored["identity"] = json.loads(stored["identity"])
    except Exception as error:
        raise Damaged from error
    if not is_known:
        raise InputError(
            f"{name} has format {stored['format']}, from mpi_train {stored.get('written_by')}, "
            f"and this version, {__version__}, reads up to format {FORMAT}. Upgrade mpi_train."
        )
    upgrade(stored)  # a fault in this must not pass for damage, which sets the file aside
    stored["identity"] = RunIdentity(**stored["identity"])
    return Checkpoint(*(stored[field] for field in Checkpoint._fields))


def write_checkpoint(folder: Path, content: bytes) -> None:
    write_whole(folder / CHECKPOINT, content, keep_old_as=folder / PREVIOUS_CHECKPOINT)


def read_checkpoint(folder: Path) -> Checkpoint | None:
    """The newest that is whole. A damaged one is renamed, lest it replace the good one."""
    damaged = []
    for path in (folder / CHECKPOINT, folder / PREVIOUS_CHECKPOINT):
        if not path.exists():
            continue
        try:
            checkpoint = decode(path.read_bytes(), str(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except Damaged:
            logger.warning(f"{path} is damaged.")
            damaged.append(path)
            continue
        for newer in damaged:
            newer.replace(newer.with_suffix(".damaged.pt"))
            logger.warning(f"Going back to {path}.")
        return checkpoint
    return None


def make_room_for(run_id: str, folder: RunFolder) -> None:
    """Before a run is written to a folder that it did not start in: moves any other one aside."""
    kept = read_checkpoint(folder.path)
    if kept is None or kept.identity.run_id != run_id:
        folder.move_aside()
    folder.remove_partial_files()
