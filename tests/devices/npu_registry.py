"""Whether torch_npu 2.9 would run an operation on the card, judged from its list of kernels."""

import functools
import re
from pathlib import Path

import pytest
import torch
import torchgen
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.structures import SHARED_DATA

REGISTRY = SHARED_DATA.parent / "notes" / "npu_ops.txt"
# PyTorch builds these from listed kernels, on every backend. Views need no kernel at all.
COMPOSITES = {
    "_unsafe_view",
    "new_empty",  # empty
    "new_ones",  # empty, fill_
    "new_zeros",  # empty, zero_
    "select_backward",  # zeros, copy_
    "slice_backward",  # zeros, copy_
}


class Trace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()  # as the registry writes them, views aside
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.names.add(func.name().removeprefix("aten::"))
        leaves = tree_leaves((args, result))
        self.dtypes |= {leaf.dtype for leaf in leaves if isinstance(leaf, torch.Tensor)}
        return result


class RefusingLostDerivatives(TorchFunctionMode):
    """A CPU trace shows only the parts of this operation. An NPU takes it whole."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") == "repeat_interleave" and args[0].requires_grad:
            raise AssertionError("repeat_interleave has no second derivative on an NPU")
        return func(*args, **(kwargs or {}))


def host_fallbacks(names):
    if not REGISTRY.exists():
        pytest.skip("torch_npu's list of kernels is not beside the checkout")
    lines = [line.split() for line in REGISTRY.read_text().splitlines() if line[:1] not in "#"]
    kernels = {name for name, *only_in in lines if only_in in ([], ["2.9.0"])}
    return {name for name in names - kernels - COMPOSITES if _delegates().get(name) not in kernels}


@functools.cache
def _delegates():
    """A structured operation runs wherever its `.out` form has a kernel."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {
        entry.partition("(")[0]: found[1]
        for entry in path.read_text().split("\n- func: ")
        if (found := re.search(r"^\s+structured_delegate: (\S+)", entry, re.MULTILINE))
    }
