"""Coordinates for the weights in which a step of any direction changes predictions equally.

An optimizer that works in them takes long steps where the measured structures do not notice, and
short ones where they do. With general structures among those, the model learns the user's data
along the directions that cost its general knowledge least.
"""

import math

import torch
from torch import Tensor

from mpi_train.optim.flat import FlatGradient, Regrouping, Stack, StateTensors

# Far from the start the model is not linear in its weights, so no direction is quite free.
FACTOR_DAMPING = 0.1  # of a factor's mean eigenvalue
LEVEL_DAMPING = 1.0  # of the median matrix's level
# Of the weights. A few alike frames feel fewer, and would allow huge steps along all the others.
FEWEST_DIRECTIONS = 0.15
TINY = 1e-30


class Whitening:
    """The symmetric map F^(-1/2). It takes gradients to those coordinates, and steps back."""

    def __init__(self, flat: FlatGradient, tensors: StateTensors) -> None:
        self._layout = layout = Regrouping(flat)

        def stacked(side: str, stack: Stack) -> Tensor:
            return torch.cat([tensors[side][name] for name in stack.counts]).to(flat.gradient)

        # The left and right factors of each stack, and the scale of the rest.
        self.factors = [(stacked("left", own), stacked("right", own)) for own in layout.stacks]
        for name, part in layout.by_name(buffer := torch.zeros_like(flat.gradient)).items():
            if name in tensors["scale"]:
                part.fill_(tensors["scale"][name].item())
        self.scale = buffer[layout.rest].clone()

    def apply(self) -> Tensor:
        """To the flat gradient's buffer, in place."""
        self.apply_to(self._layout.gradient())
        return self._layout.step()

    def apply_to(self, regrouped: Tensor) -> None:
        for stack, (left, right) in zip(self._layout.stacks, self.factors, strict=True):
            matrices = stack.of(regrouped)
            torch.bmm(torch.bmm(left, matrices), right, out=matrices)
        regrouped[self._layout.rest].mul_(self.scale)


def whitening_for(fisher: StateTensors) -> StateTensors:
    """Scaled so that a learning rate moves the predictions as far as it would without."""
    levels = fisher["level"]
    damping = LEVEL_DAMPING * torch.cat([levels[name] for name in fisher["left"]]).median() + TINY
    scales = {name: (level + damping).rsqrt() for name, level in levels.items()}
    left, right = (
        {name: _inverse_root(part) for name, part in fisher[side].items()}
        for side in ("left", "right")
    )
    left = {name: part * scales.pop(name) for name, part in left.items()}
    whitened = sum(
        (
            _trace(left[name], fisher["left"][name])
            * _trace(right[name], fisher["right"][name])
            / (fisher["level"][name] + TINY)
        )
        .sum()
        .item()
        for name in left
    )
    weights = sum(len(part) * part.shape[1] * right[name].shape[1] for name, part in left.items())
    factor = sensitivity(fisher) / math.sqrt(max(whitened, FEWEST_DIRECTIONS * weights))
    return {
        "left": {name: factor * part for name, part in left.items()},
        "right": right,
        "scale": {name: factor * part for name, part in scales.items()},
    }


def unit_whitening(flat: FlatGradient) -> StateTensors:
    """For timing: it costs what any other does."""
    whitening: StateTensors = {"left": {}, "right": {}, "scale": {}}
    for name, shape in flat.shapes.items():
        if flat.is_matrix(name):
            for side, size in zip(("left", "right"), shape[-2:], strict=True):
                whitening[side][name] = torch.eye(size).expand(shape[:-2].numel(), -1, -1)
        else:
            whitening["scale"][name] = torch.ones(1)
    return whitening


def mean_diagonal(matrices: Tensor) -> Tensor:
    """[matrices, 1, 1], and never 0."""
    return matrices.diagonal(dim1=1, dim2=2).mean(dim=1).view(-1, 1, 1).clamp(min=TINY)


def sensitivity(fisher: StateTensors) -> float:
    """The predictions' RMS change, in eV/Å, if each matrix element moves by 1 at random."""
    total = sum(
        fisher["level"][name].sum().item() * left.shape[1] * fisher["right"][name].shape[1]
        for name, left in fisher["left"].items()
    )
    return math.sqrt(total + TINY)


def _inverse_root(factors: Tensor) -> Tensor:
    values, axes = torch.linalg.eigh((factors / mean_diagonal(factors)).double())
    roots = (values.clamp(min=0) + FACTOR_DAMPING).rsqrt()
    return ((axes * roots.unsqueeze(1)) @ axes.mT).to(factors.dtype)


def _trace(maps: Tensor, factors: Tensor) -> Tensor:
    """[matrices, 1, 1], of map x factor x map."""
    return (maps @ factors * maps).sum(dim=(1, 2), keepdim=True)
