"""An outer optimizer, whose gradient is the change that several steps have made to the weights.

Nesterov's momentum on that change follows slow valleys which single steps hardly see. It serves
hosts' local steps (DiLoCo, arXiv:2311.08105) and a single sequence (SNOO, arXiv:2510.15830).
"""

import torch
from torch import Tensor


class OuterOptimizer:
    """Each operation rounds once, so that processors of any kind get the same bits."""

    def __init__(self, weights: Tensor, for_hosts: bool, for_one_sequence: bool) -> None:
        """A tensor that is not needed is empty."""
        self._weights, nothing = weights, weights[:0]
        self._momentum = torch.zeros_like(weights if for_hosts or for_one_sequence else nothing)
        self._anchor = (weights if for_one_sequence else nothing).clone()  # after the last step

    def tensors(self) -> dict[str, Tensor]:
        return {"outer_momentum": self._momentum, "outer_anchor": self._anchor}

    def step(self, change: Tensor, lr: float, momentum: float) -> None:
        """The weights are as before the steps, which would have subtracted `change`."""
        self._momentum.mul_(momentum).add_(change)
        self._weights.sub_((self._momentum * momentum).add_(change).mul_(lr))
        if len(self._anchor):
            self._anchor.copy_(self._weights)

    def outer_step(self, lr: float, momentum: float) -> None:
        """Replaces the steps since the last outer one by an outer step."""
        change = self._anchor - self._weights
        self._weights.copy_(self._anchor)
        self.step(change, lr, momentum)
