"""`bench`: how fast a step is on this device. It needs no MPI."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from mpi_train import __version__
from mpi_train.benchmark.counting import count_card_step
from mpi_train.benchmark.measuring import Comparison
from mpi_train.benchmark.scenarios import SHAPES, random_model, scenarios_for
from mpi_train.benchmark.stock import stock_version
from mpi_train.benchmark.table import LEGEND, card_step_line, table_for
from mpi_train.config.bench import BenchConfig
from mpi_train.data.readers import files_of, find_sources
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.devices.select import choose_precision, open_device
from mpi_train.errors import InputError
from mpi_train.files import (
    explaining_write_errors,
    move_aside,
    refuse_to_replace_inputs,
    write_whole,
)
from mpi_train.model.backends.choice import make_predictor


def run(config: BenchConfig) -> None:
    output = Path(config.output).expanduser() if config.output else None
    if output:
        sources = find_sources(config.data_path)
        refuse_to_replace_inputs(output, (file for source in sources for file in files_of(source)))
    if config.threads:
        torch.set_num_threads(config.threads)
    device = open_device(config.device)
    scenarios = list(scenarios_for(config))
    stock = stock_version() if "stock" in config.paths else None
    variants = _variants(config, device, has_stock=stock is not None)
    kernels = _kernels_of_fused(config, device)

    versions = {"mpi_train": __version__, "torch": torch.__version__, "mattersim": stock}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    _show(f"{config.task} on {device.describe()}; {listed}")
    _show(f"Kernels of the path fused: {kernels}\n" if kernels else "")
    card_steps: list[dict[str, Any]] = []
    rows: list[dict[str, Any]] = []
    report = {
        "device": device.describe(),
        "compiled_kernels": kernels in ("native", "triton"),
        "kernels": kernels,
        "versions": versions,
        "settings": dataclasses.asdict(config),
        "results": rows,
        "triton_steps": card_steps,
    }
    for shape in config.shapes:
        for scenario in scenarios:
            results = Comparison(config, device, scenario, shape).measure(variants)
            rows += map(dataclasses.asdict, results)
            table = table_for(scenario, shape, results)
            if config.task == "train":
                counted = count_card_step(scenario, SHAPES[shape])
                card_steps.append({"scenario": scenario.name, "shape": shape, **counted._asdict()})
                table += card_step_line(counted)
            if output:
                _write_report(output, report)
            _show(table)
    _show(LEGEND)


def _kernels_of_fused(config: BenchConfig, device: Device) -> str | None:
    if "fused" not in config.paths:
        return None
    model = random_model(SHAPES[config.shapes[0]]).to(device.torch_device)
    return make_predictor(model, device, kernels=config.kernels).backend


def _show(text: str) -> None:
    with explaining_write_errors("the standard output"), contextlib.suppress(BrokenPipeError):
        print(text, flush=True)


def _write_report(path: Path, report: dict[str, Any]) -> None:
    if path.exists() and not _is_replaceable(path):
        move_aside(path, "it is no report of bench")
    with explaining_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, json.dumps(report, indent=2).encode())


def _is_replaceable(path: Path) -> bool:
    """Empty, or an earlier report."""
    with contextlib.suppress(OSError), path.open("rb") as stream:
        start = stream.read(1000)
        return not start or (start.startswith(b"{") and b'"compiled_kernels":' in start)
    return False


def _variants(config: BenchConfig, device: Device, has_stock: bool) -> list[tuple[str, Precision]]:
    variants = [("stock", FULL_PRECISION)] if has_stock else []
    own_paths = [path for path in config.paths if path != "stock"]
    for name in config.precisions if config.task == "train" else ["fp32"]:
        precision = choose_precision(device, name == "amp", config.amp_dtype)
        variants += [(path, precision) for path in own_paths]
    if not variants:
        raise InputError("Without MatterSim there is nothing to measure. Add to --paths.")
    return variants
