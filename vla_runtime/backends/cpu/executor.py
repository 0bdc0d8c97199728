"""Runs a pass, from the embeddings to the chosen tokens, with one call of compiled code and none of torch's."""

import struct
from collections.abc import Generator
from functools import cache, partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from vla_runtime.backends.base import Stage
from vla_runtime.backends.batch import Batch
from vla_runtime.backends.cache import KVCache
from vla_runtime.backends.choices import Choices, Sampled
from vla_runtime.backends.cpu.builder import RUN
from vla_runtime.backends.cpu.compile import Library
from vla_runtime.backends.cpu.forward import LAYER, MODEL, PASS, forward_module
from vla_runtime.backends.cpu.packed import PackedLinear
from vla_runtime.backends.reference.backend import TorchExecutor, finish_on_cpu
from vla_runtime.backends.weights import Architecture, Weights

LONG_PROMPT_ROWS = 84  # With more rows of one sequence than this, torch's attention is the faster.
NO_WINDOW = 2**62


@cache
def compiled_pass(sizes: Architecture, bfloat16_embedding: bool, lanes: int) -> Library:
    return Library(forward_module, (sizes, bfloat16_embedding), lanes)


def fits_the_kernels(weights: Weights) -> bool:
    """Inside a layer no product may have padded outputs, and one that adds the residual cannot add a bias too."""
    sizes = weights.architecture
    if sizes.hidden % RUN or sizes.intermediate % RUN:
        return False
    if not all(isinstance(linear, PackedLinear) for linear in weights.linears):
        return False
    return not any(
        layer.qkv.padded or layer.gate_up.padded or layer.down.padded or layer.output.has_bias or layer.down.has_bias
        for layer in weights.layers
    )


