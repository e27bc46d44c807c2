"""Reading and writing checkpoint files."""

import dataclasses
import io
import json
import zipfile
from pathlib import Path

from mpi_train import __version__
from mpi_train.config.resolved import Recipe
from mpi_train.console import logger
from mpi_train.errors import InputError
from mpi_train.files import load_torch_file, torch_bytes, write_whole
from mpi_train.run_folder.checkpoint_layout import (
    FORMAT,
    POPULATION_FORMAT,
    Checkpoint,
    RunIdentity,
)
from mpi_train.run_folder.folder import CHECKPOINT, PREVIOUS_CHECKPOINT, RunFolder


class Damaged(Exception):
    pass


def encode(checkpoint: Checkpoint) -> bytes:
    identity = json.dumps(checkpoint.identity._asdict(), default=dataclasses.asdict)
    content = checkpoint._asdict() | {"identity": identity}
    return torch_bytes({"written_by": __version__} | content)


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
    population = (stored["state"] or {}).get("population")
    if population and population["format"] > POPULATION_FORMAT:
        raise InputError(
            f"The checkpoint's population has format {population['format']}, and this version "
            f"reads up to format {POPULATION_FORMAT}. Upgrade mpi_train."
        )
    identity = stored["identity"]
    identity["recipe"] = identity.get("recipe") and Recipe(**identity["recipe"])
    stored["identity"] = RunIdentity(*map(identity.get, RunIdentity._fields))
    return Checkpoint(*(stored.get(field, {}) for field in Checkpoint._fields))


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
