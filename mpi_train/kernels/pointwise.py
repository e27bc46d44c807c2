"""The steps that have curvature. They run on any device."""

import torch
from torch import Tensor
from torch.nn import functional

from mpi_train.kernels.tape import Step, Tensors

# Each multiplies its first argument by the function's slope, in one operation.
times_silu_slope = torch.ops.aten.silu_backward  # takes the function's input
times_sigmoid_slope = torch.ops.aten.sigmoid_backward  # takes the function's output


class Activation(Step):
    curvature: Tensor | None = None  # stays None where the input does not depend on the geometry

    def adjoint(self, output: Tensor) -> Tensors:
        self.output_adjoint = output
        return (self._times_slope(output),)

    def tangent(self, values: Tensor) -> Tensors:
        output = self._times_slope(values)
        self.curvature = self._curvature(values, output)
        del self.output_adjoint
        return (output,)

    def reverse(self, output: Tensor) -> Tensors:
        values = self._times_slope(output)
        return (values if self.curvature is None else values.add_(self.curvature),)

    def _times_slope(self, factor: Tensor) -> Tensor:
        raise NotImplementedError

    def _curvature(self, input_tangent: Tensor, output_tangent: Tensor) -> Tensor:
        raise NotImplementedError


class Silu(Activation):
    def forward(self, values: Tensor) -> Tensors:
        self.input = values
        return (functional.silu(values),)

    def _times_slope(self, factor: Tensor) -> Tensor:
        return times_silu_slope(factor, self.input)

    def _curvature(self, input_tangent: Tensor, output_tangent: Tensor) -> Tensor:
        # The second derivative is s (1 - s) (2 + x - 2 x s), with s = sigmoid(x).
        sigmoid = torch.sigmoid(self.input)
        factor = (self.input + 2).addcmul_(self.input, sigmoid, value=-2)
        return times_sigmoid_slope(factor, sigmoid).mul_(self.output_adjoint).mul_(input_tangent)


class Sigmoid(Activation):
    def forward(self, values: Tensor) -> Tensors:
        self.output = torch.sigmoid(values)
        return (self.output,)

    def _times_slope(self, factor: Tensor) -> Tensor:
        return times_sigmoid_slope(factor, self.output)

    def _curvature(self, input_tangent: Tensor, output_tangent: Tensor) -> Tensor:
        # The second derivative is the first times 1 - 2 s.
        term = self.output_adjoint * output_tangent
        return term.addcmul_(term, self.output, value=-2)


class Product(Step):
    """Of two tensors of one shape."""

    curvatures: Tensors = ()

    def forward(self, first: Tensor, second: Tensor) -> Tensors:
        self.first, self.second = first, second
        return (first * second,)

    def adjoint(self, output: Tensor) -> Tensors:
        self.output_adjoint = output
        return output * self.second, output * self.first

    def tangent(self, first: Tensor, second: Tensor) -> Tensors:
        self.curvatures = (self.output_adjoint * second, self.output_adjoint * first)
        del self.output_adjoint
        return ((first * self.second).addcmul_(self.first, second),)

    def reverse(self, output: Tensor) -> Tensors:
        if not self.curvatures:
            return output * self.second, output * self.first
        first, second = self.curvatures
        return first.addcmul_(output, self.second), second.addcmul_(output, self.first)
