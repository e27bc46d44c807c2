"""Parameters regrouped into stacks of equal matrices, so that one product serves a whole stack."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpi_train.model.m3gnet import is_matrix
from mpi_train.optim.flat import FlatParameters

ON_BASIS = ("edge_encoder", "radial_weight", "three_body_weight")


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

    def __init__(self, flat: FlatParameters) -> None:
        weights = flat.by_name(flat.weights)
        by_shape: dict[tuple[int, ...], list[str]] = {}
        for name in filter(is_matrix, weights):
            by_shape.setdefault(weights[name].shape[-2:], []).append(name)
        self.stacks, start = list[Stack](), 0
        for (rows, columns), names in by_shape.items():
            counts = {name: weights[name].numel() // (rows * columns) for name in names}
            end = start + rows * columns * sum(counts.values())
            self.stacks.append(Stack(slice(start, end), rows, columns, counts))
            start = end
        self.rest = slice(start, None)
        order = [name for stack in self.stacks for name in stack.counts]
        order += [name for name in weights if not is_matrix(name)]
        self._shapes = {name: weights[name].shape for name in order}

        self._flat, self.buffer = flat, torch.zeros_like(flat.weights)
        gradients, own = flat.by_name(flat.gradient), self.by_name(self.buffer)
        self._gradients = [gradients[name].flatten() for name in order]
        self._own = [own[name].flatten() for name in weights]

    def by_name(self, regrouped: Tensor) -> dict[str, Tensor]:
        parts = regrouped.split([shape.numel() for shape in self._shapes.values()])
        named = zip(self._shapes.items(), parts, strict=True)
        return {name: part.view(shape) for (name, shape), part in named}

    def gradient(self) -> Tensor:
        """Fills `buffer` with the gradient."""
        return torch.cat(self._gradients, out=self.buffer)

    def step(self) -> Tensor:
        """`buffer`, laid out like the weights."""
        return torch.cat(self._own, out=self._flat.gradient)


def relative_rates(weights: dict[str, Tensor]) -> Tensor:
    """[weights]. Layers that act on small basis values start large, and must move as much further.

    Their size is taken against that of a square layer which keeps the size of its input. It is
    measured on the weights that the run started from, so a continued run finds the same.
    """
    rates = [_rate(values) if name.endswith(ON_BASIS) else 1.0 for name, values in weights.items()]
    return torch.from_numpy(np.repeat(rates, [values.numel() for values in weights.values()]))


def _rate(matrices: Tensor) -> float:
    mean_square = np.square(matrices.cpu().numpy().astype(np.float64)).mean()
    return max(1.0, float(np.sqrt(mean_square * max(matrices.shape[-2:]))))
