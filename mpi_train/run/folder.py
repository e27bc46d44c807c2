"""The run folder: who may write it, and its small text files."""

import contextlib
import errno
import fcntl
import itertools
import json
import os
import socket
from pathlib import Path
from typing import IO, Any

from loguru import logger

from mpi_train.errors import InputError
from mpi_train.files import (
    BEST_MODEL,
    MEMBERS,
    PARTIAL_SUFFIX,
    SUMMARY,
    explaining_write_errors,
    write_whole,
)
from mpi_train.run.nep_files import LOSS_FILE, NEP_SET_NAMES, loss_line, prediction_files

LAST_MODEL = "last_model.pth"
CHECKPOINT, PREVIOUS_CHECKPOINT = "checkpoint.pt", "checkpoint.previous.pt"
HISTORY, CONFIG, LOG = "history.jsonl", "config.toml", "train.log"
REPORT, FINDINGS, TENSORBOARD = "report.html", "report.json", "tensorboard"
LINEAGE, SCHEDULE = "lineage.jsonl", "schedule.jsonl"  # of a population
SPLIT = "split.json"
LOCK = ".lock"
OVERWRITE_PENDING = ".overwrite_pending"
SMALL_REFERENCES_MODEL = "best_model_small_references.pth"
MODEL_FILES = (BEST_MODEL, LAST_MODEL, SMALL_REFERENCES_MODEL, "ckpt_*.pth")
NEP_FILES = (LOSS_FILE, *(file for name in NEP_SET_NAMES for file in prediction_files(name)))
DERIVED_FILES = (REPORT, FINDINGS, TENSORBOARD, *NEP_FILES, LINEAGE, SCHEDULE, MEMBERS, SPLIT)
RECORDS = (*MODEL_FILES, "checkpoint*.pt", HISTORY, SUMMARY, CONFIG, *DERIVED_FILES)
RUN_FILES = (*RECORDS, LOG)
HISTORY_FILES = {HISTORY: lambda row: json.dumps(row) + "\n", LOSS_FILE: loss_line}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: IO[str] | None = None
        self._is_new = False

    def claim(self) -> None:
        """The kernel holds the lock for this process, so a dead job leaves none behind."""
        try:
            self._is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / LOCK).open("a+")
        except OSError as error:
            reason = "it is a file" if self.path.is_file() else error.strerror
            raise InputError(f"Cannot use {self.path} as --save_path: {reason}.") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                with lock:
                    lock.seek(0)
                    holder = lock.read() or "unknown"
                raise InputError(
                    f"Another job ({holder}) is using {self.path}. Stop it, or choose another "
                    "--save_path."
                ) from None
            logger.warning(f"{self.path} cannot be locked, so make sure that no other job uses it.")
        self._lock = lock
        with contextlib.suppress(OSError):
            lock.truncate(0)
            os.write(lock.fileno(), f"process {os.getpid()} on {socket.gethostname()}".encode())
        self.remove_partial_files()

    def remove_partial_files(self) -> None:
        """Those that a job was writing when it was killed."""
        for leftover in self.holding(tuple(f".{name}.*{PARTIAL_SUFFIX}" for name in RUN_FILES)):
            leftover.unlink(missing_ok=True)

    def release(self) -> None:
        """A job that was refused before it wrote anything leaves no folder behind."""
        if self._lock is None:
            return
        with contextlib.suppress(OSError):
            if self._is_new and [entry.name for entry in self.path.iterdir()] == [LOCK]:
                (self.path / LOCK).unlink()
                self.path.rmdir()
        self._lock.close()
        self._lock = None

    def holding(self, patterns: tuple[str, ...]) -> list[Path]:
        return sorted(path for pattern in patterns for path in self.path.glob(pattern))

    def decide_overwrite(self, is_asked: bool, is_restart: bool) -> bool:
        """A restart ignores --overwrite, unless the first start ended before it could act on it."""
        marker = self.path / OVERWRITE_PENDING
        overwrites = is_asked and (not is_restart or marker.exists())
        with explaining_write_errors(marker):
            if overwrites and self.holding(RUN_FILES):
                marker.touch()
            else:
                marker.unlink(missing_ok=True)
        return overwrites

    def move_aside(self) -> None:
        """Only a run's own files move: the folder may hold the data, or a scheduler's log."""
        files = self.holding(RUN_FILES)
        if not files:
            return
        own = self.path.resolve()
        is_beside = not Path.cwd().is_relative_to(own) and os.access(own.parent, os.W_OK)
        # A rename cannot leave a mount, such as a container's volume.
        is_beside &= own.stat().st_dev == own.parent.stat().st_dev
        stem = f"{own}.old" if is_beside else f"{own}/old"
        aside = next(path for n in itertools.count(1) if not (path := Path(f"{stem}-{n}")).exists())
        with explaining_write_errors(aside):
            aside.mkdir()
            for path in files:
                path.rename(aside / path.name)
            (self.path / OVERWRITE_PENDING).unlink(missing_ok=True)
        logger.info(f"Moved {len(files)} earlier files from {self.path} to {aside}")

    def read_summary(self) -> dict[str, Any]:
        return self.read_json(SUMMARY)

    def read_json(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads((self.path / name).read_bytes()))
        return {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        write_whole(self.path / SUMMARY, json.dumps(summary, indent=2).encode() + b"\n")

    def write_split(self, frames: dict[str, dict[str, list[int]]]) -> None:
        """The frames' numbers, by set and file."""
        write_whole(self.path / SPLIT, json.dumps(frames).encode() + b"\n")

    def write_history(self, rows: list[dict[str, Any]]) -> None:
        for name, as_line in HISTORY_FILES.items():
            write_whole(self.path / name, "".join(map(as_line, rows)).encode())

    def append_history(self, row: dict[str, Any]) -> None:
        for name, as_line in HISTORY_FILES.items():
            path = self.path / name
            with explaining_write_errors(path), path.open("ab", buffering=0) as stream:
                line, end = as_line(row).encode(), stream.tell()
                if stream.write(line) < len(line):
                    stream.truncate(end)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
