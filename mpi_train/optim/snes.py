"""SNES (Schaul et al., GECCO 2011), with the utilities and rates of GPUMD's nep.

What evolves is all that the energy is linear in, element by element. An atom's energy is
`scale[Z] * (weight @ features + bias) * gate + shift[Z]`. The features and the gate stay.
"""

import math

import numpy as np
import torch
from torch import Tensor

from mpi_train.errors import InputError
from mpi_train.inference.evaluator import on_host
from mpi_train.model.potential import Potential
from mpi_train.optim.flat import FlatParameters, StateTensors
from mpi_train.optim.rule import Rule
from mpi_train.records import Floats, Integers

LARGEST_SIGMA = 1.0


class Snes(Rule):
    """The weights are the mean of a Gaussian. Those whose `sigma` starts at 0 never change."""

    def __init__(self, flat: FlatParameters, sigma: Tensor, individuals: int, seed: int) -> None:
        super().__init__(flat)
        self._weights, self.sigma, self.seed = flat.weights, sigma, seed
        self._free = np.flatnonzero(on_host(sigma))
        self.dimension = len(self._free)
        self._sigma_rate = (3 + math.log(self.dimension)) / (10 * math.sqrt(self.dimension))
        merit = np.maximum(0, math.log(individuals / 2 + 1) - np.log(np.arange(individuals) + 1))
        self._utility_by_place = merit / merit.sum() - 1 / individuals
        self._noise = np.zeros((individuals, len(sigma)))
        self._utility = np.zeros(individuals)

    def sample(self, generation: int) -> Floats:
        """[individuals, weights]. Every rank draws the same, so none is ever sent."""
        random = np.random.RandomState([self.seed, generation, 2])
        self._noise[:, self._free] = random.normal(size=(len(self._noise), self.dimension))
        return on_host(self._weights) + on_host(self.sigma) * self._noise

    def rank(self, losses: Floats) -> None:
        """Of the last sample, [individuals]. NaN comes last."""
        self._utility[np.argsort(losses, kind="stable")] = self._utility_by_place

    def prepare(self, lr: float, updates: int) -> None:
        """All the work is the host's. It is for the sample as that was ranked."""
        utility, sigma = self._utility[:, None], on_host(self.sigma)
        step = -lr * sigma * (utility * self._noise).sum(axis=0)
        sigma *= np.exp(self._sigma_rate * (utility * (self._noise**2 - 1)).sum(axis=0))
        self.sigma.copy_(torch.from_numpy(np.minimum(sigma, LARGEST_SIGMA)).to(self.sigma.dtype))
        self.flat.gradient.copy_(torch.from_numpy(step).to(self.sigma.dtype))

    def absorb(self, factor: Tensor) -> None:
        """There is no gradient."""

    def step(self) -> Tensor:
        return self.flat.gradient

    def tensors(self) -> StateTensors:
        return {"sigma": self.flat.by_name(self.sigma)}


def places_in(flat: FlatParameters) -> tuple[Tensor, Tensor, Tensor]:
    """Of the output layer [units + 1], and of the scales and shifts [max_z + 1]."""
    places = flat.by_name(torch.arange(len(flat.weights))).items()
    rows = ((own, flat.roles[name].linear_row) for name, own in places)
    layer = torch.cat([own[row].flatten() for own, row in rows if row is not None])
    by_part = {flat.roles[name].part: own for name, own in places}
    return layer, by_part["scale"], by_part["shift"]


def evolving_part(
    model: Potential, elements: Integers, trains_energy: bool
) -> tuple[FlatParameters, Tensor]:
    """Its parameters, and each one's usual size, which is 0 for those that must stay."""
    evolving = {
        name: role.part
        for name, role in model.roles().items()
        if role.part in ("scale", "shift") or role.linear_row is not None
    }
    if set(evolving.values()) != {"readout", "scale", "shift"}:
        raise InputError("SNES cannot train this kind of model. Choose another --optimizer.")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in evolving)
    flat = FlatParameters(model)
    weights, (layer, scales, shifts) = flat.weights.cpu(), places_in(flat)
    scales, shifts = scales[elements.tolist()], shifts[elements.tolist()]
    size = torch.zeros_like(weights)
    size[layer] = weights[layer].square().mean().sqrt()
    size[scales] = size[shifts] = weights[scales].abs()
    size[shifts] *= trains_energy  # unseen by the loss, they would drift
    return flat, size
