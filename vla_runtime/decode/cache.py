"""The KV cache: one pool of blocks for each model, and a table of blocks for each sequence."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

BLOCK_TOKENS = 16


@dataclass(eq=False)
class BlockTable:
    """Where one sequence's keys and values lie. To roll back, lower `length`."""

    blocks: list[int] = field(default_factory=list)
    length: int = 0  # tokens cached

    def slots(self, positions: range) -> list[int]:
        return [self.blocks[p // BLOCK_TOKENS] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in positions]


class KVCache:
    """Grows on demand. A layer's tensors, [1, heads, slots, dim], take their shape from its first use."""

    def __init__(self) -> None:
        self.capacity_blocks = 0
        self._free: list[int] = []  # ascending
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def used_blocks(self) -> int:
        return self.capacity_blocks - len(self._free)

    @property
    def layer_count(self) -> int:
        return len(self._layers)

    def reserve(self, table: BlockTable, tokens: int) -> None:
        """Makes room for `tokens` in all. Reserving a whole sequence at once tends to give it a single run."""
        missing = -(-tokens // BLOCK_TOKENS) - len(table.blocks)
        if missing <= 0:
            return
        if missing > len(self._free):
            capacity = max(2 * self.capacity_blocks, self.used_blocks + missing)
            self._free += range(self.capacity_blocks, capacity)
            self.capacity_blocks = capacity
        table.blocks += self._free[:missing]
        del self._free[:missing]

    def release(self, table: BlockTable) -> None:
        self._free = sorted(self._free + table.blocks)
        table.blocks, table.length = [], 0

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's whole tensors, made or grown if need be to take rows shaped like `keys` and `values`."""
        stored = self._layers.get(index)
        if stored is None or stored[0].shape[2] < self.capacity_blocks * BLOCK_TOKENS:
            old_keys, old_values = stored or (keys[:, :, :0], values[:, :, :0])
            stored = self._layers[index] = self._grown(old_keys), self._grown(old_values)
        return stored

    def _grown(self, old: Tensor) -> Tensor:
        _, heads, slots, dim = old.shape
        grown = torch.empty(1, heads, self.capacity_blocks * BLOCK_TOKENS, dim, dtype=old.dtype, device=old.device)
        grown[:, :, :slots] = old
        return grown
