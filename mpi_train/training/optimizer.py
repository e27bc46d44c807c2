"""Clipping, Adam and weight averaging on flat buffers.

The weights are updated by operations that each round once, as IEEE 754 prescribes, so processors
of different kinds arrive at the same bits. Fused ones, such as `lerp` and `addcdiv`, would not.
`torch.optim` also takes seconds to import, and its fused Adam leaves the NPU under torch_npu 2.9.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mpi_train.training.flat import FlatParameters

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-7  # MatterSim's


class Optimizer:
    """Adam on the clipped gradient, and an exponential moving average of the weights."""

    def __init__(self, flat: FlatParameters, max_gradient_norm: float, ema_decay: float) -> None:
        self.flat = flat
        self.max_gradient_norm = max_gradient_norm
        self.ema_decay = ema_decay
        self.updates = 0
        self.mean = torch.zeros_like(flat.weights)
        self.mean_square = torch.zeros_like(flat.weights)
        self.averaged_weights = flat.weights.clone()

    def tensors(self) -> dict[str, Tensor]:
        """With `updates`, all that the next update depends on."""
        return {
            "weights": self.flat.weights,
            "averaged_weights": self.averaged_weights,
            "mean": self.mean,
            "mean_square": self.mean_square,
        }

    def update(self, lr: float, loss_scale: float = 1.0, norm: float | None = None) -> None:
        """The gradient, and its `norm` if the host knows it, carry the factor `loss_scale`.

        The gradient's buffer is used up.
        """
        weights, gradient = self.flat.weights, self.flat.gradient
        self.updates += 1
        first, second = ADAM_BETAS
        gradient.mul_(self._clipping(loss_scale, norm) * ((1 - first) / loss_scale))
        self.mean.mul_(first).add_(gradient)
        gradient.mul_(gradient).mul_((1 - second) / (1 - first) ** 2)
        self.mean_square.mul_(second).add_(gradient)

        correction = math.sqrt(1 - second**self.updates)
        spread = _square_root(self.mean_square, out=gradient).add_(ADAM_EPSILON * correction)
        step = torch.div(self.mean, spread, out=spread)
        weights.sub_(step.mul_(lr * correction / (1 - first**self.updates)))
        self.averaged_weights.lerp_(weights, 1 - self.averaging_decay(self.updates))

    def averaging_decay(self, updates: int) -> float:
        """With the warm-up of torch_ema, which MatterSim uses."""
        return min(self.ema_decay, (1 + updates) / (10 + updates))

    def _clipping(self, loss_scale: float, norm: float | None) -> Tensor | float:
        if not self.max_gradient_norm:
            return 1.0
        if norm is not None:
            return min(1.0, self.max_gradient_norm / (norm / loss_scale + 1e-6))
        on_device = torch.linalg.vector_norm(self.flat.gradient) / loss_scale
        return (self.max_gradient_norm / (on_device + 1e-6)).clamp(max=1)


def _square_root(values: Tensor, out: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return torch.sqrt(values, out=out)
    np.sqrt(values.numpy(), out=out.numpy())  # torch may use MKL's, whose last bit varies by CPU
    return out
