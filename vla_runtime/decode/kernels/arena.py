"""Memory in huge pages, for packed weights. With small ones, address translation costs a third of the bandwidth."""

import contextlib
import mmap

import torch
from torch import Tensor

HUGE_PAGE_BYTES = 2**21
SLAB_BYTES = 2**28  # only what is written to takes memory
CACHE_LINE_BYTES = 64


class Arena:
    """A small model's layers are each less than a huge page, so they must share them."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, SLAB_BYTES) + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            slab = torch.frombuffer(memory, dtype=torch.uint8)
            self._free = slab[-slab.data_ptr() % HUGE_PAGE_BYTES :]
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE_BYTES :]
        return taken
