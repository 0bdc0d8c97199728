"""Runs any other transformers decoder on our batch and our cache, by standing in for its attention function."""

from collections.abc import Generator
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from vla_runtime.backends.base import Backend
from vla_runtime.backends.cache import LayerShape
from vla_runtime.backends.memory import to_device
from vla_runtime.backends.reference.ops import TorchInputs
from vla_runtime.errors import DecodeError
from vla_runtime.models.limits import context_tokens, layer_windows

ATTENTION_NAME = "vla_runtime_paged"


class TransformersNetwork:
    weights = None

    def __init__(self, model: Any, backend: Backend) -> None:
        from transformers import AttentionInterface  # This takes seconds, and every engine imports this module.

        config = model.config.get_text_config()
        # No mask function is registered under this name, so the model builds no mask, and the batch does all masking.
        AttentionInterface.register(ATTENTION_NAME, _attend)
        model.set_attn_implementation(ATTENTION_NAME)
        self._model = model
        # Given only embeddings, Gemma 4 finds the ids again by comparing each row with its whole vocabulary.
        self._embeds_in_each_layer = bool(getattr(config, "hidden_size_per_layer_input", 0))
        self._has_hooks = False
        self.backend = backend
        self.context_tokens = context_tokens(config)
        self.vocabulary, self.hidden_size = map(int, model.get_input_embeddings().weight.shape)
        self.windows = layer_windows(config)
        self.cache_shapes: dict[int, LayerShape] = {}  # The first pass fills it in.
        self.weight_bytes = _bytes_for_a_token(model)

    def forward(self, inputs: TorchInputs, sliced: bool) -> Generator[None, None, Tensor]:
        if not sliced:
            return self._logits(inputs, False)
        # The loop over the layers is transformers' own, so stopping in the middle of it takes a coroutine.
        coroutine = greenlet(self._logits)
        logits: Tensor = coroutine.switch(inputs, True)
        while not coroutine.dead:
            yield
            coroutine.parent = getcurrent()
            logits = coroutine.switch()
        return logits

    def allow_taps(self) -> None:
        """From now on a pass keeps the taps that its cache has. Here the last one comes after the final norm."""
        if self._has_hooks:
            return
        decoder = self._model.get_decoder()
        stacks = [m for m in decoder.modules() if isinstance(m, nn.ModuleList) and len(m) == len(self.windows)]
        if not stacks:
            raise DecodeError(f"The layers of {self._model.config.model_type} models cannot be read by a head drafter.")
        for index, layer in enumerate(stacks[0]):
            layer.register_forward_pre_hook(partial(_tap_input, index), with_kwargs=True)
        decoder.register_forward_hook(partial(_tap_output, len(self.windows)), with_kwargs=True)
        self._has_hooks = True

    @property
    def embedding(self) -> Tensor:
        table: Tensor = self._model.get_input_embeddings().weight
        return table

    def readout(self) -> tuple[Tensor | None, Tensor]:
        return None, self._model.get_output_embeddings().weight

    @torch.inference_mode()
    def embed(self, tokens: Tensor) -> Tensor:
        embedded: Tensor = self._model.get_input_embeddings()(tokens)
        return embedded

    def _logits(self, inputs: TorchInputs, sliced: bool) -> Tensor:
        batch = inputs.batch
        positions = batch.rope_positions() if batch.has_rope_positions else batch.positions
        tokens = inputs.tokens.clamp(min=0)
        if self._embeds_in_each_layer and all(segment.embeddings is None for segment in batch.segments):
            given = {"input_ids": tokens[None]}
        else:
            given = {"inputs_embeds": inputs.with_given_embeddings(self.embed(tokens))[None]}
        logits: Tensor = self._model(
            **given,
            position_ids=to_device(positions, self.backend.device).unsqueeze(-2),
            use_cache=False,
            logits_to_keep=inputs.logit_rows,
            vla_pass=(self, inputs, sliced),
        ).logits
        return logits[0]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    vla_pass: tuple[TransformersNetwork, TorchInputs, bool],
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, rows, dim] in, and [1, rows, heads, dim] out."""
    network, inputs, sliced = vla_pass
    layer = module.layer_idx
    if layer not in inputs.cache.shapes:
        network.cache_shapes[layer] = inputs.cache.shapes[layer] = LayerShape(
            key.shape[1], key.shape[3], value.shape[3]
        )
    inputs.attention.store(layer, key[0], value[0])
    settings = [options.get(name) for name in ("sliding_window", "scaling", "softcap", "s_aux")]
    attended = inputs.attention.attend(layer, query[0], *settings)
    if sliced and (caller := getcurrent().parent) is not None:
        caller.switch()
    return attended[None].contiguous(), None


def _tap_input(layer: int, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    _tap(layer, keywords, arguments[0] if arguments else keywords["hidden_states"])


def _tap_output(layer: int, module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> None:
    _tap(layer, keywords, output[0])


def _tap(layer: int, keywords: dict[str, Any], stream: Tensor) -> None:
    """`stream` is [1, rows, hidden]."""
    if "vla_pass" in keywords and layer in (inputs := keywords["vla_pass"][1]).taps:
        inputs.tap(layer, stream[0])


def _bytes_for_a_token(model: Any) -> int:
    """The weights that a pass of one row reads: every linear layer's, and those of the experts that it is sent to."""
    chosen = getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 0
    experts = sum(stack[:chosen].nbytes for stack in model.parameters() if stack.ndim == 3)
    return int(experts + sum(getattr(module, "weight_bytes", 0) for module in model.modules()))
