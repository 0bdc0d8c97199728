"""A batch padded to one of a few fixed shapes, so that a pass over it can be recorded once and replayed.

Padding repeats a sequence's last row, or the last sequence. It then writes what that row writes, to the same slot, so
it needs no place of its own in the cache, and nothing that it reads can be stale.
"""

import weakref
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vla_runtime.decode.attention import attention
from vla_runtime.decode.batch import Batch
from vla_runtime.decode.cache import KVCache

MAX_ROWS_EACH, MAX_ROWS = 64, 512
MIN_CONTEXT = 128
MAX_GATHERED_TOKENS = 2**17  # a layer's keys and values are copied out of their blocks, for all sequences at once


class Bucket(NamedTuple):
    """Powers of two."""

    sequences: int
    rows: int  # of each
    context: int  # the cached tokens, then the rows
    multimodal: bool


def most_rows_each(sequences: int) -> int:
    return min(MAX_ROWS_EACH, MAX_ROWS // _rounded_up(sequences))


def bucket_for(batch: Batch) -> Bucket | None:
    """None for a pass that is mostly prompts. Its kernels are long, so launching them one by one costs little."""
    rows = _rounded_up(max(map(len, batch.ranges)))
    context = _rounded_up(max(MIN_CONTEXT, rows + max(span.start for span in batch.ranges)))
    bucket = Bucket(_rounded_up(len(batch.ranges)), rows, context, batch.rotary_positions.ndim == 2)
    fits = rows <= most_rows_each(bucket.sequences)
    if not fits or bucket.sequences * context > MAX_GATHERED_TOKENS or any(feed.two_way_rows for feed in batch.feeds):
        return None
    return bucket


class StaticBatch:
    """Its tensors never move, and nothing in a pass depends on their values but through the device."""

    logit_rows = end_position = None

    def __init__(self, bucket: Bucket, cache: KVCache, like: Tensor) -> None:
        count, rows, context, multimodal = self.bucket = bucket
        self._cache, self.device = weakref.proxy(cache), like.device  # the cache holds us, and graphs must end promptly
        self.embeddings = like.new_zeros(count * rows, like.shape[1])
        # All in one tensor, so that they reach the device in one copy.
        sizes = [count * rows * (3 if multimodal else 1), count * rows, count * context, count, count * rows * rows]
        self._numbers = torch.zeros(sum(sizes), dtype=torch.int64, device=like.device)
        positions, places, slots, cached, sees = self._numbers.split_with_sizes(sizes)
        self.positions = positions.view(3, -1) if multimodal else positions
        self._places, self._slots = places.view(count, rows), slots.view(count, context)
        self._cached, self._sees = cached.view(count, 1, 1), sees.view(count, rows, rows)
        self._masks: dict[int | None, Tensor] = {}

    def load(self, embeddings: Tensor, batch: Batch) -> Tensor:
        """Takes in a ragged batch. Returns the rows whose logits it wants."""
        count, rows, context, _ = self.bucket
        lengths = np.array([len(span) for span in batch.ranges])
        which = np.minimum(np.arange(count), len(lengths) - 1)
        within = np.minimum(np.arange(rows), lengths[which, None] - 1)  # [count, rows]
        source = (np.cumsum(lengths) - lengths)[which, None] + within
        cached = np.array([span.start for span in batch.ranges])[which]
        slots, sees = np.empty((count, context), np.int64), np.zeros((count, rows, rows), np.int64)
        for place, (index, start, own) in enumerate(zip(which, cached, within, strict=True)):
            slots[place] = batch.slots[index][start]
            slots[place, :start], slots[place, -rows:] = batch.slots[index][:start], batch.slots[index][start + own]
            sees[place, :, : lengths[index]] = batch.feeds[index].sees[own]
        parts = batch.rotary_positions[..., source], batch.places[source], slots, cached, sees
        self._numbers.copy_(batch.indices(np.concatenate([part.ravel() for part in parts])))
        torch.index_select(embeddings, 0, batch.indices(source.ravel()), out=self.embeddings)
        ends = np.arange(len(lengths)) * rows + lengths
        wanted = [np.arange(end - feed.logit_rows, end) for end, feed in zip(ends, batch.feeds, strict=True)]
        return batch.indices(np.concatenate(wanted))

    def begin_pass(self) -> None:
        self._masks = {}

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
        """As `Batch.attend`, in one call for all sequences."""
        count, rows, _, _ = self.bucket
        stored, written = self._cache.layer(layer, key, value), self._slots[:, -rows:].reshape(-1)
        for whole, new in zip(stored, (key, value), strict=True):
            whole.index_copy_(2, written, new)
        k, v = (whole[0][:, self._slots].transpose(0, 1) for whole in stored)  # [count, heads, context, dim]
        if window not in self._masks:
            self._masks[window] = self._mask(window, query.dtype)
        q = query[0].unflatten(1, (count, rows)).transpose(0, 1)
        mixed = attention(q, k, v, self._masks[window], scale, softcap, sinks)
        return mixed.transpose(1, 2).flatten(0, 1)[None]

    def _mask(self, window: int | None, dtype: torch.dtype) -> Tensor:
        """[count, 1, rows, context], added to the scores."""
        count, rows, context, _ = self.bucket
        earlier = torch.arange(context - rows, device=self.device)
        seen = torch.cat([(earlier < self._cached).expand(-1, rows, -1), self._sees > 0], dim=2)
        if window is not None:
            places = torch.cat([earlier.expand(count, -1), self._places], dim=1)
            seen = seen & (self._places[:, :, None] - places[:, None] < window)
        return torch.zeros_like(seen, dtype=dtype).masked_fill_(~seen, -torch.inf)[:, None]


def _rounded_up(size: int) -> int:
    return 1 << (size - 1).bit_length()