class CpuExecutor:
    backend = "cpu"
    padded_rows: tuple[int, ...] = ()
    can_slice = True

    def __init__(self, weights: Weights, cache: KVCache, for_long_prompts: TorchExecutor, method: str) -> None:
        self.method = method
        self._weights = weights
        self._cache = cache
        self._for_long_prompts = for_long_prompts
        self._head = cast(PackedLinear, weights.head)
        self._layer_count = len(weights.layers)
        library = compiled_pass(
            weights.architecture, weights.embedding.dtype == torch.bfloat16, self._head.layout.lanes
        )
        self._forward = library.function("forward", 4)
        # The kernels see only addresses, so each tensor that these two tables name stays an attribute of something.
        self._layers = np.zeros(self._layer_count, [(name, np.int64) for name in LAYER])
        self._model = np.zeros(1, [(name, np.int64) for name in MODEL])
        self._model_address = self._model.ctypes.data
        self._describe_weights()
        self._cache_slots = 0  # Every layer's entry in the table is for a cache of this size.
        self._rope_table = self._scratch = self._logits = torch.empty(0)
        self._room_positions = self._room_rows = self._room_logit_rows = 0
        self._pass_entries = np.empty(0, np.int64).data
        self._pass_address = 0

    def run(self, batch: Batch, choices: Choices, sliced: bool) -> Generator[Stage, None, Sampled]:
        if batch.has_rope_positions or (batch.rows > LONG_PROMPT_ROWS and _has_long_prompt(batch)):
            return (yield from self._for_long_prompts.run(batch, choices, sliced))
        count = len(batch.logit_rows)
        if batch.rows > self._room_rows or count > self._room_logit_rows or batch.longest > self._room_positions:
            self._make_room(batch.rows, count, batch.longest)
        given = _embeddings(batch)
        address = self._pack(batch, choices, 0 if given is None else given.data_ptr())
        if not sliced and self._cache_slots == self._cache.slots:
            self._forward(self._model_address, address, 0, self._layer_count + 1)
        else:
            yield from self._layer_by_layer(address, sliced)
        tokens = self._pass_entries[len(PASS) + count : len(PASS) + 2 * count].tolist()
        if choices.rules or choices.want_probabilities:
            return (yield from finish_on_cpu(self._first_logits(count), choices, tokens, sliced))
        return Sampled(tokens, [], partial(self._first_logits, count))

    def _pack(self, batch: Batch, choices: Choices, given_address: int) -> int:
        """Writes the pass as `forward_module` reads it, and gives its address."""
        entries = [
            *(batch.rows, len(batch.logit_rows), batch.longest, torch.get_num_threads(), given_address),
            *batch.logit_rows,
            *choices.low,
            *choices.high,
            *batch.tokens,
            *batch.indices,
            *batch.positions,
            *batch.visible,
            *batch.hidden,
            *batch.table_starts,
            *batch.blocks,
        ]
        if len(entries) > len(self._pass_entries):
            room = np.empty(2 * len(entries), np.int64)
            self._pass_entries = room.data
            self._pass_address = room.ctypes.data
        struct.Struct(f"{len(entries)}q").pack_into(self._pass_entries, 0, *entries)
        return self._pass_address

    def _layer_by_layer(self, pass_address: int, sliced: bool) -> Generator[Stage, None, None]:
        slots = self._cache.slots
        if self._cache_slots != slots and self._cache.taps.layers:
            self._describe_taps()
        for index in range(self._layer_count):
            if self._cache_slots != slots:
                keys, values = self._cache.layer(index)
                self._layers[["keys", "values", "slots"]][index] = (keys.data_ptr(), values.data_ptr(), keys.shape[1])
            self._forward(self._model_address, pass_address, index, index + 1)
            if sliced:
                yield Stage.SLICE_DONE
        self._cache_slots = slots
        self._forward(self._model_address, pass_address, self._layer_count, self._layer_count + 1)

    def _first_logits(self, count: int) -> Tensor:
        return self._logits[:count, : self._head.out_features]

    def _describe_weights(self) -> None:
        weights = self._weights
        for entry, layer in zip(self._layers, weights.layers, strict=True):
            entry["attention_norm"] = layer.attention_norm.data_ptr()
            entry["mlp_norm"] = layer.mlp_norm.data_ptr()
            entry["qk_norm"] = 0 if layer.qk_norm is None else layer.qk_norm.data_ptr()
            entry["window"] = layer.window or NO_WINDOW
            for name in ("qkv", "output", "gate_up", "down"):
                entry[f"{name}_kernel"], entry[name] = getattr(layer, name).addresses
        self._model["layers"] = self._layers.ctypes.data
        self._model["layer_count"] = self._layer_count
        self._model["embedding"] = weights.embedding.data_ptr()
        self._model["final_norm"] = weights.final_norm.data_ptr()
        self._model["head_kernel"], self._model["head"] = self._head.addresses
        self._model["logit_stride"] = self._head.padded_outputs

    def _describe_taps(self) -> None:
        states = self._cache.states()
        self._model["tap_slot_bytes"] = states[0].nbytes
        for column, layer in enumerate(self._cache.taps.layers):
            if layer == self._layer_count:
                self._model["last_tap"] = states[0, column].data_ptr()
            else:
                self._layers["tap"][layer] = states[0, column].data_ptr()

    def _make_room(self, rows: int, logit_rows: int, positions: int) -> None:
        sizes = self._weights.architecture
        self._rope_table = self._weights.rope.table(positions)
        self._room_positions = len(self._rope_table)
        self._model["rope_table"] = self._rope_table.data_ptr()
        if rows > self._room_rows:
            narrow = max(sizes.hidden, sizes.intermediate, sizes.heads * sizes.head_dim) + 2 * RUN
            wide = max(sizes.qkv_width, 2 * sizes.intermediate)
            # AMX stages six bytes for an input, and a few rows more than there are.
            widths = {"stream": sizes.hidden, "wide": wide, "narrow": narrow, "staged": 2 * narrow}
            self._scratch = torch.empty(rows * sum(widths.values()), dtype=torch.float32, device="cpu")
            self._room_rows = rows
            address = self._scratch.data_ptr()
            for name, width in widths.items():
                self._model[name] = address
                address += 4 * rows * width
        if logit_rows > self._room_logit_rows or not self._room_logit_rows:
            self._logits = torch.empty(logit_rows, self._head.padded_outputs, dtype=torch.float32, device="cpu")
            self._room_logit_rows = logit_rows
            self._model["logits"] = self._logits.data_ptr()


def _has_long_prompt(batch: Batch) -> bool:
    return max(rows for _, rows, _ in batch.spans) > max(LONG_PROMPT_ROWS, 8 * len(batch.spans))


def _embeddings(batch: Batch) -> Tensor | None:
    if not batch.embeddings:
        return None
    joined = batch.embeddings[0] if len(batch.embeddings) == 1 else torch.cat(batch.embeddings)
    return joined.float().contiguous()
