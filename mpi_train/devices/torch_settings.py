"""Settings of torch that a caller or a container may have changed, and that results depend on."""

import contextlib
import re
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from mpi_train.errors import InputError

# Checked here and not by pip, which would replace a vendor's older build with PyPI's newest.
OLDEST_TORCH = (2, 7, 1)
# With these, cuBLAS may round a 16-bit product's partial sums. The first two are on by default.
ROUNDED_SUMS = (
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


def require_supported_torch() -> None:
    if _torch_release() < OLDEST_TORCH:
        raise InputError(
            f"torch {torch.__version__} is too old: mpi_train needs "
            f"{'.'.join(map(str, OLDEST_TORCH))} or later. Install a newer one in a new "
            "environment. On Ascend, its torch_npu needs CANN 8.3.RC1 or later."
        )


@contextlib.contextmanager
def standard_torch_settings() -> Iterator[None]:
    """For the Python interface. The caller's settings come back afterwards."""
    require_supported_torch()
    with use_ieee_products() as changes:
        changes.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        # In torch 2.7, get_default_device() overlooks a `with torch.device(...)`.
        if torch.empty(0).device.type != "cpu":
            changes.enter_context(torch.device("cpu"))
        # The last is torch's own name for the NPU, which it knows without torch_npu too.
        for kind in ("cpu", "cuda", "hpu", "privateuseone"):
            if torch.is_autocast_enabled(kind):
                changes.callback(torch.set_autocast_enabled, kind, True)
                torch.set_autocast_enabled(kind, False)
        changes.enter_context(torch.inference_mode(False))
        changes.enter_context(torch.enable_grad())
        yield


def use_ieee_products() -> ExitStack:
    """Keeps all bits of fp32 in matrix products and their sums, until the returned stack is closed.

    The basis cancels heavily at short range, so TF32 and HF32 would shift energies by about as
    much as a good fit's whole error.
    """
    undo = ExitStack()
    if _may_round_products():
        # While one of these disagrees with the overall setting, torch refuses to tell that.
        for backend in _backends():
            _change(undo, backend, "fp32_precision", "ieee")
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    for name in ROUNDED_SUMS:
        if getattr(torch.backends.cuda.matmul, name):
            _change(undo, torch.backends.cuda.matmul, name, False)
    if npu := getattr(torch, "npu", None):
        if npu.matmul.allow_hf32:
            _change(undo, npu.matmul, "allow_hf32", False)
        if npu.matmul.cube_math_type:  # None unless set, and in releases without it
            _change(undo, npu.matmul, "cube_math_type", npu.CubeMathType.KEEP_DTYPE)
    return undo


def _may_round_products() -> bool:
    if backends := _backends():
        return any(backend.fp32_precision not in ("none", "ieee") for backend in backends)
    return torch.get_float32_matmul_precision() != "highest"


def _backends() -> list[Any]:
    """From torch 2.9 on, each has a setting of its own beside the overall one."""
    if _torch_release() < (2, 9):
        return []
    return [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]


def _change(undo: ExitStack, owner: object, name: str, value: object) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _torch_release() -> tuple[int, ...]:
    """Vendors' builds have versions such as 2.7.1a0+git1234, which count as that release."""
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:3]))
