"""Muon (Jordan et al., 2024): each matrix steps along its momentum, made nearly orthogonal.

The step is scaled to the size of Adam's (Liu et al., arXiv:2502.16982), and Adam serves the other
parameters. torch's own takes one matrix at a time, in bf16, which many CPUs only emulate.
"""

import torch
from torch import Tensor

from mpi_train.optim.adam import Moments
from mpi_train.optim.flat import FlatGradient, Regrouping, StateTensors
from mpi_train.optim.rule import Rule, Scalars
from mpi_train.optim.whitening import Whitening

MOMENTUM = 0.95
ADAM_STEP_SIZE = 0.2  # the RMS of a typical step of Adam's, at a rate of 1
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # of an odd quintic that lifts small singular values
ITERATIONS = 5


class Muon(Rule):
    def __init__(self, flat: FlatGradient, scalars: Scalars, whitening: Whitening | None) -> None:
        super().__init__(flat, whitening)
        self.layout, self.scalars = Regrouping(flat), scalars
        self.buffers.append(self.layout.buffer)
        self.mean = torch.zeros_like(flat.gradient)
        self.mean_square = torch.zeros_like(flat.gradient)
        rest = self.layout.rest
        self.moments = Moments(self.mean[rest], scalars)
        self.moments.mean, self.moments.mean_square = self.mean[rest], self.mean_square[rest]

    def prepare(self, lr: float, updates: int) -> None:
        self.moments.prepare(lr, updates)

    def absorb(self, factor: Tensor) -> None:
        self.moments.absorb(self.layout.gradient().mul_(factor)[self.layout.rest], 1.0)

    def step(self) -> Tensor:
        buffer = self.layout.buffer
        for stack in self.layout.stacks:
            gradient = stack.of(buffer)
            mean = stack.of(self.mean).mul_(MOMENTUM).add_(gradient)
            direction = _orthogonalised(gradient.add_(mean, alpha=MOMENTUM))
            size = ADAM_STEP_SIZE * max(stack.rows, stack.columns) ** 0.5
            torch.mul(direction, self.scalars["lr"] * size, out=gradient)
        self.moments.step(out=buffer[self.layout.rest])
        self.layout.step()
        return self.whitened()

    def tensors(self) -> StateTensors:
        moments = {"mean": self.mean, "mean_square": self.mean_square}
        return {kind: self.layout.by_name(values) for kind, values in moments.items()}


def _orthogonalised(matrices: Tensor) -> Tensor:
    """[matrices, rows, columns], with singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    matrices = matrices / norms.clamp(min=1e-20)
    for _ in range(ITERATIONS):
        gram = torch.bmm(matrices, matrices.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=linear)
    return matrices
