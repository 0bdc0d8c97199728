"""Runs a one-layer EAGLE-3 head's greedy drafts on the cpu back end, each as one call of compiled code."""

import math
import struct
from collections.abc import Generator
from functools import cache
from typing import cast

import numpy as np
import torch

from vla_runtime.backends.base import Stage
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.cpu.beam import CANDIDATE_FLOATS
from vla_runtime.backends.cpu.builder import RUN
from vla_runtime.backends.cpu.compile import Library
from vla_runtime.backends.cpu.eagle import CALL, HEAD, EagleShape, eagle_module
from vla_runtime.backends.cpu.executor import NO_WINDOW, fits_the_kernels
from vla_runtime.backends.cpu.layers import COLUMNS
from vla_runtime.backends.cpu.packed import PackedLinear
from vla_runtime.models.heads.eagle import Eagle
from vla_runtime.models.heads.network import WIDTH, HeadNetwork
from vla_runtime.models.heads.passes import Candidates, EagerPasses, Entries, context_batch, context_rows


def can_compile(head: HeadNetwork) -> bool:
    weights = head.weights
    if not isinstance(head, Eagle) or len(weights.layers) > 1 or not fits_the_kernels(weights):
        return False
    is_readable = weights.embedding.dtype in (torch.float32, torch.bfloat16) and head.taps.hidden % RUN == 0
    return is_readable and isinstance(head.fc, PackedLinear) and not head.fc.padded


@cache
def _library(shape: EagleShape, lanes: int) -> Library:
    return Library(eagle_module, (shape,), lanes)


class CompiledPasses(EagerPasses):
    """The kernel sees only addresses, so each tensor that its table names stays an attribute of something."""

    def __init__(self, head: Eagle, cache: KVCache, target_cache: KVCache, max_batch: int) -> None:
        super().__init__(head, cache, target_cache, head.backend)
        self._cache = cache
        self._max_batch = max_batch
        config = head.config
        shape = EagleShape(
            sizes=head.weights.architecture,
            width=WIDTH,
            tap_columns=tuple(head.taps.layers.index(tap) for tap in config.taps),
            tap_hidden=head.taps.hidden,
            bfloat16_embedding=head.weights.embedding.dtype == torch.bfloat16,
            norm_before_residual=config.norm_before_residual,
            norm_output=config.norm_output,
        )
        self._draft = _library(shape, cast(PackedLinear, head.fc).layout.lanes).function("draft", 2)
        self._table = np.zeros(1, [(name, np.int64) for name in HEAD])
        self._table_address = self._table.ctypes.data
        self._describe_weights(head)
        self._allocate_scratch(head, max_batch)
        self._described = (0, 0)  # The slots of the two caches, whose tensors move when they grow.
        self._rope_table = torch.empty(0)
        self._call = np.empty(0, np.int64).data
        self._call_address = 0

    def draft(self, entries: list[Entries], levels: int, least: float) -> Generator[Stage, None, list[Candidates]]:
        """It stops after the level at which no sequence has a path whose probability is `least` or more."""
        if any(own.temperature for own in entries) or not self._fits_the_scratch(entries, levels):
            return (yield from super().draft(entries, levels, least))
        count = len(entries)
        batch = context_batch(self._head, entries, logit_rows=1)
        longest = batch.longest + self._head.room(levels)
        if self._described != (self._cache.slots, self._target_cache.slots) or longest > len(self._rope_table):
            self._describe_caches(longest)
        call = [
            *(batch.rows, count, levels, int(1000 * math.log(max(least, 1e-30))), longest, torch.get_num_threads()),
            *batch.logit_rows,
            *[slot for own in entries for slot in own.slots],
            *[entry for name in COLUMNS for entry in getattr(batch, name)],
            *batch.blocks,
        ]
        if len(call) > len(self._call):
            room = np.empty(2 * len(call), np.int64)
            self._call = room.data
            self._call_address = room.ctypes.data
        struct.Struct(f"{len(call)}q").pack_into(self._call, 0, *call)
        self._draft(self._table_address, self._call_address)
        drafted = self._call[CALL.index("levels")]
        found = self._candidates[: drafted * count].reshape(drafted, count, WIDTH, CANDIDATE_FLOATS)
        candidates: list[Candidates] = found.swapaxes(0, 1).tolist()
        return candidates

    def _fits_the_scratch(self, entries: list[Entries], levels: int) -> bool:
        if len(entries) > self._max_batch or levels > max(self._head.levels):
            return False
        return sum([len(own.tokens) for own in entries]) <= context_rows(self._max_batch)

    def _describe_weights(self, head: Eagle) -> None:
        weights = head.weights
        (layer,) = weights.layers
        tensors = {
            "embedding": weights.embedding,
            "tap_norms": head.tap_norms,
            "input_norm": head.input_norm,
            "token_norm": layer.attention_norm,
            "state_norm": head.state_norm,
            "mlp_norm": layer.mlp_norm,
            "final_norm": weights.final_norm,
            "qk_norm": layer.qk_norm,
            "target_tokens": head.target_tokens,
        }
        for name, tensor in tensors.items():
            self._table[name] = 0 if tensor is None else tensor.data_ptr()
        linears = {name: getattr(layer, name) for name in ("qkv", "output", "gate_up", "down")}
        for name, linear in (linears | {"fc": head.fc, "head": weights.head}).items():
            self._table[f"{name}_kernel"], self._table[name] = cast(PackedLinear, linear).addresses
        self._table["logit_stride"] = cast(PackedLinear, weights.head).padded_outputs
        self._table["window"] = layer.window or NO_WINDOW

    def _allocate_scratch(self, head: Eagle, max_batch: int) -> None:
        sizes = head.weights.architecture
        beam_rows = max_batch * WIDTH
        rows = max(context_rows(max_batch), beam_rows)
        joined = len(head.config.taps) * head.taps.hidden
        narrow = max(joined, 2 * sizes.hidden, sizes.intermediate, sizes.heads * sizes.head_dim) + 2 * RUN
        floats = {
            "stream": rows * sizes.hidden,
            "narrow": rows * narrow,
            "wide": rows * max(sizes.hidden, sizes.qkv_width, 2 * sizes.intermediate),
            "staged": rows * 2 * narrow,  # AMX stages six bytes for an input, and a few rows more than there are.
            "logits": beam_rows * cast(PackedLinear, head.weights.head).padded_outputs,
            "beam_columns": beam_rows * 2 * len(COLUMNS),  # These are int64.
            "scores": beam_rows,
            "candidates": max(head.levels) * beam_rows * CANDIDATE_FLOATS,
        }
        self._scratch = {name: torch.empty(size, dtype=torch.float32, device="cpu") for name, size in floats.items()}
        for name, tensor in self._scratch.items():
            self._table[name] = tensor.data_ptr()
        self._candidates = self._scratch["candidates"].numpy().reshape(-1, WIDTH * CANDIDATE_FLOATS)

    def _describe_caches(self, longest: int) -> None:
        states = self._target_cache.states()
        keys, values = self._cache.layer(0)
        self._rope_table = self._head.weights.rope.table(longest)
        self._table["states"] = states.data_ptr()
        self._table["slot_bytes"] = states[0].nbytes
        self._table["keys"] = keys.data_ptr()
        self._table["values"] = values.data_ptr()
        self._table["slots"] = keys.shape[1]
        self._table["rope_table"] = self._rope_table.data_ptr()
        self._described = (self._cache.slots, self._target_cache.slots)
