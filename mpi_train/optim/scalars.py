"""Numbers that change from update to update, in one tensor on the device.

A captured graph would freeze a Python number, but reads a tensor anew at each launch.
"""

import torch
from torch import Tensor

CAPACITY = 16


class Scalars:
    """Set by name on the host. After `send`, read by name as tensors without dimensions."""

    def __init__(self, like: Tensor) -> None:
        self._on_device = like.new_zeros(CAPACITY)
        self._views = self._on_device.unbind()
        self._values = [0.0] * CAPACITY
        self._slots: dict[str, int] = {}

    def __setitem__(self, name: str, value: float) -> None:
        self._values[self._slots.setdefault(name, len(self._slots))] = value

    def __getitem__(self, name: str) -> Tensor:
        return self._views[self._slots[name]]

    def send(self) -> None:
        values = torch.tensor(self._values, dtype=self._on_device.dtype)
        if self._on_device.device.type in ("cuda", "npu"):
            values = values.pin_memory()  # or the copy would wait for the device
        self._on_device.copy_(values, non_blocking=True)
