"""An update: clipping, the rule's step, the weights' decay and average, and the outer step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mpi_train.optim.adam import Adam
from mpi_train.optim.flat import FlatGradient, FlatParameters, StateTensors
from mpi_train.optim.muon import Muon
from mpi_train.optim.rule import Rule, Scalars
from mpi_train.optim.snes import Snes
from mpi_train.optim.soap import Soap, SoapSettings
from mpi_train.optim.whitening import Whitening


class Variant(NamedTuple):
    """Updates of one variant run the same operations on the same tensors."""

    measures_norm: bool  # on the device, for clipping
    updates_covariances: bool  # SOAP's
    is_absorbed: bool = False  # by `prepare`, since a search for SOAP's axes needs the gradient


NORM_ROW = 1024
RULES = ("adam", "adamw", "muon", "soap")
COSTLY_RULES = ("muon", "soap")  # whose work is worth dividing among ranks


class Optimizer:
    def __init__(
        self,
        flat: FlatParameters,
        max_gradient_norm: float,
        ema_decay: float,
        rule: str | Snes = "adam",
        weight_decay: float = 0.0,
        whitening: StateTensors | None = None,
        soap: SoapSettings | None = None,
        rates: Tensor | None = None,
        pulls: bool = False,
    ) -> None:
        """`rates` [weights] are factors on the learning rate. `pulls` allows `prepare` a pull."""
        self.soap, self._rates = soap or SoapSettings(), rates
        self.flat, self._scalars = flat, Scalars(flat.weights)
        self._named_rule, self._coordinates = rule, whitening
        self._make_rule_for(flat)
        self.trained_count = len(flat.weights) if isinstance(rule, str) else rule.dimension
        self.max_gradient_norm = max_gradient_norm
        self.ema_decay = ema_decay
        self.updates = 0
        self.averaged_weights = flat.weights.clone()
        self._start = flat.weights.clone() if pulls or self.soap.pull else None
        # Per-element tables are spared, or the elements that the data lacks would fade away.
        self._decay = torch.zeros_like(flat.weights) if weight_decay else None
        if self._decay is not None:
            for name, part in flat.by_name(self._decay).items():
                part.fill_(weight_decay * flat.is_matrix(name))

    def _make_rule_for(self, own: FlatGradient) -> None:
        rule, scalars, self.own = self._named_rule, self._scalars, own
        whitening = Whitening(own, self._coordinates) if self._coordinates else None
        self.rule: Rule
        if not isinstance(rule, str):
            self.rule = rule
        elif rule == "soap":
            self.rule = Soap(own, scalars, whitening, self.soap)
        else:
            self.rule = (Muon if rule == "muon" else Adam)(own, scalars, whitening)

    def restrict_to(self, names: Sequence[str]) -> None:
        """Leaves the other parameters, and what the rule remembers of them, to other ranks.

        The gradient then comes in `own.gradient`. An update begins with `load`, is given all
        owners' norm, and only leaves its step in that buffer, for `take_step`.
        """
        remembered, flat = self.rule.tensors(), self.flat
        self._make_rule_for(flat.only(names))
        for kind, parts in self.rule.tensors().items():
            for name, part in parts.items():
                part.copy_(remembered[kind][name])
        self.rule.refresh()

    @property
    def is_restricted(self) -> bool:
        return self.own is not self.flat

    def tensors(self) -> StateTensors:
        """With `updates`, all that the next update depends on."""
        both = {"weights": self.flat.weights, "averaged_weights": self.averaged_weights}
        return {kind: self.flat.by_name(flat) for kind, flat in both.items()} | self.rule.tensors()

    @property
    def uses_norm(self) -> bool:
        """Whether the gradient's norm is worth knowing on the host."""
        return bool(self.max_gradient_norm) and (self.is_restricted or not self._coordinates)

    def update(self, lr: float, loss_scale: float = 1.0, norm: float | None = None) -> None:
        """The gradient, and its `norm` if the host knows it, carry the factor `loss_scale`.

        The gradient's buffer is used up.
        """
        self.apply(self.prepare(lr, loss_scale, norm))

    def prepare(
        self, lr: float, loss_scale: float = 1.0, norm: float | None = None, pull: float = 0.0
    ) -> Variant:
        """The host's part of `update`. It waits for the device only to search for SOAP's axes.

        `pull` is a part of the way back to the first weights.
        """
        self.updates += 1
        scalars, clipping = self._scalars, 1.0
        norm = norm if self.uses_norm else None
        if norm is not None:
            clipping = min(1.0, self.max_gradient_norm / (norm / loss_scale + 1e-6))
        scalars["lr"], scalars["factor"] = lr, clipping / loss_scale
        scalars["pull"] = self.soap.pull * lr + pull
        scalars["averaging_weight"] = 1 - self.averaging_decay(self.updates)
        self.rule.prepare(lr, self.updates)
        scalars.send()
        measures_norm = bool(self.max_gradient_norm) and norm is None
        variant = Variant(measures_norm, self.rule.takes_covariances(self.updates))
        if self.rule.searches(self.updates):
            self._absorb(variant)
            return Variant(False, False, is_absorbed=True)
        return variant

    def load(self, for_covariances: bool) -> Tensor:
        """Whitens the gradient, and returns its norm. Like `apply`, it can be captured."""
        return _norm(self.rule.load(for_covariances))

    def apply(self, variant: Variant) -> None:
        """The device's part of `update`. It changes nothing on the host, so it can be captured."""
        if not variant.is_absorbed:
            self._absorb(variant)
        self.rule.step()
        if not self.is_restricted:
            self.take_step()

    def take_step(self) -> None:
        """The one in the flat gradient. All processors arrive at the same weights from it."""
        weights, step = self.flat.weights, self.flat.gradient
        if self._rates is not None:
            step.mul_(self._rates)
        if self._decay is not None:
            step.add_((weights * self._decay).mul_(self._scalars["lr"]))
        if self._start is not None:
            step.add_((weights - self._start).mul_(self._scalars["pull"]))
        weights.sub_(step)
        self.averaged_weights.lerp_(weights, self._scalars["averaging_weight"])

    def averaging_decay(self, updates: int) -> float:
        """With the warm-up of torch_ema, which MatterSim uses."""
        return min(self.ema_decay, (1 + updates) / (10 + updates))

    def _absorb(self, variant: Variant) -> None:
        factor = self._scalars["factor"]
        if variant.measures_norm:
            norm = self.load(variant.updates_covariances) * factor
            factor = (self.max_gradient_norm / (norm + 1e-6)).clamp(max=1) * factor
        elif not self.is_restricted:
            self.rule.load(variant.updates_covariances)
        self.rule.absorb(factor)


class OuterOptimizer:
    """Its gradient is the change that several steps have made to the weights.

    Nesterov's momentum on that change follows slow valleys which single steps hardly see. It serves
    hosts' local steps (DiLoCo, arXiv:2311.08105) and a single sequence (SNOO, arXiv:2510.15830).
    Each operation rounds once, so that processors of any kind get the same bits.
    """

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


def _norm(values: Tensor) -> Tensor:
    """By rows, since the rounding of one long sum would follow a rank's number of threads."""
    rows, rest = values.split([len(values) - len(values) % NORM_ROW, len(values) % NORM_ROW])
    rows = rows.view(-1, NORM_ROW)
    return ((rows * rows).sum(dim=1).sum() + (rest * rest).sum()).sqrt()
