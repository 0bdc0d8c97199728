"""A transformer's operations in plain torch."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from vla_runtime.backends.batch import Batch
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.memory import to_device
from vla_runtime.backends.reference.attention import PagedAttention
from vla_runtime.backends.weights import Weights


class TorchInputs:
    """A batch as tensors on the device. This is all that a network with another library's layers needs."""

    def __init__(self, batch: Batch, cache: KVCache) -> None:
        self.batch = batch
        self.cache = cache
        self.attention = PagedAttention(batch, cache)
        self.tokens = to_device(batch.tokens, cache.device)
        self.taps = cache.taps.layers

    def tap(self, layer: int, stream: Tensor) -> None:
        self.cache.states()[self.attention.write_slots, self.taps.index(layer)] = stream.to(self.cache.dtype)

    @cached_property
    def logit_rows(self) -> Tensor:
        return to_device(self.batch.logit_rows, self.cache.device)

    def with_given_embeddings(self, embedded: Tensor) -> Tensor:
        """Puts the rows that came as embeddings into their places among the embedded tokens."""
        for segment, (first_row, _, _) in zip(self.batch.segments, self.batch.spans, strict=True):
            if segment.embeddings is not None:
                embedded[first_row : first_row + segment.embeddings.shape[0]] = segment.embeddings
        return embedded


class TorchOps(TorchInputs):
    def __init__(self, batch: Batch, cache: KVCache, weights: Weights) -> None:
        super().__init__(batch, cache)
        self._weights = weights
        self._sizes = weights.architecture
        cos, sin = self._angles().chunk(2, dim=1)
        self._cos = torch.cat([cos, cos], dim=1)[:, None]  # [rows, 1, head_dim]
        self._signed_sin = torch.cat([-sin, sin], dim=1)[:, None]

    def embed(self) -> Tensor:
        embedded = embed_tokens(self._weights, self.tokens.clamp(min=0), self.cache.dtype)
        return self.with_given_embeddings(embedded).float()

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        if delta is not None:
            stream += delta
        return F.rms_norm(stream, weight.shape, weight, self._sizes.eps).to(self.cache.dtype)

    def add_adaptive_norm(
        self, stream: Tensor, delta: Tensor | None, last_table: Tensor, table: Tensor, steps: Tensor
    ) -> Tensor:
        if delta is not None:
            stream.addcmul_(delta, last_table[steps, 2])
        scale, shift, _ = table[steps].unbind(1)
        return torch.addcmul(shift, F.rms_norm(stream, stream.shape[1:], eps=self._sizes.eps), scale).to(
            self.cache.dtype
        )

    def rotate_and_cache(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> None:
        sizes = self._sizes
        by_head = qkv.view(qkv.shape[0], -1, sizes.head_dim)
        queries_and_keys = by_head[:, : sizes.heads + sizes.kv_heads]
        x = queries_and_keys.float()
        if qk_norm is not None:
            x = F.rms_norm(x, (sizes.head_dim,), eps=sizes.eps)
            x[:, : sizes.heads] *= qk_norm[0]
            x[:, sizes.heads :] *= qk_norm[1]
        swapped_halves = x.roll(sizes.head_dim // 2, dims=2)
        queries_and_keys.copy_(x.mul_(self._cos).addcmul_(swapped_halves, self._signed_sin))
        _, keys, values = by_head.transpose(0, 1).split_with_sizes((sizes.heads, sizes.kv_heads, sizes.kv_heads))
        self.attention.store(layer, keys, values)

    def attend(self, layer: int, qkv: Tensor, window: int | None) -> Tensor:
        by_head = qkv.view(qkv.shape[0], -1, self._sizes.head_dim)
        queries = by_head[:, : self._sizes.heads].transpose(0, 1)
        return self.attention.attend(layer, queries, window).flatten(1)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        activated = F.gelu(gate, approximate="tanh") if self._sizes.gelu else F.silu(gate)
        return activated.mul_(up)

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        return x if len(self.batch.logit_rows) == self.batch.rows else x.index_select(0, self.logit_rows)

    def _angles(self) -> Tensor:
        """[rows, head_dim]: each row's cosines, then its sines."""
        rope = self._weights.rope
        if rope.axes is None or not self.batch.has_rope_positions:
            return rope.table(self.batch.longest)[to_device(self.batch.positions, self.cache.device)]
        positions = self.batch.rope_positions()
        by_frequency = to_device(positions, self.cache.device)[rope.axes.repeat(2)].T
        return rope.table(int(positions.max()) + 1).gather(0, by_frequency)


def embed_tokens(weights: Weights, tokens: Tensor, dtype: torch.dtype) -> Tensor:
    embedded = F.embedding(tokens, weights.embedding).to(dtype)
    scale = weights.architecture.embedding_scale
    return embedded if scale == 1 else embedded * scale
