"""What the optimizer needs of an update rule."""

from abc import ABC, abstractmethod
from concurrent.futures import Executor

from torch import Tensor

from mpi_train.optim.flat import FlatGradient, StateTensors
from mpi_train.optim.whitening import Whitening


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

    def search_ahead(self, updates: int, worker: Executor) -> None:
        """After an update, lets `worker` find the next axes beside the coming steps."""
        return

    def refresh(self) -> None:
        """Renews all that follows from `tensors`."""
        return
