"""The forms in which values cross the link. Any processor decodes them to the same bits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Vector = NDArray[Any]
Bytes = NDArray[np.uint8]

BLOCK = 128  # integers that share a scale, which is a float32


class Codec:
    """Values as they are."""

    is_exact = True

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype

    def size(self, count: int) -> int:
        """Bytes."""
        return count * self.dtype.itemsize

    def encode(self, values: Vector) -> Bytes:
        return values.view(np.uint8)

    def decode(self, code: Bytes, count: int) -> Vector:
        return code.view(self.dtype)


class BrainFloats(Codec):
    is_exact = False

    def size(self, count: int) -> int:
        return 2 * count

    def encode(self, values: Vector) -> Bytes:
        return torch.from_numpy(values).to(torch.bfloat16).view(torch.int16).numpy().view(np.uint8)

    def decode(self, code: Bytes, count: int) -> Vector:
        return (code.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


class ScaledIntegers(Codec):
    """The blocks' scales, and then their integers. A block's largest value takes the largest."""

    is_exact = False

    def __init__(self, dtype: np.dtype[Any], bits: int) -> None:
        super().__init__(dtype)
        self.bits, self.largest = bits, 2 ** (bits - 1) - 1

    def size(self, count: int) -> int:
        return -(-count // BLOCK) * (4 + BLOCK * self.bits // 8)

    def encode(self, values: Vector) -> Bytes:
        blocks = np.pad(values.astype(np.float32), (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
        scales = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(self.largest)
        with np.errstate(invalid="ignore"):  # a scale that is not finite spoils its block anyway
            blocks /= np.maximum(scales, np.finfo(np.float32).tiny)
            integers = (np.rint(blocks) + self.largest).astype(np.uint8).ravel()
        if self.bits == 4:
            first, second = np.split(integers, 2)
            integers = first << 4 | second
        return np.concatenate([scales.ravel().view(np.uint8), integers])

    def decode(self, code: Bytes, count: int) -> Vector:
        scales, integers = np.split(code, [4 * -(-count // BLOCK)])
        if self.bits == 4:
            integers = np.concatenate([integers >> 4, integers & 15])
        blocks = integers.astype(np.float32).reshape(-1, BLOCK) - self.largest
        with np.errstate(invalid="ignore"):
            return (blocks * scales.view(np.float32)[:, None]).ravel()[:count]


def codec_for(exchange_dtype: str, dtype: np.dtype[Any]) -> Codec:
    """`dtype` is that of the values."""
    if exchange_dtype.startswith("int"):
        return ScaledIntegers(dtype, int(exchange_dtype.removeprefix("int")))
    return BrainFloats(dtype) if exchange_dtype == "bf16" else Codec(dtype)
