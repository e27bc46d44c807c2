"""The run folder: who may write it, and its small text files."""

import contextlib
import errno
import glob
import json
import os
from pathlib import Path
from typing import Any

from mpi_train.console import logger
from mpi_train.errors import InputError, RunError
from mpi_train.files import (
    BEST_MODEL,
    MEMBERS,
    NEP_MODEL,
    PARTIAL_SUFFIX,
    SPREAD,
    SUMMARY,
    explaining_write_errors,
    numbered_path,
    write_json,
    write_whole,
)
from mpi_train.run_folder.lock import LOCK, FolderLock
from mpi_train.run_folder.nep_files import LOSS_FILE, NEP_SET_NAMES, loss_line, prediction_files

LAST_MODEL = "last_model.pth"
CHECKPOINT, PREVIOUS_CHECKPOINT = "checkpoint.pt", "checkpoint.previous.pt"
HISTORY, CONFIG, LOG = "history.jsonl", "config.toml", "train.log"
REPORT, FINDINGS, TENSORBOARD = "report.html", "report.json", "tensorboard"
LINEAGE, SCHEDULE = "lineage.jsonl", "schedule.jsonl"  # of a population
SPLIT, METHODS = "split.json", "methods.md"
MODEL_LABELLED = "model_labelled.xyz"  # a distillation's training data
OVERWRITE_PENDING = ".overwrite_pending"
SMALL_REFERENCES_MODEL = "best_model_small_references.pth"
MODEL_FILES = (BEST_MODEL, LAST_MODEL, SMALL_REFERENCES_MODEL, "ckpt_*.pth")
NEP_FILES = (LOSS_FILE, *(file for name in NEP_SET_NAMES for file in prediction_files(name)))
DERIVED_FILES = (
    REPORT,
    FINDINGS,
    METHODS,
    TENSORBOARD,
    NEP_MODEL,
    *NEP_FILES,
    LINEAGE,
    SCHEDULE,
    MEMBERS,
    SPLIT,
)
RECORDS = (*MODEL_FILES, "checkpoint*.pt", HISTORY, SUMMARY, CONFIG, SPREAD, *DERIVED_FILES)
RUN_FILES = (*RECORDS, LOG)
# What a summary keeps where the disk has no room for a new file. It fits the old one's first block.
BRIEF_SUMMARY = ("status", "ranks", "epochs", "steps", "population")
LONGEST_BRIEF_MESSAGE = 500
HISTORY_FILES = {HISTORY: lambda row: json.dumps(row) + "\n", LOSS_FILE: loss_line}


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: FolderLock | None = None
        self._descriptor = -1  # of the folder itself, wherever it goes
        self._is_new = False
        self._loss: RunError | None = None

    @classmethod
    def named(cls, save_path: str) -> "RunFolder":
        """An unknown ~user is left for the check of the paths to name."""
        return cls(Path(os.path.expanduser(save_path)))  # noqa: PTH111

    @property
    def is_claimed(self) -> bool:
        return self._lock is not None

    def claim_if_begun(self) -> None:
        """Before any check of a job's settings, so that a refusal can be recorded in its run."""
        if self.read_summary():
            self.claim()

    def claim(self) -> None:
        if self.is_claimed:
            return
        try:
            self._is_new = not self.path.exists()
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = FolderLock(self.path)
            self._descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            reason = "it is a file" if os.path.isfile(self.path) else error.strerror  # noqa: PTH113
            raise InputError(f"Cannot use {self.path} as --save_path: {reason}.") from None
        self.remove_partial_files()

    def require_in_place(self) -> None:
        """If the claimed folder is no longer at `path`, then `path` follows it or leads nowhere."""
        if self._lock is not None and self._loss is None:
            self._loss = self._find_loss(self._lock)
        if self._loss is not None:
            raise self._loss

    def follow_a_move(self) -> None:
        """Before a job's last words, so that they do not go where the folder no longer is."""
        with contextlib.suppress(RunError):
            self.require_in_place()

    def _find_loss(self, lock: FolderLock) -> RunError | None:
        claimed, holder = self.path, lock.other_holder()
        if not holder and self._is_at(claimed):
            return None
        # Another job may be writing at the old path by now.
        self.path = Path(os.devnull)
        if holder:
            return RunError(f"Another job ({holder}) has taken over {claimed}, so this one ends.")
        if self._is_at(moved := Path(f"/proc/self/fd/{self._descriptor}").resolve()):
            self.path = moved
            return RunError(
                f"The run folder {claimed} was renamed to {moved} while the job ran. Continue the "
                f"run with --save_path {moved}."
            )
        return RunError(
            f"The run folder {claimed} was deleted, or moved to another disk, while the job ran. "
            "Continue from its new place or from a mirror, or start again."
        )

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), path.stat())
        except OSError:
            return False

    def remove_partial_files(self) -> None:
        """Those that a job was writing when it was killed."""
        for leftover in self.holding(tuple(f".{name}.*{PARTIAL_SUFFIX}" for name in RUN_FILES)):
            leftover.unlink(missing_ok=True)

    def release(self) -> None:
        """A job that was refused before it wrote anything leaves no folder behind."""
        if self._lock is None:
            return
        self._lock.release()
        with contextlib.suppress(OSError):
            if self._is_new and [entry.name for entry in self.path.iterdir()] == [LOCK]:
                (self.path / LOCK).unlink()
                self.path.rmdir()
        with contextlib.suppress(OSError):
            os.close(self._descriptor)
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

    def make_room(self, unused: set[str], overwrites: bool) -> None:
        """Before a run that did not write this folder. It will write no file named in `unused`."""
        is_ours = "mpi_train" in str(self.read_summary().get("versions"))
        is_ours |= bool(self.holding((CHECKPOINT, PREVIOUS_CHECKPOINT)))
        if overwrites:
            staying = set()
        elif is_ours:
            staying = unused & {MEMBERS, TENSORBOARD}
        else:
            staying = unused | {LOG, TENSORBOARD}  # which are only added to
        if self.read_summary().get("model") != "nep":  # so any such file is GPUMD's
            staying |= unused & {NEP_MODEL}
        names = tuple(name for name in RUN_FILES if name not in staying)
        # A train.log on its own is where the user has sent this job's output.
        if any(path.name != LOG for path in self.holding(names)):
            self.move_aside(names, is_expected=overwrites or is_ours)
        with explaining_write_errors(self.path):
            (self.path / OVERWRITE_PENDING).unlink(missing_ok=True)  # also where nothing moved

    def earlier_runs(self) -> list[Path]:
        """The folders that `move_aside` has made, oldest first."""
        own = self.path.resolve()
        found = [*own.parent.glob(f"{glob.escape(own.name)}.old-*"), *own.glob("old-*")]
        numbers = {path: path.name.rpartition("-")[2] for path in found}
        numbered = (path for path in found if numbers[path].isdecimal())
        return sorted(numbered, key=lambda path: (path.stat().st_mtime, int(numbers[path])))

    def move_aside(self, names: tuple[str, ...] = RUN_FILES, is_expected: bool = False) -> None:
        """Only a run's own files move: the folder may hold the data, or a scheduler's log."""
        files = self.holding(names)
        if not files:
            return
        own = self.path.resolve()
        is_beside = not Path.cwd().is_relative_to(own) and os.access(own.parent, os.W_OK)
        # A rename cannot leave a mount, such as a container's volume.
        is_beside &= own.stat().st_dev == own.parent.stat().st_dev
        stem = f"{own}.old" if is_beside else f"{own}/old"
        aside = numbered_path(stem)
        with explaining_write_errors(aside):
            aside.mkdir()
            for path in files:
                path.rename(aside / path.name)
            (self.path / OVERWRITE_PENDING).unlink(missing_ok=True)
        if is_expected:
            logger.info(f"Moved {len(files)} earlier files from {self.path} to {aside}")
        else:
            listed = ", ".join(path.name for path in files)
            logger.warning(
                f"This run would replace files in {self.path}. Moved to {aside}: {listed}"
            )

    def read_summary(self) -> dict[str, Any]:
        return self.read_json(SUMMARY)

    def read_json(self, name: str) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.path / name).read_bytes()))
        return {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        try:
            write_json(self.path / SUMMARY, summary)
        except RunError:
            if "message" in summary:  # of a job's end, which a full disk must not hide
                self._overwrite_summary(summary)
            raise

    def _overwrite_summary(self, summary: dict[str, Any]) -> None:
        """In place, which needs no free space."""
        brief = {key: summary[key] for key in BRIEF_SUMMARY if key in summary}
        brief["message"] = summary["message"][:LONGEST_BRIEF_MESSAGE]
        with contextlib.suppress(OSError), (self.path / SUMMARY).open("r+b") as stream:
            stream.write(json.dumps(brief).encode() + b"\n")
            stream.truncate()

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
