"""An outer optimizer, whose gradient is the change that several steps have made to the weights.

Nesterov's momentum on that change follows slow valleys which single steps hardly see. It serves
hosts that step apart (DiLoCo, arXiv:2311.08105) and a single sequence (SNOO, arXiv:2510.15830).
"""

import torch
from torch import Tensor


class OuterOptimizer:
    """Each operation rounds once, so that processors of any kind get the same bits."""

    def __init__(self, weights: Tensor, lr: float, momentum: float) -> None:
        self._weights, self._lr, self._decay = weights, lr, momentum
        self.is_neutral = (lr, momentum) == (1, 0)
        self._anchor = weights.clone()  # the weights after the last outer step
        self._momentum = torch.zeros_like(weights)

    def tensors(self) -> dict[str, Tensor]:
        return {"outer_anchor": self._anchor, "outer_momentum": self._momentum}

    def step(self, change: Tensor) -> None:
        """The weights are as before the steps, which would have subtracted `change`."""
        self._momentum.mul_(self._decay).add_(change)
        self._weights.sub_((self._momentum * self._decay).add_(change).mul_(self._lr))
        self._anchor.copy_(self._weights)

    def revise(self) -> None:
        """Replaces the steps since the last outer one by an outer step."""
        change = self._anchor - self._weights
        self._weights.copy_(self._anchor)
        self.step(change)
