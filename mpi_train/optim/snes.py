"""The update of SNES (Schaul et al., GECCO 2011), with the utilities and rates of GPUMD's nep."""

import math

import numpy as np
import torch
from torch import Tensor

from mpi_train.inference.evaluator import on_host
from mpi_train.optim.flat import FlatParameters, StateTensors
from mpi_train.optim.rule import Rule
from mpi_train.records import Floats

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
