"""Attention over the KV cache in torch, one sequence at a time, with the batch's rule spelt out as a mask."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vla_runtime.backends.batch import MAX_TREE_NODES, Batch
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.memory import to_device

Slots = slice | Tensor  # A run of slots, or of blocks, is read in place, and scattered ones are gathered.


class PagedAttention:
    """It serves all layers of one pass. Queries, keys and values are [heads, rows, dim]."""

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self._batch = batch
        self._cache = cache
        self._masks: dict[int | None, list[Tensor | None]] = {}  # By window, then by segment.
        self._read_blocks: list[Slots] = []
        written = []
        for segment, (_, rows, cached) in zip(batch.segments, batch.spans, strict=True):
            block_starts = np.array(segment.table.blocks)[:, None] * batch.block_tokens
            slots = (block_starts + np.arange(batch.block_tokens)).ravel()[: cached + rows]
            self._read_blocks.append(self._selector(slots[:: batch.block_tokens] // batch.block_tokens))
            written.append(slots[cached:])
        self.write_slots = self._selector(np.concatenate(written))

    def store(self, layer: int, keys: Tensor, values: Tensor) -> None:
        cached_keys, cached_values = self._cache.layer(layer)
        cached_keys[:, self.write_slots] = keys
        cached_values[:, self.write_slots] = values

    def attend(
        self,
        layer: int,
        queries: Tensor,
        window: int | None,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Returns [rows, heads, dim]."""
        keys, values = self._cache.layer(layer)
        if window not in self._masks:
            self._masks[window] = [self._mask(*span, window) for span in self._batch.spans]
        by_segment = queries[None].split_with_sizes([rows for _, rows, _ in self._batch.spans], dim=2)
        outputs = []
        each = zip(by_segment, self._read_blocks, self._batch.spans, self._masks[window], strict=True)
        for q, blocks, (_, rows, cached), mask in each:
            k = self._read(keys, blocks)[None, :, : cached + rows]
            v = self._read(values, blocks)[None, :, : cached + rows]
            if softcap is None and sinks is None:
                outputs.append(_fused(q, k, v, mask, scale))
            else:
                outputs.append(_explicit(q, k, v, mask, scale, softcap, sinks))
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)
        return joined[0].transpose(0, 1)

    def _read(self, stored: Tensor, blocks: Slots) -> Tensor:
        """Whole blocks are gathered several times faster than their slots one by one."""
        size = self._batch.block_tokens
        if isinstance(blocks, slice):
            return stored[:, blocks.start * size : blocks.stop * size]
        return stored.view(len(stored), -1, size, stored.shape[2]).index_select(1, blocks).flatten(1, 2)

    def _selector(self, slots: np.ndarray) -> Slots:
        if (np.diff(slots) == 1).all():
            return slice(int(slots[0]), int(slots[-1]) + 1)
        return to_device(slots, self._cache.device)

    def _mask(self, first_row: int, rows: int, cached: int, window: int | None) -> Tensor | None:
        """[rows, keys], added to the scores. SDPA's own `is_causal` is wrong for queries that follow a cache."""
        batch = self._batch
        if rows == 1 and batch.visible[first_row] > cached and (window is None or cached < window):
            return None
        positions, indices, visible, hidden = (
            np.array(column[first_row : first_row + rows])[:, None]
            for column in (batch.positions, batch.indices, batch.visible, batch.hidden)
        )
        keys = np.arange(cached + rows)
        seen = keys < visible
        if hidden.any():
            seen &= (hidden >> (indices - keys).clip(0, MAX_TREE_NODES)) & 1 == 0
        if window is not None:
            seen &= keys > positions - window
        mask = np.where(seen, np.float32(0), np.float32(-np.inf))
        return to_device(mask, self._cache.device, np.float32).to(self._cache.dtype)


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """[1, heads, rows, dim] in and out. `k` and `v` may have fewer heads."""
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    # cuDNN's kernel is left out, because it builds a plan for each new number of keys, and so at every step.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return grouped_as_rows(q, k, v, mask, scale).reshape(*q.shape[:3], -1)


def grouped_as_rows(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """CUDA's fused kernel that takes a mask takes no shared heads, so a group's heads become more rows of one."""
    group = q.shape[1] // k.shape[1]
    mask = None if mask is None else mask.tile(group, 1)
    return F.scaled_dot_product_attention(q.reshape(*k.shape[:2], -1, q.shape[3]), k, v, mask, scale=scale)


def _explicit(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """For what SDPA lacks: scores squashed by tanh, and a learnt score for each head that attends to nothing."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = (q @ k.mT).float() * (scale or 1 / math.sqrt(q.shape[-1]))
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(dim=-1)[..., : k.shape[2]].to(v.dtype) @ v
