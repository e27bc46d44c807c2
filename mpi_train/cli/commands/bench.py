"""`bench`: how fast a step is on this device. On one rank it needs no MPI."""

import contextlib
import dataclasses
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mpi_train import __version__
from mpi_train.config.bench import BenchConfig
from mpi_train.config.hardware import HardwareOptions
from mpi_train.config.option import check_paths
from mpi_train.data.readers import files_of, find_sources
from mpi_train.devices.device import Device
from mpi_train.devices.precision import FULL_PRECISION, Precision
from mpi_train.devices.select import choose_precision, open_device
from mpi_train.diagnostics.bench.measuring import Comparison
from mpi_train.diagnostics.bench.scaling import measure_scaling
from mpi_train.diagnostics.bench.table import LEGEND, scaling_lines, table_for
from mpi_train.diagnostics.models import random_model
from mpi_train.diagnostics.scenarios import Scenario, scenarios_for
from mpi_train.diagnostics.stock import stock_version
from mpi_train.errors import InputError
from mpi_train.files import (
    explaining_write_errors,
    move_aside,
    refuse_to_replace_inputs,
    write_json,
)

if TYPE_CHECKING:  # the import would load MPI
    from mpi_train.session import Session

Report = dict[str, Any]


def run(session: "Session", config: BenchConfig) -> None:
    """Rank 0 compares the paths, and then all ranks take the default step together. Collective."""
    world = session.world
    world.on_root(lambda: check_paths(config))
    device = session.device_for(HardwareOptions(device=config.device))
    if config.threads:
        torch.set_num_threads(config.threads)
    scenarios = world.from_root(lambda: _checked_scenarios(config))
    report = world.on_root(lambda: _compare_paths(config, device, scenarios)) or {}
    for shape in config.shapes if config.task == "train" else ():
        for scenario in scenarios:
            with world.freeing_groups():
                found = measure_scaling(world, device, config, scenario, shape)
            report.setdefault("scaling", []).append(dataclasses.asdict(found))
            text = f"{scenario.name}, {shape} shape, {scaling_lines(found)}"
            world.on_root(partial(_publish, config, report, text))


def run_alone(config: BenchConfig) -> None:
    if config.threads:
        torch.set_num_threads(config.threads)
    _compare_paths(config, open_device(config.device), _checked_scenarios(config))


def _checked_scenarios(config: BenchConfig) -> list[Scenario]:
    if config.output:
        files = (file for source in find_sources(config.data_path) for file in files_of(source))
        refuse_to_replace_inputs(Path(config.output).expanduser(), files)
    return list(scenarios_for(config))


def _compare_paths(config: BenchConfig, device: Device, scenarios: list[Scenario]) -> Report:
    stock = stock_version() if "stock" in config.paths else None
    variants = _variants(config, device, has_stock=stock is not None)
    kernels = _kernels_of_fused(config, device)

    versions = {"mpi_train": __version__, "torch": torch.__version__, "mattersim": stock}
    listed = ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    _show(f"{config.task} on {device.describe()}; {listed}")
    _show(f"Kernels of the path fused: {kernels}\n" if kernels else "")
    rows: list[dict[str, Any]] = []
    report = {
        "device": device.describe(),
        "compiled_kernels": kernels in ("native", "triton"),
        "kernels": kernels,
        "versions": versions,
        "settings": dataclasses.asdict(config),
        "results": rows,
    }
    for shape in config.shapes:
        for scenario in scenarios:
            results = Comparison(config, device, scenario, shape).measure(variants)
            rows += map(dataclasses.asdict, results)
            _publish(config, report, table_for(scenario, shape, results))
    _show(LEGEND + "\n")
    return report


def _publish(config: BenchConfig, report: Report, text: str) -> None:
    if config.output:
        path = Path(config.output).expanduser()
        if path.exists() and not _is_replaceable(path):
            move_aside(path, "it is no report of bench")
        with explaining_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, report)
    _show(text)


def _kernels_of_fused(config: BenchConfig, device: Device) -> str | None:
    if not {"fused", "default"} & set(config.paths):
        return None
    model = random_model(config.shapes[0]).to(device.torch_device)
    return model.predictor(device, kernels=config.kernels).backend


def _show(text: str) -> None:
    with explaining_write_errors("the standard output"), contextlib.suppress(BrokenPipeError):
        print(text, flush=True)


def _is_replaceable(path: Path) -> bool:
    """Empty, or an earlier report."""
    with contextlib.suppress(OSError), path.open("rb") as stream:
        start = stream.read(1000)
        return not start or (start.startswith(b"{") and b'"compiled_kernels":' in start)
    return False


def _variants(config: BenchConfig, device: Device, has_stock: bool) -> list[tuple[str, Precision]]:
    variants = [("stock", FULL_PRECISION)] if has_stock else []
    own_paths = [path for path in config.paths if path not in ("stock", "default")]
    for name in config.precisions if config.task == "train" else ["fp32"]:
        precision = choose_precision(device, name == "amp", config.amp_dtype)
        variants += [(path, precision) for path in own_paths]
    if "default" in config.paths and config.task == "train":
        # `train` takes what the device offers, or fp32 if a trial on its model and data says so.
        offered = {"fp32": FULL_PRECISION, "amp": choose_precision(device, None, config.amp_dtype)}
        precisions = dict.fromkeys(offered[name] for name in config.precisions)
        variants += [("default", precision) for precision in precisions]
    if not variants:
        raise InputError("Without MatterSim there is nothing to measure. Add to --paths.")
    return variants
