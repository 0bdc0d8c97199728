"""Our own decoder: Llama, Mistral, Qwen 2 and 3, Gemma. It is the same class for a target and for a draft model."""

from collections.abc import Generator
from typing import cast

import torch
from torch import Tensor

from vla_runtime.backends.base import Backend, Ops
from vla_runtime.backends.cache import LayerShape
from vla_runtime.backends.reference.ops import embed_tokens
from vla_runtime.backends.weights import Weights


class Transformer:
    def __init__(self, weights: Weights, backend: Backend, context_tokens: int) -> None:
        sizes = weights.architecture
        self.weights = weights
        self.backend = backend
        self.context_tokens = context_tokens
        self.vocabulary = sizes.vocabulary
        self.hidden_size = sizes.hidden
        self.windows = [layer.window for layer in weights.layers]
        shape = LayerShape(sizes.kv_heads, sizes.head_dim, sizes.head_dim)
        self.cache_shapes = dict.fromkeys(range(len(weights.layers)), shape)
        self.weight_bytes = sum(linear.weight_bytes for linear in weights.linears)

    def forward(self, ops: Ops, sliced: bool) -> Generator[None, None, Tensor]:
        """Each block's output, `delta`, joins the residual stream in the next norm, which saves a kernel."""
        layers = self.weights.layers
        stream = ops.embed()
        delta = None
        taps_the_end = len(layers) in ops.taps
        for index, layer in enumerate(layers):
            qkv = layer.qkv(ops.add_norm(stream, delta, layer.attention_norm))
            if index in ops.taps:
                ops.tap(index, stream)
            ops.rotate_and_cache(index, qkv, layer.qk_norm)
            attended = ops.attend(index, qkv, layer.window)
            if index == len(layers) - 1 and not taps_the_end:
                # A row that needs no logits has now left all that it owes in the cache.
                stream = ops.keep_logit_rows(stream)
                attended = ops.keep_logit_rows(attended)
            gate_up = layer.gate_up(ops.add_norm(stream, layer.output(attended), layer.mlp_norm))
            delta = layer.down(ops.gate(gate_up))
            if sliced:
                yield
        final = ops.add_norm(stream, delta, self.weights.final_norm)
        if taps_the_end:
            ops.tap(len(layers), stream)
            final = ops.keep_logit_rows(final)
        logits: Tensor = self.weights.head(final)
        return logits

    def allow_taps(self) -> None:
        """Its own pass keeps whatever taps the cache has."""

    @property
    def embedding(self) -> Tensor:
        return self.weights.embedding

    def readout(self) -> tuple[Tensor | None, Tensor]:
        """What turns the last tap into logits: an RMS norm's weight, and a matrix, [vocabulary, hidden]."""
        return self.weights.final_norm, cast(Tensor, self.weights.head.weight)

    @torch.inference_mode()
    def embed(self, tokens: Tensor) -> Tensor:
        return embed_tokens(self.weights, tokens, self.backend.dtype)
