"""An outer optimizer, whose gradient is the change that several steps have made to the weights.

Nesterov's momentum on that change follows slow valleys which single steps hardly see. It serves
hosts that step apart (DiLoCo, arXiv:2311.08105) and a single sequence (SNOO, arXiv:2510.15830).
"""

import torch
from torch import Tensor

# For a single sequence. Twice this rate learns faster, but has blown up a new model.
REVISION_INTERVAL, REVISION_LR, REVISION_MOMENTUM = 8, 0.35, 0.75


class OuterOptimizer:
    """Each operation rounds once, so that processors of any kind get the same bits."""

    def __init__(self, weights: Tensor, can_revise: bool) -> None:
        self._weights, self._momentum = weights, torch.zeros_like(weights)
        self._anchor = weights.clone() if can_revise else None  # as after the last outer step

    def tensors(self) -> dict[str, Tensor]:
        anchor = {} if self._anchor is None else {"outer_anchor": self._anchor}
        return {"outer_momentum": self._momentum} | anchor

    def step(self, change: Tensor, lr: float, momentum: float) -> None:
        """The weights are as before the steps, which would have subtracted `change`."""
        self._momentum.mul_(momentum).add_(change)
        self._weights.sub_((self._momentum * momentum).add_(change).mul_(lr))
        if self._anchor is not None:
            self._anchor.copy_(self._weights)

    def outer_step(self) -> None:
        """Replaces the steps since the last outer one by an outer step."""
        assert self._anchor is not None
        change = self._anchor - self._weights
        self._weights.copy_(self._anchor)
        self.step(change, REVISION_LR, REVISION_MOMENTUM)
