"""A card's atomic additions come in any order, which differs from run to run."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class Shuffler:
    """Runs an operation on host tensors. `index_add` gets its rows in a new order each time."""

    def __init__(self):
        self.random = np.random.default_rng(0)  # so that a failure can be repeated

    def __call__(self, operation, args, kwargs):
        if operation.overloadpacket in (aten.index_add, aten.index_add_):
            base, axis, index, rows = args
            order = torch.from_numpy(self.random.permutation(len(index)))
            args = base, axis, index[order], rows.index_select(axis, order)
        return operation(*args, **kwargs)


class ShuffledSums(TorchDispatchMode):
    """For a card whose tensors are on the CPU."""

    def __init__(self):
        super().__init__()
        self.shuffler = Shuffler()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return self.shuffler(operation, args, kwargs or {})
