"""Launching a kernel, as a torch operator, so that profilers and dispatch modes see it.

Triton is imported at the first launch. On meta tensors a launch does nothing, and needs none.
"""

import contextlib
import functools
import importlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Arguments = Mapping[str, Tensor | None]

WIDEST_TILE = 128  # columns
LARGEST_OFFSET = 2**31 - 2**20  # the kernels address with 32 bits, up to a tile beyond the end


class Tiling(NamedTuple):
    elements: int  # of a tile
    programs: int  # that the device runs at once
    options: Mapping[str, bool] = {}  # of the compiler


CUDA_TILE, CUDA_PROGRAMS_PER_CORE = 512, 8  # four numbers for each of a program's 128 threads
CUDA_OPTIONS = {"enable_fp_fusion": True}  # later releases of Triton have it off
ASCEND_TILE = 2048  # halved for a kernel whose live tiles do not fit a core's buffer
INTERPRETED = Tiling(elements=2**17, programs=2)  # its time goes by tiles, more than by their size
FEW_PROGRAMS = 2

fitted_tiles: dict[str, int] = {}  # on Ascend, by a kernel's variant
_most_programs = math.inf


def launch(
    kernel: str,
    rows: int,
    width: int,
    reads: Arguments,
    *,
    changes: Arguments | None = None,
    writes: Arguments | None = None,
    parts: int = 1,
    **numbers: int,
) -> None:
    """Runs `kernel`, "module.name" under `source/`, on `parts` sets of `width` columns.

    `changes` are read and written. The kernel's arguments that are not given are None.
    """
    if not rows:
        return
    groups = [
        {name: tensor for name, tensor in (group or {}).items() if tensor is not None}
        for group in (reads, changes, writes)
    ]
    if max(tensor.numel() for group in groups for tensor in group.values()) > LARGEST_OFFSET:
        raise MemoryError(f"{rows} edges are too many for one pass of the Triton kernels")
    numbers |= {"rows": rows, "WIDTH": width}
    names = " ".join([*groups[0], *groups[1], *groups[2], *numbers])
    read, changed, written = (list(group.values()) for group in groups)
    values = [int(number) for number in numbers.values()]
    torch.ops.mpi_train.launch(kernel, parts, names, read, changed, values, out=written)


def tile_width(units: int) -> int:
    return math.gcd(units, WIDEST_TILE)


@contextlib.contextmanager
def with_long_loops(device_kind: str) -> Iterator[int]:
    """For a check. Yields a number of rows at which the loop of every kernel makes a second turn.

    That takes few programs. Their number is no part of a kernel, so nothing is compiled again.
    """
    global _most_programs
    tile = ASCEND_TILE if device_kind == "npu" else CUDA_TILE  # as many rows, if one column wide
    _most_programs = FEW_PROGRAMS
    try:
        yield FEW_PROGRAMS * tile + tile // 2 + 1  # the last tile is not full
    finally:
        _most_programs = math.inf


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET=1 was set when the kernels were loaded."""
    import triton

    return not isinstance(find_kernel("tiles.load"), triton.JITFunction)


@functools.cache
def find_kernel(name: str) -> Any:
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__package__}.source.{module}"), function)


def arguments_of(
    kernel: str, names: str, tensors: list[Tensor], numbers: list[int]
) -> dict[str, Any]:
    """All of a kernel's arguments but ROWS, from the operator's."""
    arguments = {name: None for name in find_kernel(kernel).arg_names if name != "ROWS"}
    return arguments | dict(zip(names.split(), [*tensors, *numbers], strict=True))


def _run(
    kernel: str,
    parts: int,
    names: str,
    reads: list[Tensor],
    changes: list[Tensor],
    numbers: list[int],
    *,
    out: list[Tensor],
) -> None:
    tensors = [*reads, *changes, *out]
    arguments, device = arguments_of(kernel, names, tensors, numbers), tensors[0].device
    if is_interpreted():
        enough = 2 ** (arguments["rows"] - 1).bit_length() * arguments["WIDTH"]
        tiling = INTERPRETED._replace(elements=min(INTERPRETED.elements, enough))
        with np.errstate(all="ignore"):  # a sigmoid's exponential may overflow
            _run_tiled(kernel, parts, arguments, tiling)
    elif device.type == "npu":
        variant = (kernel, names, arguments.get("UNITS"), *(tensor.dtype for tensor in tensors))
        _run_largest_that_fits(str(variant), kernel, parts, arguments, _tiling(device))
    else:
        _run_tiled(kernel, parts, arguments, _tiling(device))


def _run_tiled(kernel: str, parts: int, arguments: dict[str, Any], tiling: Tiling) -> None:
    tile_rows = tiling.elements // arguments["WIDTH"]
    programs = min(math.ceil(arguments["rows"] / tile_rows), max(1, tiling.programs // parts))
    grid = min(programs, _most_programs), parts
    find_kernel(kernel)[grid](**arguments, ROWS=tile_rows, **tiling.options)


def _run_largest_that_fits(
    variant: str, kernel: str, parts: int, arguments: dict[str, Any], tiling: Tiling
) -> None:
    """Only Ascend's compiler knows how much of the buffer a kernel needs. It refuses too much."""
    import triton

    elements = fitted_tiles.get(variant, tiling.elements)
    while True:
        try:
            _run_tiled(kernel, parts, arguments, tiling._replace(elements=elements))
        except triton.TritonError:
            if elements <= 2 * WIDEST_TILE:
                raise
            elements //= 2
        else:
            fitted_tiles[variant] = elements
            return


@functools.cache
def _tiling(device: torch.device) -> Tiling:
    from triton.runtime import driver

    properties = driver.active.utils.get_device_properties(device.index)
    if device.type == "npu":
        return Tiling(ASCEND_TILE, properties["num_vectorcore"])
    programs = CUDA_PROGRAMS_PER_CORE * properties["multiprocessor_count"]
    return Tiling(CUDA_TILE, programs, CUDA_OPTIONS)


torch.library.define(
    "mpi_train::launch",
    "(str kernel, int parts, str names, Tensor[] reads, Tensor(a!)[] changes, int[] numbers, *, "
    "Tensor(b!)[] out) -> ()",
)
torch.library.impl("mpi_train::launch", "CompositeExplicitAutograd", _run)
torch.library.impl("mpi_train::launch", "Meta", lambda *arguments, out: None)
