"""A device that is not the CPU, on a machine that has only that.

Its tensors are torch's meta tensors, whose values are kept aside in host memory. Like a real
card's, they cannot be mixed with host tensors, and neither NumPy nor MPI can read them. It adds in
a shuffled order.
"""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from mpi_train.devices.device import Device
from tests.devices.summing import Shuffler

META, CPU = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.bmm, aten.addmm)
QUEUE_ERROR = (
    "The Inner error is reported as above. The process exits for this inner error, and the "
    "current working operator name is aclnnMatmul.\ndriver error:out of memory"
)


class StandIn(Device):
    kind = "npu"
    has_float64 = False

    def __init__(self):
        self.torch_device = META

    def multiplies_natively(self, dtype):
        return True

    def free_memory(self):
        return 1 << 30


class StandInMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.values = weakref.WeakKeyDictionary()  # by meta storage
        self.shuffler = Shuffler()
        self.reads_by_host = 0
        self.rounds_products = False  # to ten bits, as TF32 and the first Ascend chips do
        self.queue_fails = False  # at the next product, and only once, as torch_npu's does

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        target = kwargs.get("device")
        if operation.is_view or not (target == META or any(part.is_meta for part in tensors)):
            return operation(*args, **kwargs)
        if operation is aten._unsafe_view.default:
            return operation(*args, **kwargs)
        has_host_tensor = any(not part.is_meta and part.dim() for part in tensors)
        if has_host_tensor and operation not in (aten.copy_.default, aten._to_copy.default):
            raise RuntimeError(f"{operation} mixes tensors of the host and of the device")
        self._refuse_as_ascend(operation.overloadpacket, args)
        self.reads_by_host += (
            target == CPU
            or operation is aten._local_scalar_dense.default
            or (operation is aten.copy_.default and not args[0].is_meta)
        )

        originals = {}

        def to_host(leaf):
            if isinstance(leaf, torch.Tensor):
                shadow = self._shadow(leaf) if leaf.is_meta else leaf
                originals[id(shadow)] = leaf
                return shadow
            return CPU if isinstance(leaf, torch.device) else leaf

        def to_device(leaf):
            if not isinstance(leaf, torch.Tensor) or target == CPU:
                return leaf
            if id(leaf) in originals:
                return originals[id(leaf)]
            if leaf.dtype == torch.float64:
                raise RuntimeError(f"{operation} puts float64 on the device")
            made = torch.empty_strided(leaf.shape, leaf.stride(), dtype=leaf.dtype, device=META)
            self.values[made.untyped_storage()] = (leaf.untyped_storage(), leaf.storage_offset())
            return made

        host_args, host_kwargs = tree_map(to_host, (args, kwargs))
        if self.rounds_products and operation.overloadpacket in PRODUCTS:
            host_args = [operand.half().to(operand.dtype) for operand in host_args]
        return tree_map(to_device, self.shuffler(operation, host_args, host_kwargs))

    def _refuse_as_ascend(self, operation, args):
        if operation in (aten.baddbmm, aten.baddbmm_) and args[0].numel() and not args[1].numel():
            raise RuntimeError("call aclnnBaddbmm failed: ACLNN_ERR_PARAM_INVALID")
        if self.queue_fails and operation in PRODUCTS:
            self.queue_fails = False
            raise torch.OutOfMemoryError(QUEUE_ERROR)

    def _shadow(self, tensor):
        storage, offset = self.values[tensor.untyped_storage()]
        shadow = torch.empty(0, dtype=tensor.dtype)
        return shadow.set_(storage, offset + tensor.storage_offset(), tensor.shape, tensor.stride())


@contextlib.contextmanager
def stand_in_device():
    """Within it, every job gets the stand-in, whatever --device says."""
    with (
        mock.patch("mpi_train.devices.select._open", lambda *_: StandIn()),
        StandInMemory() as memory,
    ):
        yield memory
