"""One job per run folder, also on file systems where flock fails or holds for one host only.

The kernel's lock ends with its process. Beside it, the holder keeps its name in the file and
touches that every second, so a job that finds a name can tell a live holder from a dead one.
"""

import contextlib
import errno
import fcntl
import os
import re
import socket
import threading
import time
from pathlib import Path

from mpi_train.errors import InputError
from mpi_train.liveness import excused_wait

LOCK = ".lock"
TOUCH_SECONDS = 1.0
SILENCE_OF_A_DEAD_JOB = 5.0  # seconds
RACE_SECONDS = 0.5  # in which a job that starts at the same moment writes its name


class FolderLock:
    def __init__(self, folder: Path) -> None:
        """Raises InputError if another job has the folder, and OSError if it cannot be written."""
        self._name = f"process {os.getpid()} on {socket.gethostname()}"  # launch/probe.sh reads it
        self._descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with excused_wait():
                self._acquire(folder)
        except BaseException:
            os.close(self._descriptor)
            raise
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_touching, name="lock", daemon=True)
        self._thread.start()

    def other_holder(self) -> str | None:
        """A job that took this one for dead, as it may while this one is suspended."""
        with contextlib.suppress(OSError):
            name = os.pread(self._descriptor, 1024, 0).decode(errors="replace")
            return name if name not in ("", self._name) else None
        return None

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        with contextlib.suppress(OSError):
            if not self.other_holder():
                os.ftruncate(self._descriptor, 0)
        os.close(self._descriptor)

    def _acquire(self, folder: Path) -> None:
        path, has_flock = folder / LOCK, True
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                raise _taken(folder) from None
            has_flock = False
        if _may_be_alive(_holder(path), has_flock) and _is_being_touched(path):
            raise _taken(folder)
        with contextlib.suppress(OSError):  # the first checkpoint reports a full disk
            os.ftruncate(self._descriptor, 0)
            os.pwrite(self._descriptor, self._name.encode(), 0)
            os.fsync(self._descriptor)
        if not has_flock:
            time.sleep(RACE_SECONDS)
            if _holder(path) not in ("", self._name):
                raise _taken(folder)

    def _keep_touching(self) -> None:
        while not self._released.wait(TOUCH_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self._descriptor)


def _holder(path: Path) -> str:
    return path.read_text(errors="replace")


def _may_be_alive(holder: str, has_flock: bool) -> bool:
    named = re.fullmatch(r"process (\d+) on (.*)", holder)
    if named is None:
        return False
    return named[2] != socket.gethostname() or (not has_flock and _is_running(int(named[1])))


def _is_running(process: int) -> bool:
    try:
        os.getpgid(process)
    except ProcessLookupError:
        return False
    return True


def _is_being_touched(path: Path) -> bool:
    """Judged by change alone, since the hosts' clocks may differ."""

    def touched_at() -> int:
        with path.open("rb") as stream:  # opening it gets past NFS's cache
            return os.fstat(stream.fileno()).st_mtime_ns

    first, deadline = touched_at(), time.monotonic() + SILENCE_OF_A_DEAD_JOB
    while time.monotonic() < deadline:
        time.sleep(TOUCH_SECONDS / 4)
        if touched_at() != first:
            return bool(_holder(path))  # it is emptied as its holder ends
    return False


def _taken(folder: Path) -> InputError:
    return InputError(
        f"Another job ({_holder(folder / LOCK) or 'unknown'}) is using {folder}. Stop it, or "
        "choose another --save_path."
    )
