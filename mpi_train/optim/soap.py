"""SOAP (Vyas et al., arXiv:2409.11321): Adam along the principal axes of each matrix's gradients.

A step is batched products and pointwise work, which any device has. The axes are found on the
host, at intervals that grow as the run settles. Libraries loop over tensors and factorise on the
device, which an NPU cannot.
"""

from concurrent.futures import Executor, Future

import torch
from torch import Tensor

from mpi_train.optim.flat import FlatGradient, StateTensors
from mpi_train.optim.scalars import Scalars
from mpi_train.optim.soap_settings import FIRST_UPDATES, SoapSettings
from mpi_train.optim.stacks import Regrouping, Stack
from mpi_train.optim.whitening import Whitening

# Updates that squares and covariances remember: a part of those so far, as early ones age quickly.
MEMORY_PART, SHORTEST_MEMORY, LONGEST_MEMORY = 0.1, 8, 100
EPSILON = 1e-12
TIE_BREAK = 1e-6  # of the mean variance


class Side:
    """The covariance of the rows of a stack's gradients, and its eigenvectors as columns."""

    def __init__(self, like: Tensor, whitening: Tensor | None) -> None:
        count, size, _ = like.shape
        self.covariance = like.new_zeros(count, size, size)
        self.axes = torch.eye(size).to(like).repeat(count, 1, 1)
        # The axes in the weights' own coordinates, so that one product both whitens and turns.
        self.maps = self.axes if whitening is None else torch.empty_like(self.axes)
        self._whitening = whitening
        self.search: Future[Tensor] | None = None  # for the axes of the present covariance

    def refresh_maps(self) -> None:
        if self._whitening is not None:
            torch.bmm(self._whitening, self.axes, out=self.maps)

    def absorb(self, gradient: Tensor, decay: Tensor) -> None:
        self.covariance.mul_(decay).baddbmm_(gradient, gradient.mT)

    def on_host(self) -> Tensor:
        """The covariance, made ready for a search."""
        covariance = self.covariance.to("cpu", copy=True)
        variances = covariance.diagonal(dim1=1, dim2=2)
        covariance /= variances.mean(dim=1).clamp(min=1e-30)[:, None, None]
        # Among equal eigenvalues, rounding would otherwise choose the axes.
        variances += torch.linspace(0, TIE_BREAK, variances.shape[1])
        return covariance

    def realign(self) -> Tensor:
        """Takes new axes. Returns [matrices, new axis, old axis], the cosines between them."""
        search, self.search = self.search, None
        axes = (search.result() if search else _eigenvectors(self.on_host())).to(self.axes.device)
        turn = torch.bmm(axes.mT, self.axes)
        self.axes.copy_(axes)
        self.refresh_maps()
        return turn


