"""The first trial of the Triton kernels on a card, in a process of its own.

A faulty kernel or compiler can crash, hang, or leave a card unusable for the rest of a process.
What the trial compiles stays in Triton's cache. A success is remembered, and a failure is not.
"""

import contextlib
import hashlib
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from mpi_train.console import logger
from mpi_train.devices.device import Device
from mpi_train.devices.precision import AMP_DTYPES, Precision
from mpi_train.devices.select import open_device
from mpi_train.kernels.native.compiler import cache_folder
from mpi_train.model.backends.check import fault_of
from mpi_train.model.backends.triton import TritonPredictor

PACKAGE = Path(__file__).parents[2]
COMMAND = (sys.executable, "-m", "mpi_train.model.backends.separate_trial")
TIME_LIMIT = 1800  # seconds, for some 40 compilations
OPENED, VERDICT = "The card is open.", "Verdict: "


def fault_in_separate_trial(device: Device, precision: Precision, units: int) -> str | None:
    """Also None if no second process can open the card, which leaves the trial to this one."""
    marker = _marker(device, precision, units)
    if marker and os.path.exists(marker):  # noqa: PTH110, since Path's raises in a closed folder
        return None
    logger.info(f"Compiling the Triton kernels for {precision.name}. Later runs reuse them.")
    card = device.torch_device.index or 0
    arguments = [device.kind, card, units, precision.name, int(precision.emulated)]
    try:
        status, output = _run([*COMMAND, *map(str, arguments)])
    except OSError:
        return None
    if OPENED not in output:
        return None
    if VERDICT not in output:
        if status is None:
            return f"their trial did not end within {TIME_LIMIT} s"
        return f"their trial crashed with status {status}"
    fault = output.rpartition(VERDICT)[2].partition("\n")[0]
    if marker and not fault:
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    return fault or None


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


def _try(kind: str, card: str, units: str, precision_name: str, emulated: str) -> None:
    device = open_device(kind, card=int(card))
    torch.ones(1, device=device.torch_device).cpu()  # fails on a card in exclusive mode
    print(OPENED, flush=True)
    precision = Precision(AMP_DTYPES.get(precision_name), emulated == "1")
    fault = fault_of(TritonPredictor, device, torch.float32, precision, int(units))
    print(f"{VERDICT}{fault or ''}", flush=True)


if __name__ == "__main__":
    _try(*sys.argv[1:])
