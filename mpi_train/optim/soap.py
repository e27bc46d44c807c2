"""SOAP (Vyas et al., arXiv:2409.11321): Adam along the principal axes of each matrix's gradients.

A step is batched products and pointwise work, which any device has. The axes are found on the
host, at intervals that grow as the run settles. Libraries loop over tensors and factorise on the
device, which an NPU cannot.
"""

from concurrent.futures import Executor, Future
from typing import NamedTuple

import torch
from torch import Tensor

from mpi_train.optim.flat import FlatGradient, Regrouping, Stack, StateTensors
from mpi_train.optim.rule import Rule, Scalars
from mpi_train.optim.whitening import Whitening

# Updates that squares and covariances remember: a part of those so far, as early ones age quickly.
MEMORY_PART, SHORTEST_MEMORY, LONGEST_MEMORY = 0.1, 8, 100
EPSILON = 1e-12
TIE_BREAK = 1e-6  # of the mean variance
SEARCH_LEAD = 4  # updates from the last gradient that a search takes to the use of its axes
MATRICES_A_TASK = 4  # so that the workers of a search end together
FIRST_UPDATES = 16  # in which every gradient counts, and a search takes the latest one too


class SoapSettings(NamedTuple):
    momentum: float = 0.9  # Nesterov's
    # Of a matrix's mean spread. Along axes that no gradient has, Adam would magnify rounding.
    damping: float = 1e-3
    covariance_interval: int = 4  # updates; one small batch's gradient in four is as good as all
    search_interval: int = 32  # updates, at most; a power of 2, and a multiple of the former
    pull: float = 0.0  # times the learning rate: the part of the way to the start, per update


class Side:
    """The covariance of the rows of a stack's gradients, and its eigenvectors as columns."""

    def __init__(self, like: Tensor, whitening: Tensor | None) -> None:
        count, size, _ = like.shape
        self.covariance = like.new_zeros(count, size, size)
        self.axes = torch.eye(size).to(like).repeat(count, 1, 1)
        # The axes in the weights' own coordinates, so that one product both whitens and turns.
        self.maps = self.axes if whitening is None else torch.empty_like(self.axes)
        self._whitening = whitening
        self.search: list[Future[Tensor]] = []  # for the axes of the present covariance

    def refresh_maps(self) -> None:
        if self._whitening is not None:
            torch.bmm(self._whitening, self.axes, out=self.maps)

    def absorb(self, gradient: Tensor, decay: Tensor) -> None:
        self.covariance.mul_(decay).baddbmm_(gradient, gradient.mT)

    def begin_search(self, workers: Executor) -> None:
        """Each matrix is factorised alone, so the number of workers changes no bit."""
        parts = self.covariance.to("cpu", copy=True).split(MATRICES_A_TASK)
        self.search = [workers.submit(_axes_of, part) for part in parts]

    def realign(self) -> Tensor:
        """Takes new axes. Returns [matrices, new axis, old axis], the cosines between them."""
        search, self.search = self.search, []
        if search:
            axes = torch.cat([part.result().to(self.axes.device) for part in search])
        else:
            axes = _axes_of(self.covariance.to("cpu", copy=True)).to(self.axes.device)
        turn = torch.bmm(axes.mT, self.axes)
        self.axes.copy_(axes)
        self.refresh_maps()
        return turn


