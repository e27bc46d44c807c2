"""Parameters regrouped into stacks of equal matrices, so that one product serves a whole stack."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpi_train.optim.flat import FlatGradient, FlatParameters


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
