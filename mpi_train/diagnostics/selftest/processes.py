"""Running a path in a process of its own, which may crash, hang or spoil its card."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

COMMAND = (sys.executable, "-m", "mpi_train.diagnostics.selftest.child")
SETTINGS, REFERENCE = "settings.json", "reference"
# With these, a child would take itself for a rank of the launcher's job.
LAUNCHERS_PREFIXES = ("OMPI_", "PMI", "PRTE_", "MV2_COMM_", "SLURM_", "HYDRA_")
SECONDS_TO_END = 3.0  # a process that waits in a driver cannot even be killed


class Outcome(NamedTuple):
    findings: dict[str, Any]
    failure: str  # empty if the process came to its end
    seconds: float
    output: str


def findings_file(folder: Path, name: str) -> Path:
    return folder / f"{name}.jsonl"


def run_child(folder: Path, name: str, limit: float) -> Outcome:
    """`limit` is in seconds. What was found until then is kept."""
    if limit <= 0:
        return Outcome({}, "no time was left; raise --max_time", 0.0, "")
    start, log, status = time.monotonic(), folder / f"{name}.log", None
    findings_file(folder, name).touch()
    # Not a pipe, which a compiler that outlives the child would keep open.
    with log.open("wb") as output:
        child = subprocess.Popen(
            [*COMMAND, str(folder), name],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=_environment(),
            start_new_session=True,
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
            child.wait(SECONDS_TO_END)
    lines = findings_file(folder, name).read_text().split("\n")[:-1]
    findings = {key: value for line in lines for key, value in json.loads(line).items()}
    failure = f"stopped after {limit:.0f} s" if status is None else f"crashed with status {status}"
    failure = findings.get("failure", "" if findings.get("has_ended") else failure)
    return Outcome(findings, failure, time.monotonic() - start, log.read_text(errors="replace"))


def _environment() -> dict[str, str]:
    kept = {key: own for key, own in os.environ.items() if not key.startswith(LAUNCHERS_PREFIXES)}
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[3])])
    return kept | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
