"""Gets memory on the host, and moves small arrays to a device.

Weights and caches lie in huge pages. Small pages are slow to get, and cost a third of the bandwidth to translate.
"""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

HUGE_PAGE_BYTES = 2**21
SLAB_BYTES = 2**28  # only what is written to takes memory
CACHE_LINE_BYTES = 64


def to_device(values: ArrayLike, device: torch.device, dtype: type = np.int64) -> Tensor:
    """The host does not wait for a GPU. CUDA has taken its own copy of pageable memory by the time this returns."""
    return torch.from_numpy(np.asarray(values, dtype)).to(device, non_blocking=device.type == "cuda")


def empty_in_huge_pages(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """It goes back to the system with its last view."""
    size = math.prod(shape) * dtype.itemsize
    if size < HUGE_PAGE_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(shape, dtype=dtype, device="cpu")
    memory = mmap.mmap(-1, size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % HUGE_PAGE_BYTES
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE, start, size)
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=start).view(shape)


class Arena:
    """A small model's layers are each less than a huge page, so they must share them."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = empty_in_huge_pages([max(size, SLAB_BYTES)], torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE_BYTES :]
        return taken
