"""An update: clipping, the rule's step, weight decay and the average of the weights."""

from typing import Protocol

import torch
from torch import Tensor

from mpi_train.model.m3gnet import is_matrix
from mpi_train.optim.adam import Adam
from mpi_train.optim.flat import FlatParameters, StateTensors
from mpi_train.optim.muon import Muon
from mpi_train.optim.snes import Snes
from mpi_train.optim.soap import IN_WHITENED_COORDINATES, Soap, SoapSettings
from mpi_train.optim.stacks import relative_rates
from mpi_train.optim.whitening import Whitening


class Rule(Protocol):
    def step(self, factor: Tensor | float, lr: float, updates: int) -> Tensor:
        """What to subtract from the weights, for the gradient times `factor`, in its buffer."""

    def tensors(self) -> StateTensors:
        """Views of all that the rule remembers."""


NORM_ROW = 1024
RULES = ("adam", "adamw", "muon", "soap")


def _new_rule(name: str, flat: FlatParameters, is_whitened: bool) -> Rule:
    if name == "soap":
        return Soap(flat, IN_WHITENED_COORDINATES if is_whitened else SoapSettings())
    return Muon(flat) if name == "muon" else Adam(flat)


class Optimizer:
    def __init__(
        self,
        flat: FlatParameters,
        max_gradient_norm: float,
        ema_decay: float,
        rule: str | Snes = "adam",
        weight_decay: float = 0.0,
        whitening: StateTensors | None = None,
    ) -> None:
        self.flat = flat
        self.rule = _new_rule(rule, flat, bool(whitening)) if isinstance(rule, str) else rule
        self.trained_count = len(flat.weights) if isinstance(rule, str) else rule.dimension
        self._whitening = Whitening(flat, whitening) if whitening else None
        has_rates = rule in ("muon", "soap") and not whitening
        self._rates = (
            relative_rates(flat.by_name(flat.weights)).to(flat.weights) if has_rates else None
        )
        self.max_gradient_norm = max_gradient_norm
        self.ema_decay = ema_decay
        self.updates = 0
        self.averaged_weights = flat.weights.clone()
        # Per-element tables are spared, or the elements that the data lacks would fade away.
        self._decay = torch.zeros_like(flat.weights) if weight_decay else None
        if self._decay is not None:
            for name, part in flat.by_name(self._decay).items():
                part.fill_(weight_decay * is_matrix(name))

    def tensors(self) -> StateTensors:
        """With `updates`, all that the next update depends on."""
        both = {"weights": self.flat.weights, "averaged_weights": self.averaged_weights}
        return {kind: self.flat.by_name(flat) for kind, flat in both.items()} | self.rule.tensors()

    def update(self, lr: float, loss_scale: float = 1.0, norm: float | None = None) -> None:
        """The gradient, and its `norm` if the host knows it, carry the factor `loss_scale`.

        The gradient's buffer is used up.
        """
        weights = self.flat.weights
        self.updates += 1
        if self._whitening is not None:
            self._whitening.apply()
            norm = None
        step = self.rule.step(self._clipping(loss_scale, norm) / loss_scale, lr, self.updates)
        if self._whitening is not None:
            step = self._whitening.apply()
        elif self._rates is not None:
            step.mul_(self._rates)
        if self._decay is not None:
            step.add_((weights * self._decay).mul_(lr))
        weights.sub_(step)
        self.averaged_weights.lerp_(weights, 1 - self.averaging_decay(self.updates))

    def averaging_decay(self, updates: int) -> float:
        """With the warm-up of torch_ema, which MatterSim uses."""
        return min(self.ema_decay, (1 + updates) / (10 + updates))

    def _clipping(self, loss_scale: float, norm: float | None) -> Tensor | float:
        if not self.max_gradient_norm:
            return 1.0
        if norm is not None:
            return min(1.0, self.max_gradient_norm / (norm / loss_scale + 1e-6))
        on_device = _norm(self.flat.gradient) / loss_scale
        return (self.max_gradient_norm / (on_device + 1e-6)).clamp(max=1)


def _norm(values: Tensor) -> Tensor:
    """By rows, since the rounding of one long sum would follow a rank's number of threads."""
    rows, rest = values.split([len(values) - len(values) % NORM_ROW, len(values) % NORM_ROW])
    rows = rows.view(-1, NORM_ROW)
    return ((rows * rows).sum(dim=1).sum() + (rest * rest).sum()).sqrt()