class Soap:
    """Both moments of a matrix are kept along its axes."""

    def __init__(
        self,
        flat: FlatGradient,
        scalars: Scalars,
        whitening: Whitening | None,
        settings: SoapSettings,
    ) -> None:
        self.flat, self.layout = flat, Regrouping(flat)
        self.scalars, self.whitening = scalars, whitening
        self.settings = settings
        self.mean, self.mean_square = (
            torch.zeros_like(flat.gradient),
            torch.zeros_like(flat.gradient),
        )
        self.parts = list[tuple[Stack, Side, Side]]()
        for number, stack in enumerate(self.layout.stacks):
            like = stack.of(self.layout.buffer)
            left, right = whitening.factors[number] if whitening else (None, None)
            self.parts.append((stack, Side(like, left), Side(like.mT, right)))
        self._has_fresh_maps = False

    def refresh_maps(self) -> None:
        """If the axes may have been restored. Never within a captured graph."""
        for side in () if self._has_fresh_maps else self._sides:
            side.refresh_maps()
        self._has_fresh_maps = True

    def prepare(self, lr: float, updates: int) -> None:
        self.refresh_maps()
        memory = min(max(MEMORY_PART * updates, SHORTEST_MEMORY), LONGEST_MEMORY)
        momentum, scalars = self.settings.momentum, self.scalars
        scalars["covariance_decay"] = (1 - 1 / memory) ** self.settings.covariance_interval_at(
            updates
        )
        scalars["square_memory"] = min(memory, updates)
        scalars["square_decay"] = 1 - 1 / min(memory, updates)
        scalars["soap_lr"] = lr * momentum / (1 - momentum ** (updates + 1))

    def load(self, for_covariances: bool) -> Tensor:
        """Before `absorb`. The whitened gradient, along the axes unless the covariances need it."""
        buffer = self.layout.gradient()
        if not for_covariances:
            for stack, left, right in self.parts:
                _multiply(left.maps.mT, stack.of(buffer), right.maps)
            self._whiten_the_rest()
        elif self.whitening:
            self.whitening.apply_to(buffer)
        return buffer

    def absorb(self, factor: Tensor) -> None:
        self.layout.buffer.mul_(factor)

    def update_covariances(self) -> None:
        """After `absorb`, and before `turn`."""
        for stack, left, right in self.parts:
            gradient = stack.of(self.layout.buffer)
            left.absorb(gradient, self.scalars["covariance_decay"])
            right.absorb(gradient.mT, self.scalars["covariance_decay"])

    def search_ahead(self, updates: int, worker: Executor) -> None:
        """After an update. If the covariances are now those of the next search, it can begin."""
        settings = self.settings
        is_final = updates >= FIRST_UPDATES and settings.takes_covariances(updates)
        if is_final and settings.searches(updates + settings.covariance_interval):
            for side in self._sides:
                side.search = worker.submit(_eigenvectors, side.on_host())

    @property
    def _sides(self) -> list[Side]:
        return [side for _, *sides in self.parts for side in sides]

    def realign(self) -> None:
        """Waits for the search on the host, or makes it now. The result is the same."""
        for stack, left, right in self.parts:
            self._carry_moments(stack, left.realign(), right.realign())

    def turn(self) -> None:
        """A gradient that was loaded for the covariances, to the axes."""
        for stack, left, right in self.parts:
            _multiply(left.axes.mT, stack.of(self.layout.buffer), right.axes)

    def step(self) -> Tensor:
        buffer = self.layout.buffer
        spread = self._spread(buffer)
        momentum = self.settings.momentum
        self.mean.mul_(momentum).add_(buffer.mul_(1 - momentum))
        looking_ahead = buffer.div_(momentum).add_(self.mean)  # the next mean, over momentum
        looking_ahead.div_(spread).mul_(self.scalars["soap_lr"])
        for stack, left, right in self.parts:
            _multiply(left.maps, stack.of(buffer), right.maps.mT)
        self._whiten_the_rest()
        return self.layout.step()

    def _whiten_the_rest(self) -> None:
        if self.whitening:
            self.layout.buffer[self.layout.rest].mul_(self.whitening.scale)

    def _spread(self, gradient: Tensor) -> Tensor:
        """Takes in the turned gradient. Returns its root mean square, in the flat gradient."""
        memory, decay = self.scalars["square_memory"], self.scalars["square_decay"]
        spread = torch.mul(gradient, gradient, out=self.flat.gradient).div_(memory)
        torch.sqrt(self.mean_square.mul_(decay).add_(spread), out=spread)
        for stack in self.layout.stacks:
            own = stack.of(spread)
            own.add_(own.mean(dim=(1, 2), keepdim=True).mul_(self.settings.damping))
        return spread.add_(EPSILON)

    def _carry_moments(self, stack: Stack, left: Tensor, right: Tensor) -> None:
        """To the new axes. Mean squares mix by the squared cosines, as independent variances do."""
        _multiply(left, stack.of(self.mean), right.mT)
        _multiply(left * left, stack.of(self.mean_square), (right * right).mT)

    def tensors(self) -> StateTensors:
        self._has_fresh_maps = False  # the caller may restore other axes
        for side in self._sides:
            side.search = None
        moments = {"mean": self.mean, "mean_square": self.mean_square}
        kinds = {kind: self.layout.by_name(values) for kind, values in moments.items()}
        for stack, *sides in self.parts:
            for name, side in zip(("left", "right"), sides, strict=True):
                kinds.setdefault(f"{name}_covariance", {}).update(stack.by_name(side.covariance))
                kinds.setdefault(f"{name}_axes", {}).update(stack.by_name(side.axes))
        return kinds


def _multiply(left: Tensor, matrices: Tensor, right: Tensor) -> None:
    torch.bmm(torch.bmm(left, matrices), right, out=matrices)


def _eigenvectors(matrices: Tensor) -> Tensor:
    # LAPACK's rounding follows the number of threads, which would set ranks' axes apart.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return torch.linalg.eigh(matrices).eigenvectors
    except torch.linalg.LinAlgError:  # LAPACK now and then fails to converge in single precision
        return torch.linalg.eigh(matrices.double().nan_to_num()).eigenvectors.to(matrices.dtype)
    finally:
        torch.set_num_threads(threads)
