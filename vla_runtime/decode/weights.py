"""Reads a model's weights, ready for packing."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from vla_runtime.decode.kernels.arena import empty_in_huge_pages


def read_safetensors(files: Iterable[Path]) -> dict[str, Tensor]:
    """Each tensor is a copy of its own: a mapped file would stay resident beside the packed weights."""
    weights = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            names = opened.offset_keys()
        for name in names:
            with safe_open(file, "pt") as opened:
                mapped = opened.get_tensor(name)
            weights[name] = empty_in_huge_pages(mapped.shape, mapped.dtype).copy_(mapped)
    return weights
