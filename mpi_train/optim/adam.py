"""Adam on a flat buffer.

Each operation rounds once, as IEEE 754 prescribes, so processors of different kinds arrive at the
same bits. Fused ones, such as `lerp` and `addcdiv`, would not. `torch.optim` also takes seconds to
import, and its fused Adam leaves the NPU under torch_npu 2.9.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mpi_train.optim.flat import FlatParameters, StateTensors

BETAS = (0.9, 0.999)
EPSILON = 1e-7  # MatterSim's


class Moments:
    """Running means of a gradient and of its square."""

    def __init__(self, like: Tensor, betas: tuple[float, float], epsilon: float) -> None:
        self.betas, self.epsilon = betas, epsilon
        self.mean, self.mean_square = torch.zeros_like(like), torch.zeros_like(like)

    def absorb(self, gradient: Tensor, factor: Tensor | float) -> Tensor:
        """Takes in `gradient` times `factor`. Returns the root mean square, in its buffer."""
        first, second = self.betas
        self.mean.mul_(first).add_(gradient.mul_(factor * (1 - first)))
        gradient.mul_(gradient).mul_((1 - second) / (1 - first) ** 2)
        return _square_root(self.mean_square.mul_(second).add_(gradient), out=gradient)

    def step(self, spread: Tensor, lr: float, updates: int) -> Tensor:
        """In the buffer of `spread`, which `absorb` returned."""
        first, second = self.betas
        correction = math.sqrt(1 - second**updates)
        torch.div(self.mean, spread.add_(self.epsilon * correction), out=spread)
        return spread.mul_(lr * correction / (1 - first**updates))


class Adam:
    def __init__(self, flat: FlatParameters) -> None:
        self.flat = flat
        self.moments = Moments(flat.weights, BETAS, EPSILON)

    def step(self, factor: Tensor | float, lr: float, updates: int) -> Tensor:
        return self.moments.step(self.moments.absorb(self.flat.gradient, factor), lr, updates)

    def tensors(self) -> StateTensors:
        moments = {"mean": self.moments.mean, "mean_square": self.moments.mean_square}
        return {kind: self.flat.by_name(values) for kind, values in moments.items()}


def _square_root(values: Tensor, out: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return torch.sqrt(values, out=out)
    np.sqrt(values.numpy(), out=out.numpy())  # torch may use MKL's, whose last bit varies by CPU
    return out
