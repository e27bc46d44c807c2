"""A parsed data set on disk: a folder with a raw file a column, and a manifest that checks them.

A store is a cache. It is named after all that decides its content, and one that is damaged or has
another format is built again.
"""

import contextlib
import json
import mmap
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mpi_train.console import logger
from mpi_train.data.dataset import COLUMNS, Dataset
from mpi_train.errors import RunError
from mpi_train.records import Integers

STORE_FORMAT = 4
MANIFEST = "manifest.json"
READ_BYTES = 1 << 24
LARGEST_COPY = 1 << 23  # bytes of a column that each rank holds itself
KEEP_UNUSED_SECONDS = 30 * 86400
KEEP_UNFINISHED_SECONDS = 86400
STORE_PREFIX, UNFINISHED_PREFIX = "store-", "unfinished-"
Manifest = dict[str, Any]


def cache_folder(chosen: str | None) -> Path:
    """The chosen folder, or the first of the usual places that this user can write to."""
    candidates = [Path(chosen).expanduser().absolute()] if chosen else list(_usual_folders())
    for folder in candidates:
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            if os.access(folder, os.W_OK) and (chosen or folder.stat().st_uid == os.getuid()):
                return folder
    raise RunError(f"Cannot write to {candidates[0]}. Name another folder with --cache_path.")


def _usual_folders() -> Iterator[Path]:
    with contextlib.suppress(RuntimeError):  # a container's user may have no home
        yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mpi_train/stores"
    yield Path(tempfile.gettempdir()) / f"mpi_train-stores-{os.getuid()}"


def checked_manifest(store: Path, expected: Manifest | None = None) -> Manifest | None:
    """None unless the store is there and every byte is as it was written."""
    if not store.exists():
        return None
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        wrapper = json.loads((store / MANIFEST).read_bytes())
        manifest = wrapper["content"]
        is_current = wrapper["format"] == STORE_FORMAT and wrapper["crc32"] == _crc_of(manifest)
        is_current &= expected in (None, manifest)
        if is_current and all(
            _file_check(store / name) == manifest["columns"][name] for name in COLUMNS
        ):
            with contextlib.suppress(OSError):
                os.utime(store)
            return manifest
    logger.warning(f"The parsed data in {store} is damaged or stale, and will be built again.")
    shutil.rmtree(store, ignore_errors=True)
    return None


@dataclass(frozen=True)
class _StoredDataset(Dataset):
    """Checks its files before rows are read, since a read past their end would end in SIGBUS."""

    store: Path
    mappings: list[mmap.mmap]

    def atoms_of(self, structures: Integers) -> Integers:
        return self._readable(super().atoms_of(structures))

    def edges_of(self, structures: Integers) -> Integers:
        return self._readable(super().edges_of(structures))

    def _readable(self, rows: Integers) -> Integers:
        if any(mapping.size() < len(mapping) for mapping in self.mappings):
            raise _damaged(self.store)
        return rows


def open_store(store: Path, manifest: Manifest) -> Dataset:
    """Large columns are mapped, so a host's ranks share one copy, and only of the parts in use."""
    columns, mappings = {}, []
    for name, (dtype, row_shape) in COLUMNS.items():
        length = manifest["columns"][name][0]
        content: bytes | mmap.mmap = b""
        with contextlib.suppress(OSError, ValueError), (store / name).open("rb") as file:
            if length > LARGEST_COPY:
                content = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ)
                mappings.append(content)
            else:
                content = file.read()
        if len(content) != length:
            raise _damaged(store)
        columns[name] = np.frombuffer(content, dtype).reshape(-1, *row_shape)
    return _StoredDataset(**columns, texts=manifest["texts"], store=store, mappings=mappings)


def _damaged(store: Path) -> RunError:
    return RunError(
        f"The parsed data in {store} was cut short, or became unreadable, while in use. Repeat the "
        "command, which builds it again and continues from the last checkpoint."
    )


class StoreWriter:
    """Fills a temporary folder, which becomes the store in one rename."""

    def __init__(self, store: Path) -> None:
        self.store = store
        self.checks = {name: [0, 0] for name in COLUMNS}  # bytes, CRC-32
        _forget_unused(store.parent)
        with self._explaining():
            self.folder = Path(tempfile.mkdtemp(prefix=UNFINISHED_PREFIX, dir=store.parent))
            for name in COLUMNS:
                (self.folder / name).touch()

    def append(self, name: str, values: NDArray[Any]) -> None:
        content = values.tobytes()
        with self._explaining(), (self.folder / name).open("ab") as stream:
            stream.write(content)
        length, crc = self.checks[name]
        self.checks[name] = [length + len(content), zlib.crc32(content, crc)]

    def finish(self, description: Manifest) -> Manifest:
        """The checksums make a flush needless: what a power cut tears is built again."""
        manifest = description | {"columns": self.checks}
        wrapper = {"format": STORE_FORMAT, "crc32": _crc_of(manifest), "content": manifest}
        with self._explaining():
            (self.folder / MANIFEST).write_text(json.dumps(wrapper))
            try:
                self.folder.rename(self.store)
            except OSError:
                if not self.store.exists():  # otherwise another job or host has just built it
                    raise
        return manifest

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"Cannot write the parsed data to {self.store.parent}: {error.strerror}. "
                "Free some space there, or name another folder with --cache_path."
            ) from None


def _crc_of(manifest: Manifest) -> int:
    return zlib.crc32(json.dumps(manifest).encode())


def _file_check(path: Path) -> list[int]:
    length = crc = 0
    with path.open("rb") as stream:
        while piece := stream.read(READ_BYTES):
            length, crc = length + len(piece), zlib.crc32(piece, crc)
    return [length, crc]


def _forget_unused(cache: Path) -> None:
    ages = {STORE_PREFIX: KEEP_UNUSED_SECONDS, UNFINISHED_PREFIX: KEEP_UNFINISHED_SECONDS}
    for prefix, seconds in ages.items():
        for folder in cache.glob(f"{prefix}*"):
            with contextlib.suppress(OSError):
                # --cache_path may name a folder that holds other things too.
                is_ours = {path.name for path in folder.iterdir()} - {MANIFEST} == set(COLUMNS)
                if is_ours and time.time() - folder.stat().st_mtime > seconds:
                    shutil.rmtree(folder)
