"""Mixed precision as explicit casts, which mean the same on every device.

Autocast is not used: its rules differ between vendors, and torch_npu has none for `index_add`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

AMP_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    """The type in which the per-edge MLPs work. All else keeps its dtype."""

    operand_dtype: torch.dtype | None = None
    # Without 16-bit instructions, a 16-bit product takes many times as long as an fp32 one.
    # A card sums it in fp32 and rounds the result, which can be done at nearly fp32's speed.
    emulated: bool = False

    @property
    def name(self) -> str:
        names = (name for name, dtype in AMP_DTYPES.items() if dtype == self.operand_dtype)
        return next(names, "fp32")

    def operand(self, values: Tensor) -> Tensor:
        return values if self.operand_dtype is None else values.to(self.operand_dtype)

    def multiply(self, product: Callable[..., Tensor], *operands: Tensor | None) -> Tensor:
        """`product(*operands)`, a matrix product of what `operand` has returned."""
        if not self.emulated:
            return product(*operands)
        widened = (None if values is None else values.float() for values in operands)
        return self.operand(product(*widened))


FULL_PRECISION = Precision()
