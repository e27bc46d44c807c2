"""Counting what torch dispatches. On a card each operation is a launch, whatever its size."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

UNMARKED_VIEWS = {"_unsafe_view", "lift_fresh"}
# Their result, or its size, is needed on the host.
WAIT_FOR_DEVICE = {
    "_local_scalar_dense",
    "equal",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
}


class OperationCounter(TorchDispatchMode):
    """On a CPU, it counts the waits that the same code would cause on a card, copies aside."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = 0  # views aside
        self.synchronisations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if is_launched(func):
            self.operations += 1
            self.synchronisations += _waits_for_device(name, args, kwargs or {}, result)
        return result


def is_launched(operation: Any) -> bool:
    is_view = operation.is_view or operation.overloadpacket.__name__ in UNMARKED_VIEWS
    return operation.namespace in ("aten", "mpi_train") and not is_view


def _waits_for_device(name: str, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name in ("index", "index_put", "index_put_"):
        return any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        return bool(result.is_cpu and isinstance(source, Tensor) and not source.is_cpu)
    return name in WAIT_FOR_DEVICE
