"""A ragged batch: every sequence's new rows packed end to end, with their positions, cache slots and masks."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.decode.cache import BlockTable, KVCache, Slots


@dataclass(frozen=True)
class Feed:
    """One sequence's rows in a pass. They follow the `table.length` tokens already cached."""

    table: BlockTable
    tokens: list[int]
    logit_rows: int  # logits are wanted for this many of the last rows
    embeddings: Tensor | None = None  # [rows, hidden]: rows that come before `tokens`

    @property
    def rows(self) -> int:
        return len(self.tokens) + (0 if self.embeddings is None else self.embeddings.shape[0])


class Batch:
    def __init__(self, feeds: list[Feed], cache: KVCache, device: torch.device, dtype: torch.dtype) -> None:
        self.cache, self.device, self.dtype = cache, device, dtype
        self._spans: list[tuple[slice, Slots]] = []  # each sequence's rows in the batch, and the slots it attends to
        self._ranges = [(feed.table.length, feed.table.length + feed.rows) for feed in feeds]
        self._masks: dict[int | None, list[Tensor | None]] = {}
        positions: list[int] = []
        logit_rows: list[int] = []
        writes = []
        for feed, (start, stop) in zip(feeds, self._ranges, strict=True):
            cache.reserve(feed.table, stop)
            rows = slice(len(positions), len(positions) + feed.rows)
            positions += range(start, stop)
            logit_rows += range(rows.stop - feed.logit_rows, rows.stop)
            writes.append(feed.table.slots(start, stop))
            self._spans.append((rows, self._on_device(feed.table.slots(0, stop))))
        self.positions, self.end_position = self.indices(positions), max(positions) + 1
        self.logit_rows = None if len(logit_rows) == len(positions) else self.indices(logit_rows)  # None: all
        if len(writes) > 1:
            writes = [[s for run in writes for s in (range(run.start, run.stop) if isinstance(run, slice) else run)]]
        self._write_slots = self._on_device(writes[0])

    def indices(self, values: list[int]) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(self.device)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Caches the new keys and values, then attends. [1, heads, rows, dim] in; [1, rows, heads, dim] out."""
        keys, values = self.cache.write(layer, self._write_slots, key, value)
        if window not in self._masks:
            self._masks[window] = [self._mask(start, stop, window) for start, stop in self._ranges]
        outputs = []
        for (rows, slots), mask in zip(self._spans, self._masks[window], strict=True):
            q, k, v = query if len(self._spans) == 1 else query[:, :, rows], keys[:, :, slots], values[:, :, slots]
            if softcap is None and sinks is None:
                outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True))
            else:
                outputs.append(_explicit_attention(q, k, v, mask, scale, softcap, sinks))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)).transpose(1, 2)

    def _on_device(self, slots: slice | list[int]) -> Slots:
        return slots if isinstance(slots, slice) else self.indices(slots)

    def _mask(self, start: int, stop: int, window: int | None) -> Tensor | None:
        """[rows, stop], added to the scores. SDPA's own `is_causal` is wrong for queries that follow a cache."""
        if stop - start == 1 and (window is None or stop <= window):
            return None
        age = np.arange(start, stop)[:, None] - np.arange(stop)
        hidden = age < 0 if window is None else (age < 0) | (age >= window)
        return torch.from_numpy(np.where(hidden, np.float32(-np.inf), np.float32(0))).to(self.device, self.dtype)


def _explicit_attention(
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
