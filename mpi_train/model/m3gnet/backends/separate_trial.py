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
from functools import partial
from pathlib import Path

import torch

from mpi_train.console import logger
from mpi_train.devices.child_process import Findings, Outcome, run_child
from mpi_train.devices.device import Device
from mpi_train.devices.precision import AMP_DTYPES, Precision
from mpi_train.devices.select import open_device
from mpi_train.kernels.native.compiler import cache_folder
from mpi_train.kernels.triton import launch
from mpi_train.model.m3gnet.backends.check import fault_of
from mpi_train.model.m3gnet.backends.triton import TritonPredictor

CHILD = f"{__name__}:trial_in_the_child"
TIME_LIMIT = 1800  # seconds, for some 40 compilations


def fault_in_separate_trial(device: Device, precision: Precision, units: int) -> str | None:
    """What is wrong with the kernels. If no second process can open the card, this one tries."""
    marker = _marker(device, precision, units)
    with contextlib.suppress(OSError, ValueError):  # there is no whole record of a success
        if marker:
            launch.fitted_tiles.update(json.loads(marker.read_text()))
            return None
    logger.info(f"Compiling the Triton kernels for {precision.name}. Later runs reuse them.")
    card = device.torch_device.index or 0
    arguments = [device.kind, card, precision.name, precision.emulated, units]
    try:
        outcome = run_child(CHILD, arguments, TIME_LIMIT)
    except OSError:
        outcome = Outcome({})
    found = outcome.findings or dict(_trial(device, precision, units))
    if fault := found.get("fault", f"their trial failed ({outcome.failure})"):
        return str(fault)
    launch.fitted_tiles.update(found["tiles"])
    with contextlib.suppress(OSError):
        if marker:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_text(json.dumps(launch.fitted_tiles))
    return None


def trial_in_the_child(kind: str, card: int, amp: str, emulated: bool, units: int) -> Findings:
    device = open_device(kind, card=card)
    torch.ones(1, device=device.torch_device).cpu()  # fails on a card in exclusive mode
    yield "is_open", True
    yield from _trial(device, Precision(AMP_DTYPES.get(amp), emulated), units)


def _trial(device: Device, precision: Precision, units: int) -> Findings:
    check = partial(fault_of, TritonPredictor, device, torch.float32, precision, units)
    if not (fault := check()):
        # There each program took one tile. In training they loop, which compilers rearrange.
        with launch.with_long_loops(device.kind) as rows:
            fault = check(rows=rows)
    yield "tiles", launch.fitted_tiles
    yield "fault", fault


def _marker(device: Device, precision: Precision, units: int) -> Path | None:
    """Named after all that decides whether the kernels work."""
    triton = importlib.import_module("triton")
    sources = [path.read_bytes() for path in sorted(Path(launch.__file__).parent.rglob("*.py"))]
    software = (torch.__version__, triton.__version__, triton.__file__, os.uname().release)
    toolkit = os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/"))
    settings = (sources, software, toolkit, device.describe(), precision, units)
    name = f"triton-{hashlib.sha256(repr(settings).encode()).hexdigest()[:20]}.passed"
    return folder / name if (folder := cache_folder()) else None
