"""Work in a process of its own, since it may crash, hang or leave its card unusable.

Nothing here imports torch, so the child can prepare the environment first.
"""

import contextlib
import faulthandler
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mpi_train.console import printing_the_log
from mpi_train.devices.environment import keeping_freed_memory, prepare_environment
from mpi_train.devices.failures import first_line_of
from mpi_train.errors import InputError, RunError
from mpi_train.launcher import child_environment

Findings = Iterator[tuple[str, Any]]  # names, and values that JSON can hold

SECONDS_TO_END = 3.0  # a process that waits in a driver cannot even be killed


class Outcome(NamedTuple):
    findings: dict[str, Any]  # all that were made, also before a failure
    failure: str = ""  # empty if the work came to its end
    is_bad_input: bool = False  # whether that failure is an InputError
    seconds: float = 0.0
    output: str = ""


def run_child(work: str, arguments: list[Any], limit: float) -> Outcome:
    """Runs `work`, a "module:function" that yields Findings, for at most `limit` seconds."""
    start, status = time.monotonic(), None
    # Not pipes, which a compiler that outlives the child would keep open.
    with tempfile.NamedTemporaryFile("r") as notes, tempfile.TemporaryFile() as output:
        child = subprocess.Popen(
            [sys.executable, "-u", "-m", __name__, work, json.dumps(arguments), notes.name],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=child_environment(with_package=True),
            start_new_session=True,  # so that its compilers can be ended with it
        )
        try:
            status = child.wait(limit)
        except subprocess.TimeoutExpired:
            child.send_signal(signal.SIGUSR1)
            time.sleep(0.5)  # in which it writes its stacks
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=SECONDS_TO_END)
        findings = dict(map(json.loads, notes.read().split("\n")[:-1]))
        output.seek(0)
        text = output.read().decode(errors="replace")
    unended = f"stopped after {limit:.0f} s" if status is None else f"crashed with status {status}"
    failure, is_bad_input = findings.pop("ending", (unended, False))
    return Outcome(findings, failure, is_bad_input, time.monotonic() - start, text)


def _serve(work: str, arguments: str, notes: str) -> None:
    """The child's side. It notes each finding at once, since it may not reach the next."""
    with Path(notes).open("w", buffering=1) as stream:
        try:
            for finding in pkgutil.resolve_name(work)(*json.loads(arguments)):
                print(json.dumps(finding), file=stream)
        except Exception as error:
            failure = str(error) if isinstance(error, RunError) else first_line_of(error)
            ending = failure.partition("\n")[0], isinstance(error, InputError)
            print(json.dumps(("ending", ending)), file=stream)
            raise
        print(json.dumps(("ending", ("", False))), file=stream)


def _end_with_the_parent() -> None:
    """Signals to the parent's job miss this process group, but its end closes this input."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # shows where it hangs
    prepare_environment()
    with printing_the_log(), keeping_freed_memory():
        _serve(*sys.argv[1:])
