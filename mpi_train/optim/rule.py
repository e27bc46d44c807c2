"""What the optimizer needs of an update rule, and how a rule's numbers reach the device."""

from abc import ABC, abstractmethod
from concurrent.futures import Executor

import torch
from torch import Tensor

from mpi_train.optim.flat import FlatGradient, StateTensors
from mpi_train.optim.whitening import Whitening

CAPACITY = 16  # of Scalars


class Scalars:
    """Set by name on the host. After `send`, read by name as tensors without dimensions.

    A captured graph would freeze a Python number, but reads a tensor anew at each launch.
    """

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


class Rule(ABC):
    """An update is `prepare` on the host, and then `load`, `absorb` and `step` on the device.

    Those three may be captured as a graph. So they must not wait for the device, and of Python's
    values that change, they may follow only `takes_covariances`.
    """

    def __init__(self, flat: FlatGradient, whitening: Whitening | None = None) -> None:
        self.flat, self.whitening = flat, whitening
        self.buffers = [flat.gradient]  # that an update uses up

    @abstractmethod
    def prepare(self, lr: float, updates: int) -> None:
        """Sets the rule's scalars."""

    def load(self, for_covariances: bool) -> Tensor:
        """Whitens the gradient, and returns the buffer that holds it."""
        return self.whitened()

    @abstractmethod
    def absorb(self, factor: Tensor) -> None:
        """Takes in the loaded gradient times `factor`."""

    @abstractmethod
    def step(self) -> Tensor:
        """What to subtract from the weights, in the flat gradient's buffer."""

    @abstractmethod
    def tensors(self) -> StateTensors:
        """Views of all that the rule remembers. Whoever writes to them calls `refresh` next."""

    def whitened(self) -> Tensor:
        """The flat gradient's buffer, mapped in place. The same map takes a step back."""
        return self.whitening.apply() if self.whitening else self.flat.gradient

    # The rest is for a rule that follows the gradients' principal axes.

    def takes_covariances(self, update: int) -> bool:
        return False

    def searches(self, update: int) -> bool:
        """Whether `absorb` waits for new axes from the host, and so cannot be captured."""
        return False

    def search_ahead(self, workers: Executor) -> None:
        """After an update, lets `workers` find the next axes beside the coming steps."""
        return

    def refresh(self) -> None:
        """Renews all that follows from `tensors`."""
        return
