"""Compiles every Triton kernel of a training step, as a launch would, but without a card.

    python -m tools.cards.compile_kernels sm_80 sm_89 sm_90   # with triton
    python -m tools.cards.compile_kernels ascend              # with triton-ascend 3.2.0 instead

For CUDA it fails if a kernel spills registers. For Ascend only the front end must pass, since the
rest of that compiler is part of CANN.
"""

import argparse
import contextlib
import io
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode

from mpi_train.devices.precision import AMP_DTYPES, Precision
from mpi_train.kernels.triton import launch
from mpi_train.model.m3gnet.backends.check import random_problem
from mpi_train.model.m3gnet.backends.triton import TritonPredictor
from mpi_train.tensors import Graphs

Launch = tuple[str, dict[str, Any]]  # a kernel's name and its arguments


class Launches(TorchDispatchMode):
    """One launch of each variant of each kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.variants: dict[str, Launch] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "mpi_train":
            kernel, _, names, reads, changes, numbers = args
            arguments = launch.arguments_of(kernel, names, reads + changes + kwargs["out"], numbers)
            kinds = {
                name: value if name.isupper() else getattr(value, "dtype", "int")
                for name, value in arguments.items()
                if value is not None
            }
            self.variants[f"{kernel} {kinds}"] = kernel, arguments
        return func(*args, **(kwargs or {}))


def variants_of(widths: list[int], storages: list[str]) -> dict[str, Launch]:
    with Launches() as launches:
        for units, storage in itertools.product(widths, storages):
            model, graphs = random_problem(units)
            predictor = TritonPredictor(model.to("meta"), Precision(AMP_DTYPES.get(storage)))
            prediction = predictor(Graphs(*(part.to("meta") for part in graphs)), train=True)
            (prediction.energy.sum() + prediction.forces.sum()).backward()
    return launches.variants


def pretend_card(backend: str, architecture: int | str, warp_size: int) -> None:
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    card = SimpleNamespace(
        get_current_device=lambda: architecture,  # Triton keeps kernels by device
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget(backend, architecture, warp_size),
    )
    driver.set_active(card)


def compile_one(kernel: str, arguments: dict[str, Any], tile: int, **options: bool) -> None:
    rows = tile // arguments["WIDTH"]
    launch.find_kernel(kernel).run(grid=(1,), warmup=True, **arguments, ROWS=rows, **options)


def compile_for_cuda(variants: dict[str, Launch], architecture: int) -> str:
    pretend_card("cuda", architecture, 32)
    registers = []
    for description, variant in variants.items():
        with contextlib.redirect_stdout(io.StringIO()) as log:
            compile_one(*variant, launch.CUDA_TILE, **launch.CUDA_OPTIONS)
        registers.append(int(re.findall(r"Used (\d+) registers", log.getvalue())[0]))
        if spills := max(map(int, re.findall(r"(\d+) bytes spill", log.getvalue()))):
            sys.exit(f"{description} spills {spills} bytes.")
    return f"compile with no spills, in at most {max(registers)} registers"


def lower_for_ascend(variants: dict[str, Launch], cache: Path) -> str:
    import triton

    pretend_card("npu", "Ascend910B3", 0)
    for description, variant in variants.items():
        try:
            with contextlib.redirect_stdout(io.StringIO()):  # complaints that CANN is missing
                compile_one(*variant, launch.ASCEND_TILE)
        except triton.TritonError as error:
            if "ConvertLinalgRToBinary" not in str(error):  # the stage that needs CANN
                sys.exit(f"{description} fails: {error}")
    lowered = list(cache.glob("*/*.ttadapter"))
    if len(lowered) != len(variants):
        sys.exit(f"Only {len(lowered)} of {len(variants)} kernels were lowered.")
    for path in lowered:
        # The front end would drop such a mask without a word.
        code = path.with_suffix(".ttir").read_text()
        masks = re.findall(r"tt\.atomic_rmw .*, (%\w+) :", code)
        always = [mask for mask in masks if f"{mask} = arith.constant dense<true>" in code]
        if len(always) != code.count("tt.atomic_rmw"):
            sys.exit(f"An atomic addition in {path.stem} has a mask.")
    return "pass the front end"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="+")
    parser.add_argument("--units", nargs="+", type=int, default=[32, 128, 256])
    parser.add_argument("--storage", nargs="+", default=["fp32", *AMP_DTYPES])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(TRITON_INTERPRET="0", TRITON_DUMP_PTXAS_LOG="1", TRITON_CACHE_DIR=cache)
        variants = variants_of(options.units, options.storage)
        for target in options.targets:
            if target == "ascend":
                outcome = lower_for_ascend(variants, Path(cache))
            else:
                outcome = compile_for_cuda(variants, int(target.removeprefix("sm_")))
            print(f"{target}: {len(variants)} kernels {outcome}.")


if __name__ == "__main__":
    main()
