"""Writing a file so that it is either whole or as it was, and reading torch files safely."""

import contextlib
import io
import os
import pickle
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from mpi_train.errors import InputError, RunError

PARTIAL_SUFFIX = ".partial"
# By these, a run folder stands for its models. `run/folder.py` has the rest of its layout.
BEST_MODEL, SUMMARY, MEMBERS = "best_model.pth", "summary.json", "members"


@contextlib.contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was written before is intact. "
            "Free some space or mend the permissions, then repeat the command."
        ) from None


@contextlib.contextmanager
def replacing(path: Path, keep_old_as: Path | None = None) -> Iterator[IO[bytes]]:
    """A stream whose content takes the place of `path` once all of it is on the disk."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with explaining_write_errors(path):
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            if keep_old_as is not None and path.exists():
                path.replace(keep_old_as)
            partial.replace(path)
        _sync_folder(path.parent)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_whole(path: Path, content: bytes, keep_old_as: Path | None = None) -> None:
    with replacing(path, keep_old_as) as stream:
        stream.write(content)


def write_new_files(folder: Path, files: dict[str, bytes]) -> None:
    """Writes none of them if one would replace a file with other content."""
    with explaining_write_errors(folder):
        for name, content in files.items():
            if (folder / name).exists() and (folder / name).read_bytes() != content:
                raise InputError(f"{folder / name} exists and would be lost. Name another folder.")
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            write_whole(folder / name, content)


def _sync_folder(folder: Path) -> None:
    """Makes a rename survive a power cut. Some network file systems refuse this, harmlessly."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def torch_bytes(content: Any) -> bytes:
    import torch  # slow to import, and not needed by every user of this module

    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def load_torch_file(source: Path | IO[bytes], name: str) -> Any:
    """Tensors and plain values only: a file that would run code is refused."""
    import torch

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the pickle protocol of files that then fail
            return torch.load(source, map_location="cpu", weights_only=True)
    except OSError as error:
        reason = error.strerror or str(error)
    except pickle.UnpicklingError:
        reason = "it is no PyTorch file, or it holds objects that could run code when loaded"
    except Exception:  # a damaged archive fails in many ways inside torch
        reason = "it is damaged, cut off, or no PyTorch file"
    raise InputError(f"Cannot read {name}: {reason}.")
