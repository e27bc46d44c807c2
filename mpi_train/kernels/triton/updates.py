"""The steps of `source/update.py`."""

import torch
from torch import Tensor

from mpi_train.kernels.tape import Step, Tensors, Weight
from mpi_train.kernels.triton.basis import RADIAL
from mpi_train.kernels.triton.launch import Arguments, launch, tile_width
from mpi_train.kernels.triton.steps import Pass


class Update(Step):
    inputs: tuple[str, ...]  # the kernel's names for them
    is_stacked = True
    has_silu_decay = False

    def __init__(
        self, pass_: Pass, weight: Weight | None = None, bias: Weight | None = None
    ) -> None:
        """`weight` is the decay's, [units, RADIAL]. `bias` is the branches', [2, units]."""
        self.pass_, self.weight, self.bias = pass_, weight, bias
        self.weights = tuple(given for given in (weight, bias) if given is not None)
        self.reads: dict[str, Tensor] = {}  # by this sweep and the later ones
        if weight is not None:
            self.reads["weight"] = weight.value.mT.contiguous()
        if bias is not None:
            self.reads["bias"] = bias.value.contiguous()

    def forward(self, *inputs: Tensor) -> Tensors:
        return self._outputs(self._keep("", inputs), is_tangent=False)

    def adjoint(self, *outputs: Tensor) -> Tensors:
        pass_, writes = self.pass_, {}
        if self.weight is not None:
            parts = pass_.units // tile_width(pass_.units)
            writes["to_radial"] = self.weight.value.new_empty(parts, RADIAL, pass_.edges)
        results = self._backward(outputs, {}, {}, writes)
        self.output_adjoint = results["base"]
        if self.weight is not None:
            radial = writes["to_radial"]
            results["radial"] = radial[0] if len(radial) == 1 else radial.sum(dim=0)
        return tuple(results[name] for name in self.inputs)

    def tangent(self, *inputs: Tensor) -> Tensors:
        return self._outputs(self._keep("d_", inputs), is_tangent=True)

    def reverse(self, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        sums = {}
        if self.weight is not None:
            gradient = self.pass_.zeros(RADIAL + 2, self.pass_.units)
            sums["to_weight"], self.weight.gradient = gradient[:RADIAL], gradient[:RADIAL].mT
            if self.bias is not None:
                sums["to_bias"] = self.bias.gradient = gradient[RADIAL:]
        results = self._backward(outputs, {"output_adjoint": self.output_adjoint}, sums, {})
        return tuple(results.get(name) for name in self.inputs)

    def _keep(self, prefix: str, inputs: Tensors) -> Tensor | None:
        """Returns the base, which no later sweep needs."""
        named = dict(zip(self.inputs, inputs, strict=True))
        base = named.pop("base", None)
        self.reads |= {prefix + name: tensor for name, tensor in named.items()}
        return base

    def _outputs(self, base: Tensor | None, is_tangent: bool) -> Tensors:
        output = self._edge_rows(torch.float32)
        self._forward({"base": base}, {}, {"output": output}, is_tangent)
        return (output,)

    def _forward(
        self, reads: Arguments, changes: Arguments, writes: Arguments, is_tangent: bool
    ) -> None:
        self._launch("update.update_forward", reads, changes, writes, TANGENT=is_tangent)

    def _backward(
        self, outputs: Tensors, reads: dict[str, Tensor], sums: Arguments, writes: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """Returns what goes to the base and to the branches."""
        base = outputs[0]
        if base is None:  # the last block's edges are read by its MLP alone
            base = torch.zeros_like(outputs[1], dtype=torch.float32)
        base = reads["output"] = base.contiguous()
        if len(outputs) == 2:
            reads["rounded"] = outputs[1]
            base = writes["to_base"] = self._edge_rows(torch.float32)
        results = {"base": base}
        if "branches" in self.inputs:
            results["branches"] = writes["to_branches"] = torch.empty_like(self.reads["branches"])
        self._launch("update.update_backward", reads, sums, writes)
        return results

    def _edge_rows(self, dtype: torch.dtype) -> Tensor:
        return self.pass_.centre.new_empty(self.pass_.edges, self.pass_.units, dtype=dtype)

    def _launch(
        self, kernel: str, reads: Arguments, changes: Arguments, writes: Arguments, **flags: int
    ) -> None:
        units = self.pass_.units
        width = tile_width(units)
        flags |= {"STACKED": self.is_stacked, "SILU_DECAY": self.has_silu_decay}
        launch(
            kernel,
            self.pass_.edges,
            width,
            {**self.reads, **reads},
            changes=changes,
            writes=writes,
            parts=units // width,
            UNITS=units,
            **flags,
        )


class Encoder(Update):
    """radial to edges."""

    inputs, has_silu_decay = ("radial",), True


class EdgeUpdate(Update):
    """(edges, branches [2 edges, units], radial) to the new edges, and their rounded copy."""

    inputs: tuple[str, ...] = ("base", "branches", "radial")

    def _outputs(self, base: Tensor | None, is_tangent: bool) -> Tensors:
        output, storage = self._edge_rows(torch.float32), self.pass_.storage
        rounded = None if storage == torch.float32 else self._edge_rows(storage)
        self._forward({"base": base}, {}, {"output": output, "rounded": rounded}, is_tangent)
        return output, output if rounded is None else rounded


class ThreeBodyUpdate(EdgeUpdate):
    """From edges and branches [edges, 2 units]."""

    inputs, is_stacked = ("base", "branches"), False


class AtomUpdate(Update):
    """(atoms, branches [2 edges, units], radial) to the new atoms."""

    inputs, has_silu_decay = ("base", "branches", "radial"), True

    def __init__(self, pass_: Pass, weight: Weight, bias: Weight) -> None:
        super().__init__(pass_, weight, bias)
        self.reads["centre"] = pass_.centre

    def _outputs(self, base: Tensor | None, is_tangent: bool) -> Tensors:
        assert base is not None
        output = base.clone(memory_format=torch.contiguous_format)
        self._forward({}, {"output": output}, {}, is_tangent)
        return (output,)
