"""Having a round's structures labelled by the user's command, several at once. On rank 0 alone."""

import contextlib
import itertools
import json
import math
import os
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from ase import Atoms

from mpi_train.config.learn import LearnConfig
from mpi_train.console import logger
from mpi_train.errors import InputError, RunError
from mpi_train.files import explaining_write_errors, numbered_path
from mpi_train.launcher import child_environment, is_launched
from mpi_train.records import Frame
from mpi_train.run_folder.lock import LOCK
from mpi_train.workflows.learn import supervisor
from mpi_train.workflows.learn.folder import write_file
from mpi_train.workflows.learn.frames import input_for_the_labeller
from mpi_train.workflows.learn.results import (
    STRUCTURE,
    NoLabel,
    Pending,
    left_out_warning,
    result_in,
)
from mpi_train.workflows.learn.supervisor import OUTCOME, OUTPUT, STARTED

START_FOLDER_VARIABLE = "LEARN_DIR"
SCRIPT_SUFFIXES = (".py", ".sh", ".sbatch", ".slurm")
TIMES_THE_LONGEST, LEAST_PATIENCE = 10, 300.0  # a factor, and seconds
RETRY = ".retry"  # in the labels' folder: the round had no label, so its failures get another try


def check_command(config: LearnConfig) -> None:
    """Refuses a script's relative path, which would otherwise fail only after the dynamics."""
    with contextlib.suppress(ValueError):  # the shell knows more syntax than shlex
        words = shlex.split(config.label_command or "")
        for word in itertools.takewhile(lambda word: word not in ("cp", "ln"), words):
            is_program = word.endswith(SCRIPT_SUFFIXES) or (word is words[0] and "/" in word)
            if is_program and not word.startswith("/") and os.path.isfile(word):  # noqa: PTH113
                raise InputError(
                    f"--label_command runs in a new folder for each structure, where there is no "
                    f"{word}. Write {Path(word).resolve()} instead."
                )


class Labeller:
    def __init__(self, folder: Path, structures: Sequence[Atoms], config: LearnConfig) -> None:
        self._folder, self._structures, self._config = folder, structures, config
        self.folders = [folder / str(index) for index in range(len(structures))]
        self.results: dict[int, Frame | NoLabel] = {}
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._interrupted: set[int] = set()
        self._began: dict[int, float] = {}
        self._longest = 0.0  # seconds
        is_retry = (folder / RETRY).exists()
        is_changed = is_retry and (folder / RETRY).read_bytes() != self._identity()
        for index, own in enumerate(self.folders):
            if (own / OUTCOME).exists():
                result = self._result_of(index)
                may_be_paid = isinstance(result, Pending) and not is_changed
                if is_retry and isinstance(result, NoLabel) and not may_be_paid:
                    self._move_aside(index, "failed")
                else:
                    self._keep(index, result)
        with explaining_write_errors(folder / RETRY):
            (folder / RETRY).unlink(missing_ok=True)
        self._waiting = deque(sorted(set(range(len(structures))) - self.results.keys()))

    def poll(self) -> bool:
        """Collects what has ended and starts what may start. True once all have a result."""
        for index, process in list(self._running.items()):
            if process.poll() is not None:
                del self._running[index]
                seconds = time.monotonic() - self._began.pop(index, math.inf)
                self._longest = max(self._longest, seconds)
                self._collect(index, process)
        while self._waiting and len(self._running) < self._config.label_jobs:
            self._start(self._waiting.popleft())
        self._warn_of_slow_ones()
        return not self._running

    def allow_retry(self) -> None:
        write_file(self._folder / RETRY, self._identity())

    def _identity(self) -> bytes:
        """With another, a result that is still awaited or cannot be read is asked for anew."""
        return json.dumps([self._config.label_command, self._config.label_timeout]).encode()

    def left_running(self) -> str:
        owners = ", ".join(map(self._supervisor_of, self._running))
        return f"The labellers at work go on. To end them too, kill {owners}." if owners else ""

    def _supervisor_of(self, index: int) -> str:
        """It may be an earlier job's, whose name is in the lock."""
        with contextlib.suppress(OSError):
            if name := (self.folders[index] / LOCK).read_text():
                return name
        return f"process {self._running[index].pid}"

    def _warn_of_slow_ones(self) -> None:
        usual = (
            max(LEAST_PATIENCE, TIMES_THE_LONGEST * self._longest) if self._longest else math.inf
        )
        for index, began in list(self._began.items()):
            if time.monotonic() - began > usual:
                del self._began[index]
                logger.warning(
                    f"{self.folders[index]} takes over {TIMES_THE_LONGEST} times as long as any "
                    "other label. If it hangs, stop, and repeat the command with --label_timeout."
                )

    def _start(self, index: int) -> None:
        folder, atoms = self.folders[index], self._structures[index]
        if (folder / STARTED).exists():
            logger.info(f"{folder} was begun before. Waiting for its labeller, if that still runs")
        elif not (folder / "POSCAR").exists():  # an earlier job's command may be about to read it
            write_file(folder / STRUCTURE, input_for_the_labeller(atoms, "extxyz"))
            write_file(folder / "POSCAR", input_for_the_labeller(atoms, "vasp"))
        order = {
            "folder": str(folder.absolute()),
            "command": self._config.label_command,
            "timeout": self._config.label_timeout,
            "environment": child_environment() | {START_FOLDER_VARIABLE: str(Path.cwd())},
            "loop": os.getpid(),
            "unpins": is_launched(),
        }
        with explaining_write_errors(folder / OUTPUT), (folder / OUTPUT).open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", supervisor.__name__],
                env=child_environment(with_package=True),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        if process.stdin is not None:
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(json.dumps(order).encode())
        self._running[index], self._began[index] = process, time.monotonic()

    def _collect(self, index: int, process: subprocess.Popen[bytes]) -> None:
        folder = self.folders[index]
        if process.returncode > 0:
            raise RunError(
                f"The labeller could not be run or recorded in {folder}. See {OUTPUT} there. Then "
                "repeat the command."
            )
        result = self._result_of(index)
        if not (folder / OUTCOME).exists():
            if process.returncode:  # only the supervisor was killed. The next awaits the command.
                return self._waiting.appendleft(index)
            if isinstance(result, Frame) and not self._config.label_file:
                path = Path(result.origin.path)
                raise RunError(
                    f"The labeller in {folder} was killed, so {path} may be from an early stage. "
                    f"If it is the final result, repeat the command with --label_file {path.name}. "
                    "If not, remove that folder, and repeat the command."
                )
            if isinstance(result, NoLabel) and index not in self._interrupted:
                self._interrupted.add(index)
                self._move_aside(index, "interrupted")
                return self._waiting.appendleft(index)
        self._keep(index, result)

    def _keep(self, index: int, result: Frame | NoLabel) -> None:
        folder, self.results[index] = self.folders[index], result
        if isinstance(result, NoLabel):
            logger.warning(left_out_warning(folder, str(result)))
        else:
            logger.info(f"Labelled {folder} ({len(self.results)} of {len(self.folders)} done)")

    def _result_of(self, index: int) -> Frame | NoLabel:
        return result_in(self.folders[index], self._structures[index], self._config)

    def _move_aside(self, index: int, word: str) -> None:
        folder = self.folders[index]
        aside = numbered_path(f"{folder}.{word}")
        with explaining_write_errors(aside):
            folder.rename(aside)
        logger.info(f"{folder} is labelled again. The {word} attempt is kept in {aside}")
