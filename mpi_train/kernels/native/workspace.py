"""Memory for the per-edge arrays, kept from pass to pass so that its pages are faulted in once."""

import contextlib
import mmap

import torch
from torch import Tensor

CACHE_LINE = 16  # floats
HEADROOM = 1.25  # pages that are never touched cost nothing


class Workspace:
    """The n-th request of a pass gets the n-th buffer, which grows when it has to."""

    def __init__(self) -> None:
        self.buffers: list[Tensor] = []
        self.taken = 0

    def restart(self) -> None:
        self.taken = 0

    def take(self, size: int) -> Tensor:
        """`size` floats with arbitrary content, starting on a cache line."""
        # Arrays that are read side by side would share cache sets if all began on a page.
        offset = CACHE_LINE * (7 * self.taken % 64)
        if self.taken == len(self.buffers):
            self.buffers.append(torch.empty(0, dtype=torch.float32))
        if len(self.buffers[self.taken]) < offset + size:
            self.buffers[self.taken] = _mapped(int(HEADROOM * (offset + size)) + 1)
        self.taken += 1
        return self.buffers[self.taken - 1][offset : offset + size]

    def take_rows(self, rows: int, width: int) -> Tensor:
        """[rows, width], with the stride of `padded` in `pass.h`."""
        stride = width + CACHE_LINE
        return self.take(rows * stride).as_strided((rows, width), (stride, 1))


def _mapped(size: int) -> Tensor:
    """Not from the heap, where an outgrown buffer would leave a hole."""
    try:
        pages = mmap.mmap(-1, 4 * size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"out of memory for a buffer of {4 * size} bytes") from error
    with contextlib.suppress(AttributeError, OSError):  # only Linux has huge pages on request
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.float32)
