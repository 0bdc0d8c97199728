"""The compiled operations one by one, for a head drafter, whose layers the whole compiled pass does not cover."""

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.batch import Batch
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.cpu.compile import Library
from vla_runtime.backends.cpu.executor import NO_WINDOW
from vla_runtime.backends.cpu.layers import COLUMNS
from vla_runtime.backends.weights import Weights

ADVANCED = [COLUMNS.index(name) for name in ("indices", "visible")]


class CpuDraftBuffer:
    """It is its own `ops`. The kernels see only addresses, so every tensor must be contiguous float32 of its width."""

    tokens: Tensor

    def __init__(self, weights: Weights, cache: KVCache, library: Library) -> None:
        self.ops = self
        self._weights = weights
        self._sizes = weights.architecture
        self._cache = cache
        self._library = library
        self._norm = library.function("norm", 4)
        self._gate = library.function("gate", 3)
        self._rotate_and_cache = library.function("rotate_and_cache", 8)
        self._attend = library.function("attend", 9)

    def load(self, batch: Batch) -> None:
        self._rows = batch.rows
        self._longest = batch.longest
        self._logit_rows = batch.logit_rows
        entries = [entry for name in COLUMNS for entry in getattr(batch, name)]
        self._entries = np.array(entries + batch.blocks, np.int64)
        self._address = self._entries.ctypes.data
        self._columns = self._entries[: len(entries)].reshape(len(COLUMNS), -1)
        self.tokens = torch.from_numpy(self._columns[COLUMNS.index("tokens")])

    def descend(self, width: int, hidden: Tensor) -> None:
        self._columns[ADVANCED] += width
        self._columns[COLUMNS.index("positions")] += 1
        self._columns[COLUMNS.index("hidden")] = hidden.numpy()
        self._longest += width

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        if delta is not None:
            stream += delta
        out = torch.empty_like(stream)
        self._norm(_address(stream, self._sizes.hidden), len(stream), weight.data_ptr(), out.data_ptr())
        return out

    def rotate_and_cache(self, layer: int, qkv: Tensor, qk_norm: Tensor | None) -> None:
        table = self._weights.rope.table(self._longest)
        norm = 0 if qk_norm is None else qk_norm.data_ptr()
        self._rotate_and_cache(*self._attention_arguments(layer, qkv), table.data_ptr(), norm)

    def attend(self, layer: int, qkv: Tensor, window: int | None) -> Tensor:
        out = qkv.new_empty(self._rows, self._sizes.heads * self._sizes.head_dim)
        self._attend(*self._attention_arguments(layer, qkv), window or NO_WINDOW, self._longest, out.data_ptr())
        return out

    def gate(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), self._sizes.intermediate)
        self._gate(_address(gate_up, 2 * self._sizes.intermediate), len(out), out.data_ptr())
        return out

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        return x if len(self._logit_rows) == self._rows else x.index_select(0, torch.tensor(self._logit_rows))

    def _attention_arguments(self, layer: int, qkv: Tensor) -> tuple[int, ...]:
        assert len(qkv) == self._rows
        keys, values = self._cache.layer(layer)
        address = _address(qkv, self._sizes.qkv_width)
        return address, self._rows, self._address, keys.data_ptr(), values.data_ptr(), keys.shape[1]


def _address(rows: Tensor, width: int) -> int:
    if rows.shape[1] != width or rows.dtype != torch.float32 or not rows.is_contiguous():
        raise TypeError(f"expected contiguous float32 [rows, {width}], got {rows.dtype} {list(rows.shape)}")
    return rows.data_ptr()
