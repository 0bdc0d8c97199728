"""Runs any stock transformers decoder on a ragged batch, by standing in for its attention function."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from vla_runtime.decode.batch import Batch
from vla_runtime.decode.static import StaticBatch

ATTENTION_NAME = "vla_runtime_ragged"


class HookedForward:
    name = "hooked"

    def __init__(self, model: Any) -> None:
        # No mask function is registered under this name, so the model builds no mask and the batch does all masking.
        AttentionInterface.register(ATTENTION_NAME, _attend)
        model.set_attn_implementation(ATTENTION_NAME)
        self.model = model

    def __call__(self, embeddings: Tensor, batch: Batch | StaticBatch) -> Tensor:
        rows = batch.logit_rows if batch.logit_rows is not None else torch.arange(len(embeddings), device=batch.device)
        logits: Tensor = self.model(
            inputs_embeds=embeddings[None],
            position_ids=batch.positions.unsqueeze(-2),
            use_cache=False,
            logits_to_keep=rows,
            ragged_batch=batch,
        ).logits
        return logits[0]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, ragged_batch: Batch, **options: Any
) -> tuple[Tensor, None]:
    settings = [options.get(name) for name in ("scaling", "sliding_window", "softcap", "s_aux")]
    return ragged_batch.attend(module.layer_idx, query, key, value, *settings).contiguous(), None