class Soap(Rule):
    """Both moments of a matrix are kept along its axes."""

    def __init__(
        self,
        flat: FlatGradient,
        scalars: Scalars,
        whitening: Whitening | None,
        settings: SoapSettings,
    ) -> None:
        super().__init__(flat, whitening)
        self.layout, self.scalars, self.settings = Regrouping(flat), scalars, settings
        self.buffers.append(self.layout.buffer)
        self.mean = torch.zeros_like(flat.gradient)
        self.mean_square = torch.zeros_like(flat.gradient)
        self.parts = list[tuple[Stack, Side, Side]]()
        for number, stack in enumerate(self.layout.stacks):
            like = stack.of(self.layout.buffer)
            left, right = whitening.factors[number] if whitening else (None, None)
            self.parts.append((stack, Side(like, left), Side(like.mT, right)))
        has_room = settings.search_interval > SEARCH_LEAD
        self._lead = SEARCH_LEAD if has_room else settings.covariance_interval
        self._workers: Executor | None = None  # for searches
        self._update = 0  # the number of the one under way
        self.refresh()

    def refresh(self) -> None:
        for side in self._sides:
            side.search = []
            side.refresh_maps()

    def takes_covariances(self, update: int) -> bool:
        """Not shortly before a search, so that a card's host can make it meanwhile."""
        is_too_late = any(self.searches(update + ahead) for ahead in range(1, self._lead))
        is_due = update % self._covariance_interval(update) == 0
        return is_due and (update <= FIRST_UPDATES or self.searches(update) or not is_too_late)

    def _covariance_interval(self, update: int) -> int:
        return self.settings.covariance_interval if update > FIRST_UPDATES else 1

    def searches(self, update: int) -> bool:
        """At 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, until the interval is the longest."""
        interval = 1 << max(update.bit_length() - 2, 0)
        return update % min(interval, self.settings.search_interval) == 0

    def prepare(self, lr: float, updates: int) -> None:
        self._update = updates
        memory = min(max(MEMORY_PART * updates, SHORTEST_MEMORY), LONGEST_MEMORY)
        momentum, scalars = self.settings.momentum, self.scalars
        scalars["covariance_decay"] = (1 - 1 / memory) ** self._covariance_interval(updates)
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
        if not self.takes_covariances(self._update):
            return
        searches, is_early = self.searches(self._update), self._update <= FIRST_UPDATES
        if searches and not is_early:
            self.realign()
        self._update_covariances()
        if searches and is_early:
            self.realign()
        for stack, left, right in self.parts:  # as `load` does in the other updates
            _multiply(left.axes.mT, stack.of(self.layout.buffer), right.axes)

    def _update_covariances(self) -> None:
        for stack, left, right in self.parts:
            gradient = stack.of(self.layout.buffer)
            left.absorb(gradient, self.scalars["covariance_decay"])
            right.absorb(gradient.mT, self.scalars["covariance_decay"])

    def search_ahead(self, workers: Executor) -> None:
        """After an update. If the covariances are now those of the next search, it can begin."""
        updates, self._workers = self._update, workers
        is_final = updates >= FIRST_UPDATES and self.takes_covariances(updates)
        if is_final and self.searches(updates + self._lead):
            for side in self._sides:
                side.begin_search(workers)

    @property
    def _sides(self) -> list[Side]:
        return [side for _, *sides in self.parts for side in sides]

    def realign(self) -> None:
        """Waits for the search on the host, or makes it now. The result is the same."""
        for side in self._sides:
            if self._workers and not side.search:
                side.begin_search(self._workers)
        for stack, left, right in self.parts:
            self._carry_moments(stack, left.realign(), right.realign())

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
        moments = {"mean": self.mean, "mean_square": self.mean_square}
        kinds = {kind: self.layout.by_name(values) for kind, values in moments.items()}
        for stack, *sides in self.parts:
            for name, side in zip(("left", "right"), sides, strict=True):
                kinds.setdefault(f"{name}_covariance", {}).update(stack.by_name(side.covariance))
                kinds.setdefault(f"{name}_axes", {}).update(stack.by_name(side.axes))
        return kinds


def _multiply(left: Tensor, matrices: Tensor, right: Tensor) -> None:
    torch.bmm(torch.bmm(left, matrices), right, out=matrices)


def _axes_of(covariances: Tensor) -> Tensor:
    """It changes `covariances`."""
    variances = covariances.diagonal(dim1=1, dim2=2)
    covariances /= variances.mean(dim=1).clamp(min=1e-30)[:, None, None]
    # Among equal eigenvalues, rounding would otherwise choose the axes.
    variances += torch.linspace(0, TIE_BREAK, variances.shape[1])
    return _eigenvectors(covariances)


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
