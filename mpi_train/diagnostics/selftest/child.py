"""The process of one path: python -m mpi_train.diagnostics.selftest.child FOLDER NAME

It reads its settings from FOLDER, and notes each finding there at once, since it may not end.
"""

import faulthandler
import importlib.metadata
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mpi_train.config.selftest import SelftestConfig
from mpi_train.console import printing_the_log
from mpi_train.devices.allocator import keeping_freed_memory
from mpi_train.devices.environment import prepare_environment
from mpi_train.diagnostics.selftest.processes import REFERENCE, SETTINGS, findings_file
from mpi_train.launcher import start_mpi

PACKAGES = ("torch", "torch_npu", "triton", "triton-ascend", "mattersim", "numpy", "mpi4py")
VARIABLES = ("TASK_QUEUE_ENABLE", "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def measure(folder: Path, name: str) -> None:
    config = SelftestConfig(**json.loads((folder / SETTINGS).read_text()))

    def note(key: str, value: Any) -> None:
        with findings_file(folder, name).open("a") as stream:
            stream.write(json.dumps({key: value}) + "\n")

    try:
        (_measure_reference if name == REFERENCE else _measure_path)(config, folder, name, note)
    except Exception as error:
        note("failure", f"{type(error).__name__}: {error}".splitlines()[0])
        raise
    note("has_ended", True)


def _measure_reference(
    config: SelftestConfig, folder: Path, name: str, note: Callable[[str, Any], None]
) -> None:
    """It also says what the device is."""
    from mpi_train.devices.device import Device
    from mpi_train.devices.select import open_device

    device = open_device(config.device)
    note("device", device.describe())
    note("kind", device.kind)
    note("software", _software())
    start_mpi()
    from mpi_train.diagnostics.selftest.measuring import Measurement
    from mpi_train.parallel.world import LoneWorld

    found = Measurement(config, "plain", Device(), LoneWorld()).results()
    arrays: dict[str, Any] = {key: own for key, own in found if isinstance(own, np.ndarray)}
    if not arrays["learned"] > 0:
        raise ArithmeticError("training on the CPU does not lower the loss")
    np.savez(folder / f"{REFERENCE}.npz", **arrays)


def _measure_path(
    config: SelftestConfig, folder: Path, name: str, note: Callable[[str, Any], None]
) -> None:
    start_mpi()
    from mpi_train.devices.select import open_device
    from mpi_train.diagnostics.selftest.measuring import Measurement
    from mpi_train.parallel.world import LoneWorld

    file, device = folder / f"{REFERENCE}.npz", open_device(config.device)
    expected = dict(np.load(file)) if file.exists() else {}
    measurement = Measurement(config, name, device, LoneWorld())
    for key, value in measurement.results():
        if key in expected:
            note(key, np.linalg.norm(value - expected[key]) / np.linalg.norm(expected[key]))
        elif not isinstance(value, np.ndarray):
            note(key, value)
    for key, value in measurement.times():
        note(key, value)


def _software() -> dict[str, str]:
    found = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    if toolkit := os.environ.get("ASCEND_HOME_PATH"):
        found["CANN"] = os.path.realpath(toolkit)
    for name in PACKAGES:
        for package in importlib.metadata.distributions(name=name):
            found.setdefault(name, package.version)
    return found


if __name__ == "__main__":
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # shows where a path hangs
    prepare_environment()
    with printing_the_log(), keeping_freed_memory():
        measure(Path(sys.argv[1]), sys.argv[2])
