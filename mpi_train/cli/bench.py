"""`bench`: how fast a step is on this device. It needs no MPI."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from mpi_train import __version__
from mpi_train.benchmark.measuring import Comparison
from mpi_train.benchmark.scenarios import scenarios_for
from mpi_train.benchmark.stock import stock_version
from mpi_train.benchmark.table import LEGEND, table_for
from mpi_train.config.bench import BenchConfig
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.devices.select import choose_precision, open_device
from mpi_train.errors import InputError
from mpi_train.files import write_whole
from mpi_train.model.predictors import checked_library


def run(config: BenchConfig) -> None:
    if config.output and not Path(config.output).parent.is_dir():
        raise InputError(f"--output: there is no folder {Path(config.output).parent}.")
    if config.threads:
        torch.set_num_threads(config.threads)
    device = open_device(config.device)
    scenarios = list(scenarios_for(config))
    stock = stock_version() if "stock" in config.paths else None
    variants = _variants(config, device, has_stock=stock is not None)
    is_compiled = "fused" in config.paths and not device.is_accelerator and bool(checked_library())

    versions = {"mpi_train": __version__, "torch": torch.__version__, "mattersim": stock}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    print(f"{config.task} on {device.describe()}; {listed}\n", flush=True)
    rows: list[dict[str, Any]] = []
    report = {
        "device": device.describe(),
        "compiled_kernels": is_compiled,
        "versions": versions,
        "settings": dataclasses.asdict(config),
        "results": rows,
    }
    for shape in config.shapes:
        for scenario in scenarios:
            results = Comparison(config, device, scenario, shape).measure(variants)
            print(table_for(scenario, shape, results), flush=True)
            rows += map(dataclasses.asdict, results)
            if config.output:
                write_whole(Path(config.output), json.dumps(report, indent=2).encode())
    print(LEGEND)


def _variants(config: BenchConfig, device: Device, has_stock: bool) -> list[tuple[str, Precision]]:
    variants = [("stock", FULL_PRECISION)] if has_stock else []
    own_paths = [path for path in config.paths if path != "stock"]
    for name in config.precisions if config.task == "train" else ["fp32"]:
        precision = choose_precision(device, name == "amp", config.amp_dtype)
        variants += [(path, precision) for path in own_paths]
    if not variants:
        raise InputError("Without MatterSim there is nothing to measure. Add to --paths.")
    return variants
