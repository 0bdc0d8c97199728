"""Reads safetensors files."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from vla_runtime.backends.memory import empty_in_huge_pages


class WeightFiles(Mapping[str, Tensor]):
    """Each tensor is a mapping of its own into its file, so its pages are given back as soon as it is dropped."""

    def __init__(self, files: Iterable[Path], wanted: Callable[[str], bool] = bool) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                for name in filter(wanted, opened.offset_keys()):
                    self._files[name] = file
                    self.shapes[name] = tuple(opened.get_slice(name).get_shape())

    @property
    def element_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as opened:
            tensor: Tensor = opened.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def copy(self, name: str, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that does not depend on the file, which may be overwritten while we serve."""
        mapped = self[name]
        if device is not None and device.type != "cpu":
            return mapped.to(device, dtype)
        return empty_in_huge_pages(mapped.shape, dtype or mapped.dtype).copy_(mapped)


def read_safetensors(files: Iterable[Path]) -> dict[str, Tensor]:
    weights = WeightFiles(files)
    return {name: weights.copy(name) for name in weights}
