"""Whether a path that a user gave can be used. `name` is the flag or the role that it has."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mpi_train.errors import InputError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def require_working_directory() -> None:
    try:
        Path.cwd()
        Path().stat()
    except OSError as error:
        raise InputError(
            f"Cannot use the working directory: {error.strerror}. Enter it again, or change to "
            "another one."
        ) from None


def readable_path(given: str, name: str) -> Path:
    """With `~` expanded. It need not exist, since it may be a glob or the name of a release."""
    with _refusing(given, name):
        path = _expanded(given)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            path.stat()
            needed = os.R_OK | os.X_OK if path.is_dir() else os.R_OK
            if not os.access(path, needed):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    return path


def writable_folder(given: str, name: str) -> Path:
    """With `~` expanded. It exists or can be made. Nothing is left on the disk."""
    with _refusing(given, name):
        path = _expanded(given)
        _try_writing_in(path)
    return path


def writable_file(given: str, name: str) -> Path:
    """With `~` expanded. Its folder exists or can be made. Nothing is left on the disk."""
    with _refusing(given, name):
        path = _expanded(given)
        _try_writing_in(path.parent, path.name)
        if given.endswith("/") or path.is_dir():
            raise ValueError("it is a folder, and a file is needed")
        if path.exists() and not path.is_file():
            raise ValueError("it is no regular file")
    return path


@contextlib.contextmanager
def _refusing(given: str, name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        shown = given if given.isprintable() else repr(given)
        raise InputError(f"Cannot use {shown} as {name}: {reason}. Name another path.") from None


def _expanded(given: str) -> Path:
    try:
        return Path(given).expanduser()
    except RuntimeError:
        raise ValueError(f"{Path(given).parts[0]} is no known user's home folder") from None


def _try_writing_in(folder: Path, file_name: str = "") -> None:
    existing = next(path for path in (folder, *folder.parents) if _is_there(path))
    subject = "it" if existing == folder and not file_name else existing
    if not existing.exists():
        raise ValueError(f"{subject} is a broken link")
    if not existing.is_dir():
        raise ValueError(f"{subject} is a file")
    longest = os.pathconf(existing, "PC_NAME_MAX")
    if any(len(os.fsencode(part)) > longest > 0 for part in (*folder.parts, file_name)):
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        if error.errno not in NO_ROOM:  # which is the machine's fault, and the first write says so
            raise


def _is_there(path: Path) -> bool:
    try:
        path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True
