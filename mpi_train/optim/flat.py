"""All trained parameters in one buffer, so that exchange, clipping and updates are a few calls.

Regrouped into stacks of equal matrices, they take one product for each stack.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpi_train.model.potential import Role, Trainable

StateTensors = dict[str, dict[str, Tensor]]  # by what the tensors are, and then by parameter name


class FlatGradient:
    """One buffer for the gradients of some parameters, in which an update then leaves its step."""

    def __init__(self, shapes: dict[str, torch.Size], roles: dict[str, Role], like: Tensor) -> None:
        self.shapes, self.roles = shapes, roles
        self.gradient = like.new_zeros(sum(shape.numel() for shape in shapes.values()))

    def only(self, names: Iterable[str]) -> "FlatGradient":
        """A new buffer, for these parameters in this order."""
        return FlatGradient({name: self.shapes[name] for name in names}, self.roles, self.gradient)

    def is_matrix(self, name: str) -> bool:
        return self.roles[name].is_matrix

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of any tensor that is laid out like `gradient`."""
        return {name: flat[span].view(self.shapes[name]) for name, span in self.spans().items()}

    def spans(self) -> dict[str, slice]:
        bounds = accumulate((shape.numel() for shape in self.shapes.values()), initial=0)
        return {
            name: slice(*pair) for name, pair in zip(self.shapes, pairwise(bounds), strict=True)
        }

    def joined(self, by_name: dict[str, Tensor]) -> Tensor:
        return torch.cat([by_name[name].flatten() for name in self.shapes])


class FlatParameters(FlatGradient):
    """Makes each trained parameter, and its gradient, a view of `weights` and of `gradient`."""

    def __init__(self, model: Trainable) -> None:
        self._trained = {
            name: part for name, part in model.named_parameters() if part.requires_grad
        }
        self.weights = torch.cat([part.detach().flatten() for part in self._trained.values()])
        shapes = {name: part.shape for name, part in self._trained.items()}
        super().__init__(shapes, model.roles(), self.weights)
        weights, gradients = self.by_name(self.weights), self.by_name(self.gradient)
        for name, parameter in self._trained.items():
            parameter.data, parameter.grad = weights[name], gradients[name]

        # A bucket is a block's parameters. The last block's come first, as in a backward pass.
        blocks = groupby(self._trained, lambda name: self.roles[name].block)
        self._members = [[self._trained[name] for name in names] for _, names in blocks][::-1]
        self.buckets, end = list[slice](), len(self.weights)
        for members in self._members:
            start = end - sum(parameter.numel() for parameter in members)
            self.buckets.append(slice(start, end))
            end = start

    @contextlib.contextmanager
    def replaced_by(self, weights: Tensor) -> Iterator[None]:
        own = self.weights.clone()
        self.weights.copy_(weights)
        try:
            yield
        finally:
            self.weights.copy_(own)

    @contextlib.contextmanager
    def announcing_buckets(self, listener: Callable[[int], None] | None) -> Iterator[None]:
        """During a backward pass, tells `listener` how many of `buckets` have their gradients."""
        awaited = [len(members) for members in self._members]

        def arrived(bucket: int, parameter: Tensor) -> None:
            awaited[bucket] -= 1
            if listener is not None and not awaited[bucket]:
                listener(next((n for n, count in enumerate(awaited) if count), len(awaited)))

        with contextlib.ExitStack() as hooks:
            for bucket, members in enumerate(self._members if listener else []):
                for parameter in members:
                    hook = parameter.register_post_accumulate_grad_hook(partial(arrived, bucket))
                    hooks.callback(hook.remove)
            yield


class Stack(NamedTuple):
    span: slice  # of a regrouped buffer
    rows: int
    columns: int
    counts: dict[str, int]  # matrices, by parameter

    def of(self, regrouped: Tensor) -> Tensor:
        """[matrices, rows, columns], as a view."""
        return regrouped[self.span].view(-1, self.rows, self.columns)

    def by_name(self, stacked: Tensor) -> dict[str, Tensor]:
        """Views of any tensor with a row for each matrix."""
        return dict(zip(self.counts, stacked.split(list(self.counts.values())), strict=True))


class Regrouping:
    """A regrouped buffer holds the stacks, and then the `rest`: biases and per-element tables."""

    def __init__(self, flat: FlatGradient) -> None:
        weights = flat.by_name(flat.gradient)
        by_shape: dict[tuple[int, ...], list[str]] = {}
        for name in filter(flat.is_matrix, weights):
            by_shape.setdefault(weights[name].shape[-2:], []).append(name)
        self.stacks, start = list[Stack](), 0
        for (rows, columns), names in by_shape.items():
            counts = {name: weights[name].numel() // (rows * columns) for name in names}
            end = start + rows * columns * sum(counts.values())
            self.stacks.append(Stack(slice(start, end), rows, columns, counts))
            start = end
        self.rest = slice(start, None)
        order = [name for stack in self.stacks for name in stack.counts]
        order += [name for name in weights if not flat.is_matrix(name)]
        regrouped = flat.only(order)
        self._flat, self.buffer, self.by_name = flat, regrouped.gradient, regrouped.by_name
        own = self.by_name(self.buffer)
        self._gradients = [weights[name].flatten() for name in order]
        self._own = [own[name].flatten() for name in weights]

    def gradient(self) -> Tensor:
        """Fills `buffer` with the gradient."""
        return concatenate(self._gradients, out=self.buffer)

    def step(self) -> Tensor:
        """`buffer`, laid out like the flat gradient."""
        return concatenate(self._own, out=self._flat.gradient)


def concatenate(parts: list[Tensor], out: Tensor) -> Tensor:
    """There are no parts on a rank that owns no parameter."""
    return torch.cat(parts, out=out) if parts else out


def relative_rates(flat: FlatParameters) -> Tensor:
    """[weights]. Layers that act on small basis values start large, and must move as much further.

    Their size is taken against that of a square layer which keeps the size of its input. It is
    measured on the weights that the run started from, so a continued run finds the same.
    """
    weights = flat.by_name(flat.weights)
    rates = [_rate(own) if flat.roles[name].reads_basis else 1.0 for name, own in weights.items()]
    return torch.from_numpy(np.repeat(rates, [values.numel() for values in weights.values()]))


def _rate(matrices: Tensor) -> float:
    mean_square = np.square(matrices.cpu().numpy().astype(np.float64)).mean()
    return max(1.0, float(np.sqrt(mean_square * max(matrices.shape[-2:]))))
