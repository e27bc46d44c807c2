"""Writing a file so that it is whole or as it was, and reading torch files and users' text."""

import contextlib
import errno
import io
import itertools
import json
import os
import pickle
import uuid
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from mpi_train.console import logger
from mpi_train.errors import InputError, RunError
from mpi_train.paths import writable_file

PARTIAL_SUFFIX = ".partial"
# By these, a run folder stands for its models. `run_folder/folder.py` has the rest of its layout.
BEST_MODEL, SUMMARY, MEMBERS = "best_model.pth", "summary.json", "members"
NEP_MODEL = "nep.txt"
LEARN_IDENTITY, LEARN_TRAINING = "learn.json", "training"
SPREAD = "spread.json"  # a committee's calibration
ADVICE_BY_ERRNO = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    errno.EACCES: "Mend the permissions",
    errno.EPERM: "Mend the permissions",
    errno.ENOENT: "Its folder has been renamed or deleted. Put it back",
}
# After those of a byte-order mark. Latin-1 takes any bytes, as of a comment in GBK.
_ENCODINGS = ["utf-8", "windows-1252", "latin-1"]


@contextlib.contextmanager
def explaining_write_errors(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = ADVICE_BY_ERRNO.get(error.errno or 0, "Mend that")
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. What was written before is intact. "
            f"{advice}, then repeat the command."
        ) from None


@contextlib.contextmanager
def replacing(path: Path, keep_old_as: Path | None = None) -> Iterator[IO[bytes]]:
    """A stream whose content takes the place of `path` once all of it is on the disk."""
    # Shortened, since the name itself may be as long as a name can be.
    partial = path.with_name(f".{path.name[:50]}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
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


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2).encode() + b"\n")


def numbered_path(stem: str, suffix: str = "") -> Path:
    """The first of stem-1, stem-2 and so on that is free."""
    paths = (Path(f"{stem}-{number}{suffix}") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def refuse_to_replace_inputs(output: Path, inputs: Iterable[Path]) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"--output {output} is one of the inputs, and would replace it.")


def move_aside(path: Path, reason: str) -> None:
    """From a.xyz to a.old-1.xyz, or to the next number that is free."""
    aside = numbered_path(f"{path.with_suffix('')}.old", path.suffix)
    with explaining_write_errors(aside):
        path.rename(aside)
    logger.warning(f"Moved {path} to {aside}, because {reason}.")


def write_new_files(folder: Path, files: dict[str, bytes]) -> None:
    """Writes none of them if one would replace a file with other content."""
    for name, content in files.items():
        path = writable_file(str(folder / name), "a new file")
        if path.exists() and not (os.access(path, os.R_OK) and path.read_bytes() == content):
            raise InputError(f"{path} exists and would be lost. Name another folder.")
    with explaining_write_errors(folder):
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

    damaged = "it is damaged, cut off, or no PyTorch file"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the pickle protocol of files that then fail
            return torch.load(source, map_location="cpu", weights_only=True)
    except OSError as error:
        # In an archive that is cut off, torch seeks to before the start.
        reason = damaged if error.errno == errno.EINVAL else error.strerror or str(error)
    except pickle.UnpicklingError:
        reason = "it is no PyTorch file, or it holds objects that could run code when loaded"
    except Exception:  # a damaged archive fails in many ways inside torch
        reason = damaged
    raise InputError(f"Cannot read {name}: {reason}.")


def decoded(pieces: Iterable[bytes]) -> Iterator[str]:
    """A user's text, with Unix line ends. Each piece must be a text of its own, such as a file."""
    from bs4 import UnicodeDammit  # slow to import, and --help does not need it

    line_ends = io.IncrementalNewlineDecoder(None, translate=True)
    for piece in filter(None, pieces):
        yield line_ends.decode(UnicodeDammit(piece, user_encodings=_ENCODINGS).unicode_markup or "")
    yield line_ends.decode("", final=True)
