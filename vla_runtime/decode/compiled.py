"""The fused pass with no torch call inside a layer: each layer is one kernel."""

import ctypes
from functools import cache
from itertools import accumulate, chain, repeat
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vla_runtime.decode.batch import Batch
from vla_runtime.decode.fused import FusedForward
from vla_runtime.decode.kernels.builder import RUN
from vla_runtime.decode.kernels.compile import Library
from vla_runtime.decode.kernels.layer_ops import PASS, Sizes, layer_module
from vla_runtime.decode.kernels.packed import PackedLinear

LONG_PROMPT_ROWS = 84  # past this, torch's attention is the faster
NO_WINDOW = 2**62


@cache
def _library(sizes: Sizes, lanes: int) -> Library:
    return Library(layer_module(sizes), lanes)


def _products(fused: FusedForward) -> list[tuple[PackedLinear, ...]]:
    layers = [(layer.qkv, layer.output, layer.gate_up, layer.down) for layer in fused.layers]
    return cast(list[tuple[PackedLinear, ...]], layers)


def _places(batch: Batch) -> tuple[np.ndarray, list[np.ndarray]]:
    """For each row, its place and the address of the slots that it reads, its own last; and the arrays at those."""
    places, arrays = list[tuple[int, int]](), list(batch.slots)
    for feed, span, slots in zip(batch.feeds, batch.ranges, batch.slots, strict=True):
        if feed.parents is not None:
            every = np.concatenate([np.ones((len(span), span.start), bool), feed.sees], axis=1)
            arrays.append(slots[every.nonzero()[1]])
            ends, address = every.sum(axis=1).tolist(), arrays[-1].ctypes.data
            places += [(end - 1, address + 8 * first) for end, first in zip(ends, accumulate([0, *ends]), strict=False)]
        else:
            places += zip(span, repeat(slots.ctypes.data), strict=False)
    return np.array(places, np.int64), arrays


class CompiledForward:
    name = "compiled"

    @staticmethod
    def supports(fused: FusedForward) -> bool:
        """The kernels are for one set of sizes, with no padded outputs; a product adds a bias or the residual."""
        if fused.multimodal or any(layer.qk_norm is not None for layer in fused.layers):
            return False
        products = _products(fused)
        return len({tuple((p.in_features, p.out_features) for p in layer) for layer in products}) == 1 and not any(
            qkv.padded or gate_up.padded or output.padded or output.has_bias or down.has_bias or down.in_features % RUN
            for qkv, output, gate_up, down in products
        )

    def __init__(self, fused: FusedForward) -> None:
        self._fused = fused
        products = _products(fused)
        _, output, _, down = products[0]
        head_dim = output.in_features // fused.heads
        self._sizes = Sizes(down.out_features, down.in_features, fused.heads, fused.kv_heads, head_dim, fused.eps)
        library = _library(self._sizes, down.layout.lanes)
        self._norm, self._layer = map(library.function, ("norm", "layer"))
        self._layers = np.array(
            [
                (
                    layer.attention_norm.data_ptr(),
                    layer.mlp_norm.data_ptr(),
                    layer.window or NO_WINDOW,
                    *chain(*(p.addresses for p in own)),
                )
                for layer, own in zip(fused.layers, products, strict=True)
            ],
            np.int64,
        )
        self._widest = max(self._sizes.hidden, self._sizes.qkv, 2 * self._sizes.intermediate)
        self._head_shaped = torch.empty(1, fused.kv_heads, 0, head_dim, dtype=torch.float32)

    def __call__(self, embeddings: Tensor, batch: Batch) -> Tensor:
        rows, fused, end = embeddings.shape[0], self._fused, batch.end_position
        if not batch.is_plain or max(map(len, batch.ranges)) > max(LONG_PROMPT_ROWS, 8 * len(batch.ranges)):
            return fused(embeddings, batch)
        if embeddings.shape[1] != self._sizes.hidden:
            raise ValueError(f"embeddings of width {embeddings.shape[1]} do not fit a model of {self._sizes.hidden}")
        stream = embeddings.clone(memory_format=torch.contiguous_format)
        # The kernel gets only addresses, so these names keep their memory alive, also through a pause.
        scratch, turns = stream.new_empty(2, rows, self._widest), fused.turn_table(end, stream)
        places, _slots = _places(batch)
        x, inner, threads = stream.data_ptr(), scratch.data_ptr(), torch.get_num_threads()
        one_pass = (ctypes.c_int64 * len(PASS))(
            x, rows, places.ctypes.data, turns.data_ptr(), end, inner, inner + scratch.nbytes // 2, threads
        )
        for layer in self._layers_with_cache(batch):
            batch.pause()
            self._layer(ctypes.addressof(one_pass), *layer)
        self._norm(x, rows, fused.final_norm.data_ptr(), x)
        return fused.head.multiply(stream if batch.logit_rows is None else stream.index_select(0, batch.logit_rows))

    def _layers_with_cache(self, batch: Batch) -> list[tuple[int, ...]]:
        """For each layer, the addresses of its weights' table, its keys and its values, and its count of slots."""
        known: dict[object, list[tuple[int, ...]]] = batch.cache.while_unmoved()
        if self not in known:
            layers: list[tuple[int, ...]] = []
            for index, layer in enumerate(self._layers):
                batch.pause()  # growing a cache takes long
                keys, values = batch.cache.layer(index, self._head_shaped, self._head_shaped)
                layers.append((layer.ctypes.data, keys.data_ptr(), values.data_ptr(), keys.shape[2]))
            known[self] = layers
        return known[self]
