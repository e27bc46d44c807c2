"""The step of `source/readout.py`."""

import torch
from torch import Tensor

from mpi_train.kernels.tape import Step, Tensors
from mpi_train.kernels.triton.launch import launch


class Activation(Step):
    """SiLU. Or if `is_gated`, branches [2 atoms, 1] to the first times the second's sigmoid."""

    def __init__(self, is_gated: bool) -> None:
        self.is_gated = is_gated

    def forward(self, values: Tensor) -> Tensors:
        self.reads = {"x": values}
        return self._forward(values)

    def adjoint(self, output: Tensor) -> Tensors:
        self.output_adjoint = output.contiguous()
        return self._backward(output=self.output_adjoint)

    def tangent(self, values: Tensor) -> Tensors:
        self.reads["d_x"] = values
        return self._forward(values)

    def reverse(self, output: Tensor) -> Tensors:
        return self._backward(output=output.contiguous(), output_adjoint=self.output_adjoint)

    def _forward(self, like: Tensor) -> Tensors:
        output = like.new_empty(len(like) // 2 if self.is_gated else len(like), like.shape[1])
        kernel, writes = "readout.activation_forward", {"output": output}
        launch(kernel, output.numel(), 1, self.reads, writes=writes, GATED=self.is_gated)
        return (output,)

    def _backward(self, **reads: Tensor) -> Tensors:
        values, rows = torch.empty_like(self.reads["x"]), reads["output"].numel()
        kernel, writes = "readout.activation_backward", {"to_x": values}
        launch(kernel, rows, 1, reads | self.reads, writes=writes, GATED=self.is_gated)
        return (values,)
