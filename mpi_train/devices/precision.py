"""Mixed precision as explicit casts, which mean the same on every device.

Autocast is not used: its rules differ between vendors, and torch_npu has none for `index_add`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

AMP_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Precision:
    """How the operands of the per-edge matrix products are rounded. All else keeps its dtype."""

    operand_dtype: torch.dtype | None = None
    # Without 16-bit instructions, a 16-bit product takes many times as long as an fp32 one.
    # Rounded operands multiplied in fp32 give the same numerics at nearly fp32's speed.
    emulated: bool = False

    def operand(self, values: Tensor) -> Tensor:
        if self.operand_dtype is None:
            return values
        rounded = values.to(self.operand_dtype)
        return rounded.to(values.dtype) if self.emulated else rounded


FULL_PRECISION = Precision()
