"""The KV cache's tensors, for one model."""

from typing import Any

from torch import Tensor

from vla_runtime.decode.blocks import BLOCK_TOKENS, BlockPool
from vla_runtime.decode.kernels.arena import empty_in_huge_pages


class KVCache:
    """Grows with its pool. A layer's tensors, [1, heads, slots, dim], take their shape from its first use."""

    def __init__(self, pool: BlockPool | None = None) -> None:
        self.pool = pool or BlockPool()
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._recorded: tuple[int, dict[Any, Any]] = 0, {}

    @property
    def layer_count(self) -> int:
        return len(self._layers)

    @property
    def token_bytes(self) -> int:
        return sum(tensor[:, :, 0].nbytes for layer in self._layers.values() for tensor in layer)

    def layer(self, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """The layer's whole tensors, made or grown if need be to take rows shaped like `keys` and `values`."""
        stored = self._layers.get(index)
        if stored is None or stored[0].shape[2] < self.pool.capacity_blocks * BLOCK_TOKENS:
            old_keys, old_values = stored or (keys[:, :, :0], values[:, :, :0])
            stored = self._layers[index] = self._grown(old_keys), self._grown(old_values)
        return stored

    def while_unmoved(self) -> dict[Any, Any]:
        """A place for what has recorded the tensors' addresses. It is emptied when they are about to move."""
        if self._recorded[0] != self.pool.capacity_blocks:
            self._recorded = self.pool.capacity_blocks, {}
        return self._recorded[1]

    def _grown(self, old: Tensor) -> Tensor:
        _, heads, slots, dim = old.shape
        shape = 1, heads, self.pool.capacity_blocks * BLOCK_TOKENS, dim
        grown = empty_in_huge_pages(shape, old.dtype) if old.is_cpu else old.new_empty(shape)
        # Zeros, so that the memory is taken now, and does not creep up as finished requests' prefixes fill it.
        grown[:, :, slots:] = 0
        grown[:, :, :slots] = old
        return grown
