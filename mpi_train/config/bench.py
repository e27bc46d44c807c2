"""The options of `bench`."""

from dataclasses import dataclass

from mpi_train.config.option import check_values, option
from mpi_train.errors import InputError

SCENARIOS, SHAPES, PRECISIONS = ("molecules", "cells", "water"), ("1M", "5M"), ("fp32", "amp")


@dataclass(frozen=True, kw_only=True)
class BenchConfig:
    """Measure the latency, throughput and peak memory of a step, beside stock MatterSim."""

    device: str = option("auto", "Where to run.", choices=("auto", "npu", "cuda", "hpu", "cpu"))
    threads: int | None = option(
        None, "CPU threads. Default: one for each core.", at_least=1, at_most=1024
    )
    task: str = option(
        "train",
        "What to time. Dynamics moves each scenario's first structure with ASE.",
        choices=("train", "predict", "dynamics"),
    )
    scenarios: tuple[str, ...] = option(
        SCENARIOS, "Generated data: any of molecules, cells and water.", choices=SCENARIOS
    )
    data_path: tuple[str, ...] = option(
        (), "Files, folders or globs to use instead of scenarios.", path="input"
    )
    batch_size: int | None = option(
        None,
        "Structures per step. Default: 1 for the water scenario, otherwise 16; for the path "
        "default, that of `train`.",
        at_least=1,
    )
    steps: int | None = option(
        None,
        "Steps per epoch; data is repeated or cut to fit. Default: 2, all of --data_path, "
        "or 10 of dynamics.",
        at_least=1,
    )
    water_atoms: int = option(
        192, "Atoms in a cell of the water scenario.", at_least=24, at_most=1_000_000
    )
    shapes: tuple[str, ...] = option(SHAPES, "Model sizes: 1M, 5M or both.", choices=SHAPES)
    paths: tuple[str, ...] = option(
        ("stock", "plain", "fused", "default"),
        "Any of stock, plain, fused, portable (the fused path of accelerators, on any device), and "
        "default: fused, with the optimizer, batch size and loss of `train` in place of Adam's.",
        choices=("stock", "plain", "fused", "portable", "default"),
    )
    kernels: str = option(
        "auto", "Those of the path fused.", choices=("auto", "portable", "native", "triton")
    )
    precisions: tuple[str, ...] = option(
        PRECISIONS, "fp32, amp or both. Only our training has amp.", choices=PRECISIONS
    )
    amp_dtype: str | None = option(
        None, "Default: fp16 on cards, and bf16 on CPUs.", choices=("bf16", "fp16")
    )
    micro_batch_edges: int | None = option(
        None, "Edges per micro-batch. Default: the trainer's.", at_least=1
    )
    repeats: int = option(3, "Timed epochs, of which the median counts.", at_least=1)
    output: str | None = option(None, "A JSON file for the results.", path="output_file")

    def __post_init__(self) -> None:
        check_values(self)
        for name in ("scenarios", "shapes", "paths", "precisions"):
            if not getattr(self, name):
                raise InputError(f"--{name} needs at least one name.")
        if self.task == "dynamics" and "portable" in self.paths:
            raise InputError("--task dynamics has no path portable. Leave it out of --paths.")
