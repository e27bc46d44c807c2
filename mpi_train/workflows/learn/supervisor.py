"""The process that runs the labeller in one folder, at most once, and records how it ended.

It has a session of its own, so a label goes on, and is recorded, when the loop is killed. The
continued loop starts another supervisor, which waits for the first and finds nothing left to do.
"""

import contextlib
import fcntl
import json
import math
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import IO, Any

from mpi_train.errors import InputError
from mpi_train.files import write_json
from mpi_train.run_folder.lock import FolderLock

STARTED, OUTCOME, OUTPUT = ".started", ".outcome.json", "label.log"
OVERDUE = ".overdue"  # by which a continued loop applies its own time limit
# The command's own shell notes how it ended, in case this process is killed first.
STATUS = ".status"
NOTE_STATUS = '\n\nstatus=$?; echo $status > "$LEARN_STATUS_FILE"; exit $status'
POLL_SECONDS = 0.2
GRACE_SECONDS = 5.0  # between SIGTERM and SIGKILL
SHARED_FATE_SECONDS = 1.0  # within which a scheduler's signal reaches this process too
KILLED = {
    status
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
    for status in (-number, 128 + number)
}


def supervise(
    folder: Path, command: str, timeout: float | None, environment: dict[str, str], loop: int
) -> None:
    """Runs or awaits the command. `loop` is the parent's id. An interruption leaves no outcome."""
    while (lock := _lock_of(folder)) is None:
        if os.getppid() != loop:
            return
        if timeout is not None and _age(folder / STARTED) > timeout:
            (folder / OVERDUE).touch()
        time.sleep(POLL_SECONDS)
    try:
        if (folder / OUTCOME).exists():
            return
        if (folder / STARTED).exists():
            outcome = _wait_for_an_orphan(folder, timeout)
        else:
            outcome = _run(folder, command, timeout, environment)
            if outcome["status"] in KILLED and not outcome["timed_out"]:
                time.sleep(SHARED_FATE_SECONDS)
                outcome = outcome if os.getppid() == loop else {}
        if outcome:
            write_json(folder / OUTCOME, outcome)
    finally:
        lock.release()


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime if path.exists() else 0.0


def _lock_of(folder: Path) -> FolderLock | None:
    try:
        return FolderLock(folder)
    except InputError:
        return None


def _run(
    folder: Path, command: str, timeout: float | None, environment: dict[str, str]
) -> dict[str, Any]:
    with (folder / STARTED).open("x") as started, (folder / OUTPUT).open("ab") as output:
        _try_to_lock(started)  # which the command inherits, and holds even if this process dies
        began, timed_out = time.monotonic(), False
        process = subprocess.Popen(
            command + NOTE_STATUS,
            shell=True,  # it is the user's own text, and no data is put into it
            cwd=folder,
            env=environment | {"PWD": str(folder), "LEARN_STATUS_FILE": str(folder / STATUS)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[started.fileno()],
            start_new_session=True,
        )
        try:
            while process.poll() is None and not timed_out:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_SECONDS)
                is_late = time.monotonic() - began > (timeout or math.inf)
                timed_out = process.poll() is None and (is_late or (folder / OVERDUE).exists())
        finally:
            if process.poll() is None:
                _end(process)
    seconds = round(time.monotonic() - began, 1)
    return {"status": process.returncode, "timed_out": timed_out, "seconds": seconds}


def _end(process: subprocess.Popen[bytes]) -> None:
    """With all that it has started. mpirun needs a moment to end its ranks."""
    deadline = time.monotonic() + GRACE_SECONDS
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            process.poll()
            os.killpg(process.pid, 0)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _wait_for_an_orphan(folder: Path, timeout: float | None) -> dict[str, Any]:
    """A command whose supervisor was killed may still be at work."""
    with (folder / STARTED).open("a") as started:
        while not _try_to_lock(started):
            if timeout is not None and _age(folder / STARTED) > timeout:
                return {"status": None, "timed_out": True, "seconds": timeout}
            time.sleep(POLL_SECONDS)
    with contextlib.suppress(OSError, ValueError):  # it did not get to its end
        if (status := int((folder / STATUS).read_text())) not in KILLED:
            return {"status": status, "timed_out": False}
    return {}


def _try_to_lock(stream: IO[str]) -> bool:
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # a file system without locks
        pass
    return True


def main() -> None:
    order = json.load(sys.stdin)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # so that the command is ended too
    if order.pop("unpins") and hasattr(os, "sched_setaffinity"):
        with contextlib.suppress(OSError):  # a launcher may have pinned rank 0 to one core
            os.sched_setaffinity(0, range(os.cpu_count() or 1))
    supervise(Path(order.pop("folder")), **order)


if __name__ == "__main__":
    main()
