"""The KV cache's tensors, for one model. `models/blocks.py` says which sequence owns which slots."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from vla_runtime.backends.memory import empty_in_huge_pages


class LayerShape(NamedTuple):
    kv_heads: int
    key_dim: int
    value_dim: int


class Taps(NamedTuple):
    layers: tuple[int, ...]  # In rising order, and each once.
    hidden: int

    def token_bytes(self, dtype: torch.dtype) -> int:
        return len(self.layers) * self.hidden * dtype.itemsize


NO_TAPS = Taps((), 0)


def token_bytes(shapes: Mapping[int, LayerShape], dtype: torch.dtype) -> int:
    return sum(shape.kv_heads * (shape.key_dim + shape.value_dim) for shape in shapes.values()) * dtype.itemsize


class KVCache:
    """A layer's keys and values are each [kv_heads, slots, dim].

    On a GPU `slots` never changes, because graphs have recorded the addresses. On a CPU it rises with the load, and
    each layer grows when it is next used, so that the copying is spread over a pass.

    For a head drafter it also keeps each token's residual stream at some `taps`. Tap i is what enters layer i, and the
    tap after the last layer is what enters the final norm. They lie in the token's own slot, so they are shared,
    rolled back and recomputed with its keys.
    """

    def __init__(
        self,
        shapes: Mapping[int, LayerShape],
        device: torch.device,
        dtype: torch.dtype,
        slots: int,
        taps: Taps = NO_TAPS,
    ) -> None:
        self.taps = taps
        self._states: Tensor | None = None
        self.shapes = dict(shapes)
        self.device = device
        self.dtype = dtype
        self.slots = slots
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def allocate(self) -> None:
        for index in self.shapes:
            self.layer(index)
        if self.taps.layers:
            self.states()

    def states(self) -> Tensor:
        """[slots, taps, hidden]."""
        old = self._states
        if old is None or len(old) < self.slots:
            count = len(self.taps.layers)
            flat = self._grown(None if old is None else old.flatten(1)[None], 1, count * self.taps.hidden)
            old = self._states = flat.view(self.slots, count, self.taps.hidden)
        return old

    def layer(self, index: int) -> tuple[Tensor, Tensor]:
        stored = self._layers.get(index)
        if stored is None or stored[0].shape[1] < self.slots:
            kv_heads, key_dim, value_dim = self.shapes[index]
            old_keys, old_values = stored or (None, None)
            stored = self._grown(old_keys, kv_heads, key_dim), self._grown(old_values, kv_heads, value_dim)
            self._layers[index] = stored
        return stored

    def _grown(self, old: Tensor | None, kv_heads: int, dim: int) -> Tensor:
        shape = (kv_heads, self.slots, dim)
        if self.device.type == "cpu":
            grown = empty_in_huge_pages(shape, self.dtype)
        else:
            grown = torch.empty(shape, dtype=self.dtype, device=self.device)
        kept = 0 if old is None else old.shape[1]
        # Writing zeros takes the memory now, so that it does not creep up as finished requests' prefixes fill it.
        grown[:, kept:] = 0
        if old is not None:
            grown[:, :kept] = old
        return grown
