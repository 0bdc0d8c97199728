"""A ragged batch: every sequence's new rows packed end to end, with their positions, cache slots and masks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from vla_runtime.decode.attention import attention
from vla_runtime.decode.blocks import BLOCK_TOKENS, BlockTable
from vla_runtime.decode.cache import KVCache
from vla_runtime.decode.costs import Load
from vla_runtime.decode.devices import sent
from vla_runtime.errors import DecodeError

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
    parents: list[int] | None = None  # if its last rows are a tree: the logit row that each of them follows

    @property
    def rows(self) -> int:
        return len(self.tokens) + (0 if self.embeddings is None else self.embeddings.shape[0])

    @cached_property
    def sees(self) -> np.ndarray:
        """[rows, rows]: whether a row comes after another, or is that row."""
        sees, root = np.tri(self.rows, dtype=bool), self.rows - self.logit_rows
        for row, parent in enumerate(self.parents or (), root + 1):
            sees[row, :row] = sees[root + parent, :row]
        return sees

    @property
    def offsets(self) -> np.ndarray:
        """[rows]: how many of the others come before each."""
        return np.arange(self.rows) if self.parents is None else np.asarray(self.sees.sum(axis=1) - 1)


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
        self.cache, self.device, self.dtype, self.pause = cache, device, dtype, pause
        self.ranges = [range(feed.table.length, feed.table.length + feed.rows) for feed in feeds]  # in their tables
        self.feeds = feeds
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
        return all(feed.positions is None and feed.two_way_rows == 0 for feed in self.feeds)

    @cached_property
    def places(self) -> np.ndarray:
        """[rows]: how many tokens of its sequence come before each."""
        return np.concatenate([span.start + feed.offsets for feed, span in zip(self.feeds, self.ranges, strict=True)])

    @cached_property
    def rotary_positions(self) -> np.ndarray:
        """[rows]; or [3, rows], if a feed brings its own."""
        if all(feed.positions is None for feed in self.feeds):
            return self.places
        pairs = zip(self.feeds, self.ranges, strict=True)
        parts = [(np.tile(span, (3, 1)) if f.positions is None else f.positions)[:, f.offsets] for f, span in pairs]
        return np.concatenate(parts, axis=1, dtype=np.int64)

    @cached_property
    def positions(self) -> Tensor:
        return self.indices(self.rotary_positions)

    @cached_property
    def slots(self) -> list[np.ndarray]:
        """For each sequence, where its cached tokens and then its rows lie in the cache."""
        within = np.arange(BLOCK_TOKENS)
        return [
            (np.array(feed.table.blocks)[:, None] * BLOCK_TOKENS + within).ravel()[: span.stop]
            for feed, span in zip(self.feeds, self.ranges, strict=True)
        ]

    def indices(self, values: ArrayLike) -> Tensor:
        return sent(values, self.device)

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
        self.pause()
        keys, values = self.cache.layer(layer, key, value)
        keys[:, :, self._write_slots], values[:, :, self._write_slots] = key, value
        if window not in self._masks:
            self._masks[window] = [self._mask(*pair, window) for pair in zip(self.feeds, self.ranges, strict=True)]
        queries = query.split_with_sizes([len(span) for span in self.ranges], dim=2)
        outputs = [
            attention(q, keys[:, :, slots], values[:, :, slots], mask, scale, softcap, sinks)
            for q, slots, mask in zip(queries, self._read_slots, self._masks[window], strict=True)
        ]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)).transpose(1, 2)

    @cached_property
    def _read_slots(self) -> list[Slots]:
        return [self._selector(slots) for slots in self.slots]

    @cached_property
    def _write_slots(self) -> Slots:
        return self._selector(
            np.concatenate([slots[span.start :] for slots, span in zip(self.slots, self.ranges, strict=True)])
        )

    def _selector(self, slots: np.ndarray) -> Slots:
        return slice(int(slots[0]), int(slots[-1]) + 1) if (np.diff(slots) == 1).all() else self.indices(slots)

    def _mask(self, feed: Feed, span: range, window: int | None) -> Tensor | None:
        """[rows, span.stop], added to the scores. SDPA's own `is_causal` is wrong for queries that follow a cache."""
        if len(span) == 1 and (window is None or span.stop <= window):
            return None
        seen = np.concatenate([np.ones((len(span), span.start), bool), feed.sees], axis=1)
        seen[:, : feed.two_way_rows] = True
        if window is not None:
            places = np.concatenate([np.arange(span.start), span.start + feed.offsets])
            seen &= places[span.start :, None] - places < window
        return sent(np.where(seen, np.float32(0), np.float32(-np.inf)), self.device, np.float32).to(self.dtype)
