"""A ragged batch: every sequence's new rows packed end to end, with their positions, cache slots and masks."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.decode.blocks import BLOCK_TOKENS, BlockTable
from vla_runtime.decode.cache import KVCache
from vla_runtime.decode.costs import Load
from vla_runtime.decode.errors import DecodeError

Slots = slice | Tensor  # a run of slots is read in place; scattered ones are gathered


@dataclass(frozen=True)
class Feed:
    """One sequence's rows in a pass. They follow the `table.length` tokens already cached."""

    table: BlockTable
    tokens: list[int]
    logit_rows: int  # logits are wanted for this many of the last rows
    embeddings: Tensor | None = None  # [rows, hidden]: rows that come before `tokens`
    two_way_rows: int = 0  # the sequence's first rows, which all see each other. They come in one feed
    positions: np.ndarray | None = None  # [3, rows]: rotary positions in time, height and width

    @property
    def rows(self) -> int:
        return len(self.tokens) + (0 if self.embeddings is None else self.embeddings.shape[0])


def load_of(feeds: list[Feed]) -> Load:
    """Before the pass, which moves the tables on."""
    rows = logit_rows = context = attended = 0
    for feed in feeds:
        own, cached = feed.rows, feed.table.length
        rows, logit_rows = rows + own, logit_rows + feed.logit_rows
        context, attended = context + cached, attended + own * (cached + own // 2)
    return Load(rows, rows - logit_rows, len(feeds), context, attended)


class Batch:
    def __init__(
        self, feeds: list[Feed], cache: KVCache, device: torch.device, dtype: torch.dtype, pause: Callable[[], None]
    ) -> None:
        self._cache, self.device, self.dtype, self._pause = cache, device, dtype, pause
        self.tables = [feed.table for feed in feeds]
        self.ranges = [range(feed.table.length, feed.table.length + feed.rows) for feed in feeds]  # places
        self._feeds = feeds
        self.end_position = max(span.stop for span in self.ranges)
        self._masks: dict[int | None, list[Tensor | None]] = {}
        wanted: list[int] = []
        rows = 0
        for feed, span in zip(feeds, self.ranges, strict=True):
            if not cache.pool.reserve(feed.table, span.stop):
                raise DecodeError("The KV cache is full.")
            rows += len(span)
            wanted += range(rows - feed.logit_rows, rows)
        self.logit_rows = None if len(wanted) == rows else self.indices(wanted)  # None: all

    @property
    def is_plain(self) -> bool:
        """Each row sees only those before it, and its position is its place in the sequence."""
        return all(feed.positions is None and feed.two_way_rows == 0 for feed in self._feeds)

    @cached_property
    def positions(self) -> Tensor:
        """[rows]; or [3, rows], if a feed brings its own."""
        if all(feed.positions is None for feed in self._feeds):
            return self.indices([position for span in self.ranges for position in span])
        pairs = zip(self._feeds, self.ranges, strict=True)
        parts = [np.tile(span, (3, 1)) if feed.positions is None else feed.positions for feed, span in pairs]
        return torch.from_numpy(np.concatenate(parts, axis=1, dtype=np.int64)).to(self.device)

    def indices(self, values: list[int]) -> Tensor:
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(self.device)

    def cached(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's stored keys and values. Every pass asks once in each layer, so here it may be paused."""
        self._pause()
        return self._cache.layer(layer, key, value)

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
        keys, values = self.cached(layer, key, value)
        keys[:, :, self._write_slots], values[:, :, self._write_slots] = key, value
        if window not in self._masks:
            pairs = zip(self.ranges, self._feeds, strict=True)
            self._masks[window] = [self._mask(span.start, span.stop, window, feed.two_way_rows) for span, feed in pairs]
        outputs = []
        queries = query.split_with_sizes([len(span) for span in self.ranges], dim=2)
        for q, slots, mask in zip(queries, self._read_slots, self._masks[window], strict=True):
            k, v = keys[:, :, slots], values[:, :, slots]
            if softcap is None and sinks is None:
                outputs.append(F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True))
            else:
                outputs.append(_explicit_attention(q, k, v, mask, scale, softcap, sinks))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)).transpose(1, 2)

    @cached_property
    def _slots(self) -> list[np.ndarray]:
        """For each sequence, where each of its positions lies in the cache."""
        within = np.arange(BLOCK_TOKENS)
        return [
            (np.array(table.blocks)[:, None] * BLOCK_TOKENS + within).ravel()[: span.stop]
            for table, span in zip(self.tables, self.ranges, strict=True)
        ]

    @cached_property
    def _read_slots(self) -> list[Slots]:
        return [self._selector(slots) for slots in self._slots]

    @cached_property
    def _write_slots(self) -> Slots:
        return self._selector(
            np.concatenate([slots[span.start :] for slots, span in zip(self._slots, self.ranges, strict=True)])
        )

    def _selector(self, slots: np.ndarray) -> Slots:
        if (np.diff(slots) == 1).all():
            return slice(int(slots[0]), int(slots[-1]) + 1)
        return torch.from_numpy(slots).to(self.device)

    def _mask(self, start: int, stop: int, window: int | None, two_way_rows: int) -> Tensor | None:
        """[rows, stop], added to the scores. SDPA's own `is_causal` is wrong for queries that follow a cache."""
        if stop - start == 1 and (window is None or stop <= window):
            return None
        age = np.arange(start, stop)[:, None] - np.arange(stop)
        hidden = age < 0
        hidden[:, :two_way_rows] = False
        if window is not None:
            hidden |= age >= window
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
