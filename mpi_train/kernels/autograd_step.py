"""A function of the edge vectors alone as a step, differentiated by autograd."""

from collections.abc import Callable

import torch
from torch import Tensor

from mpi_train.kernels.tape import Step, Tensors


class AutogradStep(Step):
    """No weight comes before it, so the reverse sweep stops short and needs no curvature."""

    def __init__(self, function: Callable[[Tensor], Tensors], train: bool) -> None:
        self.function, self.train = function, train

    def forward(self, vector: Tensor) -> Tensors:
        with torch.enable_grad():
            self.vector = vector.detach().requires_grad_()
            self.outputs = self.function(self.vector)
        return tuple(output.detach() for output in self.outputs)

    def adjoint(self, *outputs: Tensor) -> Tensors:
        self.adjoints = [output.detach().requires_grad_(self.train) for output in outputs]
        (self.gradient,) = torch.autograd.grad(
            self.outputs, self.vector, self.adjoints, create_graph=self.train
        )
        return (self.gradient.detach(),)

    def tangent(self, vector: Tensor) -> Tensors:
        # The adjoint sweep is linear in the adjoints, and its transpose is the tangent sweep.
        return torch.autograd.grad(self.gradient, self.adjoints, vector)
