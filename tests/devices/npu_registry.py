"""The operators that our step may use on an NPU, and a check of that list against torch_npu.

python -m tests.devices.npu_registry FOLDER, where FOLDER holds torch_npu. `.ci/oldest_torch` runs
this on the wheel of 2.7.1, and the list holds for 2.9.0 too.
"""

import functools
import re
import sys
from pathlib import Path

import torch
import torchgen
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The wheel's table gives each of these an aclnn kernel ("op_api"), which a graph can hold.
# An operator with only the older kind ("acl_op") cannot be captured, and one that is not in the
# table runs on the host.
TABLE = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
ACLNN = """
    abs acos add.Scalar add.Tensor add_.Tensor addcmul_ addmm addmm.out addmm_ arange
    arange.start_step argmax baddbmm baddbmm_ bmm bmm.out cat cat.out clamp clone constant_pad_nd
    copy_ cos cumsum div.Scalar div.Tensor div.Tensor_mode div.out div_.Tensor eq.Tensor exp
    fill_.Scalar fill_.Tensor gather ge.Scalar index_add index_add_ index_select le.Scalar
    lerp_.Tensor linalg_vector_norm logical_and_ lt.Tensor mean.dim mm mm.out mul.Scalar mul.Tensor
    mul.out mul_.Tensor neg ones_like pow.Tensor_Scalar reciprocal relu rsub.Scalar
    searchsorted.Tensor sigmoid sigmoid_backward silu silu_backward sin sin_ smooth_l1_loss
    smooth_l1_loss_backward sqrt sqrt.out stack sub.Tensor sub_.Tensor sum sum.dim_IntList tanh
    tanh_backward threshold_backward where.self zero_ zeros_like
"""
# These only allocate, or PyTorch builds them from the others. Views need no kernel at all.
COMPOSITES = {
    "_to_copy",  # empty, copy_
    "_unsafe_view",
    "empty.memory_format",
    "empty_like",
    "new_empty",  # empty
    "new_ones",  # empty, fill_
    "new_zeros",  # empty, zero_
    "scalar_tensor",  # empty, fill_
    "select_backward",  # zeros, copy_
    "slice_backward",  # zeros, copy_
}
CAPTURABLE = {*ACLNN.split(), *COMPOSITES}


class Trace(TorchDispatchMode):
    def __init__(self, only_on=None):
        super().__init__()
        self.only_on = only_on  # a type of device
        self.names = set()  # as the registry writes them, views aside
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs, result))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if self.only_on in (None, *(tensor.device.type for tensor in tensors)):
            self.dtypes |= {tensor.dtype for tensor in tensors}
            if not func.is_view:
                self.names.add(func.name().removeprefix("aten::"))
        return result


class RefusingLostDerivatives(TorchFunctionMode):
    """A CPU trace shows only the parts of this operation. An NPU takes it whole."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") == "repeat_interleave" and args[0].requires_grad:
            raise AssertionError("repeat_interleave has no second derivative on an NPU")
        return func(*args, **(kwargs or {}))


def without_aclnn_kernel(names, table):
    """`table` is the text of TABLE."""
    entries = re.split(r"^- ", table.partition("\nsupported:\n")[2], flags=re.MULTILINE)
    kernels = {
        found[1]
        for entry in entries
        if re.search(r"impl_ns:.*op_api|op_api: true", entry)
        and (found := re.search(r"func: ([\w.]+)", entry))
    }
    return {name for name in set(names) - kernels if _delegates().get(name) not in kernels}


@functools.cache
def _delegates():
    """A structured operation runs wherever its `.out` form has a kernel."""
    path = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {
        entry.partition("(")[0]: found[1]
        for entry in path.read_text().split("\n- func: ")
        if (found := re.search(r"^\s+structured_delegate: (\S+)", entry, re.MULTILINE))
    }


if __name__ == "__main__":
    table = Path(sys.argv[1], TABLE).read_text()
    if len(without_aclnn_kernel(["huber_loss", "_linalg_det", "mm"], table)) != 2:
        sys.exit(f"{TABLE} is not laid out as expected")
    if missing := without_aclnn_kernel(ACLNN.split(), table):
        sys.exit(f"torch_npu has no aclnn kernel for {', '.join(sorted(missing))}")
