"""Adam on a flat buffer.

Each operation rounds once, as IEEE 754 prescribes, so processors of different kinds arrive at the
same bits. Fused ones, such as `lerp` and `addcdiv`, would not. `torch.optim` also takes seconds to
import, and its fused Adam leaves the NPU under torch_npu 2.9.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mpi_train.optim.flat import FlatGradient, StateTensors
from mpi_train.optim.rule import Rule, Scalars
from mpi_train.optim.whitening import Whitening

BETAS = (0.9, 0.999)
EPSILON = 1e-7  # MatterSim's


class Moments:
    """Running means of a gradient and of its square."""

    def __init__(self, like: Tensor, scalars: Scalars) -> None:
        self.scalars = scalars
        self.mean, self.mean_square = torch.zeros_like(like), torch.zeros_like(like)

    def prepare(self, lr: float, updates: int) -> None:
        first, second = BETAS
        correction = math.sqrt(1 - second**updates)
        self.scalars["adam_epsilon"] = EPSILON * correction
        self.scalars["adam_lr"] = lr * correction / (1 - first**updates)

    def absorb(self, gradient: Tensor, factor: Tensor | float) -> None:
        """Takes in `gradient` times `factor`, and uses up its buffer."""
        first, second = BETAS
        self.mean.mul_(first).add_(gradient.mul_(factor * (1 - first)))
        gradient.mul_(gradient).mul_((1 - second) / (1 - first) ** 2)
        self.mean_square.mul_(second).add_(gradient)

    def step(self, out: Tensor) -> Tensor:
        spread = _square_root(self.mean_square, out).add_(self.scalars["adam_epsilon"])
        return torch.div(self.mean, spread, out=out).mul_(self.scalars["adam_lr"])


class Adam(Rule):
    def __init__(self, flat: FlatGradient, scalars: Scalars, whitening: Whitening | None) -> None:
        super().__init__(flat, whitening)
        self.moments = Moments(flat.gradient, scalars)

    def prepare(self, lr: float, updates: int) -> None:
        self.moments.prepare(lr, updates)

    def absorb(self, factor: Tensor) -> None:
        self.moments.absorb(self.flat.gradient, factor)

    def step(self) -> Tensor:
        self.moments.step(out=self.flat.gradient)
        return self.whitened()

    def tensors(self) -> StateTensors:
        moments = {"mean": self.moments.mean, "mean_square": self.moments.mean_square}
        return {kind: self.flat.by_name(values) for kind, values in moments.items()}


def _square_root(values: Tensor, out: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return torch.sqrt(values, out=out)
    np.sqrt(values.numpy(), out=out.numpy())  # torch may use MKL's, whose last bit varies by CPU
    return out
