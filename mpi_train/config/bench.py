"""The options of `bench`."""

from dataclasses import dataclass

from mpi_train.config.option import option
from mpi_train.config.values import check_values
from mpi_train.errors import InputError

LISTED_CHOICES = {
    "scenarios": ("molecules", "cells", "water"),
    "shapes": ("1M", "5M"),
    "paths": ("stock", "plain", "fused", "portable", "default"),
    "precisions": ("fp32", "amp"),
}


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
        LISTED_CHOICES["scenarios"], "Generated data: any of molecules, cells and water."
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
    shapes: tuple[str, ...] = option(LISTED_CHOICES["shapes"], "Model sizes: 1M, 5M or both.")
    paths: tuple[str, ...] = option(
        ("stock", "plain", "fused", "default"),
        "Any of stock, plain, fused, portable (the fused path of accelerators, on any device), and "
        "default: fused, with the optimizer, batch size and loss of `train` in place of Adam's.",
    )
    kernels: str = option(
        "auto", "Those of the path fused.", choices=("auto", "portable", "native", "triton")
    )
    precisions: tuple[str, ...] = option(
        LISTED_CHOICES["precisions"], "fp32, amp or both. Only our training has amp."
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
        for name, known in LISTED_CHOICES.items():
            by_lower_case = {choice.lower(): choice for choice in known}
            given = getattr(self, name)
            if not given or not all(word.lower() in by_lower_case for word in given):
                raise InputError(
                    f"--{name} takes any of {', '.join(known)}, but got {' '.join(given)!r}."
                )
            chosen = dict.fromkeys(by_lower_case[word.lower()] for word in given)
            object.__setattr__(self, name, tuple(chosen))
        if self.task == "dynamics" and "portable" in self.paths:
            raise InputError("--task dynamics has no path portable. Leave it out of --paths.")
