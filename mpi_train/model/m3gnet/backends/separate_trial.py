"""The first trial of the Triton kernels on a card, in a process of its own.

A faulty kernel or compiler can crash, hang, or leave a card unusable for the rest of a process.
What the trial compiles stays in Triton's cache. A success is remembered, with the tiles that fit,
since Triton keeps nothing of a compilation that failed.
"""

import contextlib
import hashlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.devices.precision import AMP_DTYPES, Precision
from mpi_train.devices.select import open_device
from mpi_train.kernels.native.compiler import cache_folder
from mpi_train.kernels.triton import launch
from mpi_train.model.m3gnet.backends.check import fault_of
from mpi_train.model.m3gnet.backends.triton import TritonPredictor

PACKAGE = Path(__file__).parents[3]
COMMAND = (sys.executable, "-m", "mpi_train.model.m3gnet.backends.separate_trial")
TIME_LIMIT = 1800  # seconds, for some 40 compilations
OPENED, VERDICT = "The card is open.", "Verdict: "


def fault_in_separate_trial(device: Device, precision: Precision, units: int) -> str | None:
    """If no second process can open the card, this one makes the trial."""
    marker = _marker(device, precision, units)
    if _recall(marker):
        return None
    logger.info(f"Compiling the Triton kernels for {precision.name}. Later runs reuse them.")
    card = device.torch_device.index or 0
    arguments = [device.kind, card, units, precision.name, int(precision.emulated), marker or ""]
    try:
        status, output = _run([*COMMAND, *map(str, arguments)])
    except OSError:
        status, output = None, ""
    if OPENED not in output:
        return _trial(device, precision, units, marker)
    if VERDICT not in output:
        if status is None:
            return f"their trial did not end within {TIME_LIMIT} s"
        return f"their trial crashed with status {status}"
    _recall(marker)
    return output.rpartition(VERDICT)[2].partition("\n")[0] or None


def _trial(device: Device, precision: Precision, units: int, marker: Path | None) -> str | None:
    check = partial(fault_of, TritonPredictor, device, torch.float32, precision, units)
    if fault := check():
        return fault
    # There each program took one tile. In training they loop, which compilers rearrange.
    with launch.with_long_loops(device.kind) as rows:
        fault = check(rows=rows)
    if not fault and marker:
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_text(json.dumps(launch.fitted_tiles))
    return fault


def _recall(marker: Path | None) -> bool:
    """Takes over the tiles of a trial that has passed. False without a whole record of one."""
    with contextlib.suppress(OSError, ValueError):
        if marker:
            launch.fitted_tiles.update(json.loads(marker.read_text()))
            return True
    return False


def _run(command: list[str]) -> tuple[int | None, str]:
    """The exit status, or None if the time ran out, and the output."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    # Not a pipe, which a compiler that outlives the trial would keep open.
    with tempfile.TemporaryFile() as output:
        status = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = subprocess.call(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                timeout=TIME_LIMIT,
            )
        output.seek(0)
        return status, output.read().decode(errors="replace")


def _marker(device: Device, precision: Precision, units: int) -> Path | None:
    """Named after all that decides whether the kernels work."""
    triton = importlib.import_module("triton")
    sources = [path.read_bytes() for path in sorted((PACKAGE / "kernels/triton").rglob("*.py"))]
    software = (torch.__version__, triton.__version__, triton.__file__, os.uname().release)
    toolkit = os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/"))
    settings = (sources, software, toolkit, device.describe(), precision, units)
    name = f"triton-{hashlib.sha256(repr(settings).encode()).hexdigest()[:20]}.passed"
    return folder / name if (folder := cache_folder()) else None


def _try(kind: str, card: str, units: str, precision_name: str, emulated: str, marker: str) -> None:
    """The marker is named by the process that will look for it."""
    device = open_device(kind, card=int(card))
    torch.ones(1, device=device.torch_device).cpu()  # fails on a card in exclusive mode
    print(OPENED, flush=True)
    precision = Precision(AMP_DTYPES.get(precision_name), emulated == "1")
    fault = _trial(device, precision, int(units), Path(marker) if marker else None)
    print(f"{VERDICT}{fault or ''}", flush=True)


if __name__ == "__main__":
    _try(*sys.argv[1:])
