"""A transformer's operations as launches of the Triton kernels. None reads a value back, so a graph can record them."""

import math

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vla_runtime.backends.batch import BLOCK_TOKENS
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.cuda import kernels, sampler
from vla_runtime.backends.cuda.shapes import Shape
from vla_runtime.backends.weights import Weights

NO_WINDOW = 2**30
GATE_BLOCK = 1024
SAMPLER_BLOCK = 4096
ROOMY_SHARED_BYTES = 128 * 1024  # An A100 and an H100 have more than this for a block, and an RTX card has 99 KB.


class CudaOps:
    def __init__(
        self,
        shape: Shape,
        columns: dict[str, Tensor],
        given: Tensor,
        cache: KVCache,
        weights: Weights,
        rope_table: Tensor,
        shared_bytes: int,
        block_tokens: int = BLOCK_TOKENS,
    ) -> None:
        """`columns` are views of the uploaded buffer, and `given` holds the rows that came as embeddings."""
        self.taps = cache.taps.layers
        self._shape = shape
        self._block_tokens = block_tokens
        self._columns = columns
        self._given = given
        self._cache = cache
        self._weights = weights
        self._sizes = weights.architecture
        self._rope_table = rope_table
        self._block_n, self._stages = _key_tiling(self._sizes.head_dim, cache.dtype, shared_bytes)
        self._row_block = next_power_of_2(self._sizes.hidden)
        self._row_warps = min(max(self._row_block // 256, 1), 16)

    def tap(self, layer: int, stream: Tensor) -> None:
        width = self._sizes.hidden
        kernels.tap[(len(stream),)](
            stream,
            self._cache.states(),
            self.taps.index(layer) * width,
            *(self._columns[name] for name in ("indices", "table_starts", "tail")),
            SLOT_WIDTH=len(self.taps) * width,
            WIDTH=width,
            BLOCK=self._row_block,
            BLOCK_TOKENS=self._block_tokens,
            **_options(warps=self._row_warps),
        )

    def embed(self) -> Tensor:
        stream = self._given.new_empty(self._shape.rows, self._sizes.hidden, dtype=torch.float32)
        kernels.embed[(len(stream),)](
            self._columns["tokens"],
            self._weights.embedding,
            self._given,
            stream,
            SCALE=self._sizes.embedding_scale,
            WIDTH=self._sizes.hidden,
            BLOCK=self._row_block,
            **_options(warps=self._row_warps),
        )
        return stream

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        out = torch.empty_like(stream, dtype=self._cache.dtype)
        kernels.add_norm[(len(stream),)](
            stream,
            out if delta is None else delta,
            weight,
            out,
            EPS=self._sizes.eps,
            ADD=delta is not None,
            WIDTH=self._sizes.hidden,
            BLOCK=self._row_block,
            **_options(warps=self._row_warps),
        )
        return out

    def add_adaptive_norm(
        self, stream: Tensor, delta: Tensor | None, last_table: Tensor, table: Tensor, steps: Tensor
    ) -> Tensor:
        out = torch.empty_like(stream, dtype=self._cache.dtype)
        kernels.add_adaptive_norm[(len(stream),)](
            stream,
            out if delta is None else delta,
            last_table,
            table,
            steps,
            out,
            EPS=self._sizes.eps,
            ADD=delta is not None,
            WIDTH=self._sizes.hidden,
            BLOCK=self._row_block,
            **_options(warps=self._row_warps),
        )
        return out

    def rotate_and_cache(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> None:
        sizes = self._sizes
        columns = self._columns
        axes = self._weights.rope.axes
        heads_at_once = 4 if sizes.head_dim >= 64 else 16  # Four narrow heads would leave threads without work.
        head_groups = cdiv(sizes.heads + 2 * sizes.kv_heads, heads_at_once)
        kernels.rotate_and_cache[(len(qkv), head_groups)](
            qkv,
            *self._cache.layer(layer),
            self._cache.slots,
            columns["indices"],
            columns["table_starts"],
            columns["tail"],
            self._rope_table,
            columns["positions" if axes is None else "rope_positions"],
            axes,
            qk_norm,
            EPS=sizes.eps,
            HEADS=sizes.heads,
            KV_HEADS=sizes.kv_heads,
            DIM=sizes.head_dim,
            QK_NORM=qk_norm is not None,
            THREE_AXES=axes is not None,
            HEADS_AT_ONCE=heads_at_once,
            BLOCK_TOKENS=self._block_tokens,
            **_options(warps=2),
        )

    def attend(self, layer: int, qkv: Tensor, window: int | None) -> Tensor:
        sizes = self._sizes
        shape = self._shape
        out = qkv.new_empty(shape.rows, sizes.heads * sizes.head_dim)
        part_count = shape.rows * sizes.heads * shape.splits if shape.splits > 1 else 1
        parts = qkv.new_empty(part_count, sizes.head_dim, dtype=torch.float32)
        log_sums = qkv.new_empty(part_count, dtype=torch.float32)
        names = ("tiles", "indices", "positions", "visible", "hidden", "table_starts", "tail")
        kernels.attend[(shape.tiles, sizes.kv_heads, shape.splits)](
            qkv,
            *self._cache.layer(layer),
            self._cache.slots,
            min(window or NO_WINDOW, NO_WINDOW),
            *(self._columns[name] for name in names),
            out,
            parts,
            log_sums,
            SCALE=math.log2(math.e) / math.sqrt(sizes.head_dim),
            HEADS=sizes.heads,
            KV_HEADS=sizes.kv_heads,
            DIM=sizes.head_dim,
            BLOCK_M=shape.block_m,
            BLOCK_N=self._block_n,
            BLOCK_TOKENS=self._block_tokens,
            num_stages=self._stages,
            **_options(warps=4),
        )
        if shape.splits > 1:
            kernels.join[(shape.rows * sizes.heads,)](
                parts, log_sums, out, shape.splits, DIM=sizes.head_dim, **_options(warps=2)
            )
        return out

    def gate(self, gate_up: Tensor) -> Tensor:
        width = self._sizes.intermediate
        out = gate_up.new_empty(len(gate_up), width)
        kernels.gate[(len(out), cdiv(width, GATE_BLOCK))](
            gate_up, out, WIDTH=width, BLOCK=GATE_BLOCK, GELU=self._sizes.gelu, **_options(warps=4)
        )
        return out

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._columns["logit_rows"])

    def sample(self, logits: Tensor, results: Tensor) -> None:
        """Writes each row's token and probability to `results`, float32 [rows, 2]."""
        rows, vocabulary = logits.shape
        settings = self._columns["settings"]
        tail = self._columns["tail"]
        scores = logits.to(torch.float32, copy=True)
        sampler.edit_logits[(rows,)](scores, settings, tail, VOCABULARY=vocabulary, BLOCK=256, **_options(warps=4))
        sampler.choose[(rows,)](
            scores,
            logits,
            settings,
            tail,
            self._columns["wants_probabilities"],
            results,
            VOCABULARY=vocabulary,
            BLOCK=min(next_power_of_2(vocabulary), SAMPLER_BLOCK),
            **_options(warps=16),
        )


def _key_tiling(head_dim: int, dtype: torch.dtype, shared_bytes: int) -> tuple[int, int]:
    """The keys that attention takes at a time, and its pipeline's stages. More would not fit in shared memory."""
    if dtype == torch.float32:
        return (16, 1) if head_dim == 256 else (32, 2)
    return (32, 2) if head_dim == 256 and shared_bytes < ROOMY_SHARED_BYTES else (64, 2)


def _options(warps: int) -> dict[str, int]:
    """Triton 3.9 warns each user unless a launch says whether to fuse multiplying and adding. Older releases fuse."""
    return {"num_warps": warps, "enable_fp_fusion": True}
