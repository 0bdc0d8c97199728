"""pi0_fast's weights in transformers' own Gemma and SigLIP. LeRobot's class would run the FAST tokenizer's code."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from vla_policies.tensors import AGAIN, ONE_RUN, weight_files
from vla_policies.weights import build, read_weights, take
from vla_runtime.errors import InputError
from vla_runtime.models.graphs import Function, Record
from vla_runtime.models.weights import WeightFiles

PREFIX = "paligemma_with_expert.paligemma."
VISION_HEADS = 16  # the other sizes are read from the weights


class Network:
    def __init__(self, folder: Path, device: str, dtype: torch.dtype) -> None:
        text, vision, projector = _split(read_weights(folder, device), folder)
        self.decoder = build(transformers.GemmaForCausalLM, _text_config(text), text, folder, device, dtype)
        # LeRobot keeps the eyes in float32, whatever the rest is.
        self._tower = build(transformers.SiglipVisionModel, _vision_config(vision), vision, folder, device, torch.float)
        self._projector = [tensor.to(device, torch.float32) for tensor in projector]
        self.side: int = self._tower.config.image_size
        self.see: Function = self._see

    def record_vision(self, record: Record, cameras: int) -> None:
        self.see = record(self._see, self._projector[0].new_zeros(cameras, 3, self.side, self.side))

    def _see(self, pixels: Tensor) -> Tensor:
        """[cameras, 3, side, side], from -1 to 1 -> their rows of the prompt."""
        return F.linear(self._tower(pixels).last_hidden_state, *self._projector).flatten(0, 1)


def check_shapes(folder: Path) -> int:
    """Raises what `Network` would raise about names and shapes, from the files' headers. Returns the vocabulary."""
    shapes = WeightFiles(weight_files(folder)).shapes
    with torch.device("meta"):
        text, vision, _ = _split({name: torch.empty(shape) for name, shape in shapes.items()}, folder)
        decoder = transformers.GemmaForCausalLM(_text_config(text))
        tower = transformers.SiglipVisionModel(_vision_config(vision))
    for model, weights in ((decoder, text), (tower, vision)):
        needed = {name.removeprefix("vision_model."): tensor.shape for name, tensor in model.state_dict().items()}
        if missing := sorted(needed.keys() - weights.keys()):
            raise InputError(f"{folder} lacks {len(missing)} of its weights, such as {missing[0]}. {AGAIN}")
        if wrong := sorted(name for name, shape in needed.items() if weights[name].shape != shape):
            raise InputError(
                f"{len(wrong)} of the weights in {folder} do not fit its configuration, such as {wrong[0]}. {ONE_RUN}"
            )
    return len(text["lm_head.weight"])


def _split(stored: dict[str, Tensor], folder: Path) -> tuple[dict[str, Tensor], dict[str, Tensor], list[Tensor]]:
    """The weights of the decoder, of the vision tower and of the projector."""
    saved = {name.removeprefix("model.").replace("_orig_mod.", ""): t for name, t in stored.items()}
    weights = take(saved, PREFIX)
    text = {f"model.{name}": tensor for name, tensor in take(weights, "model.language_model.").items()}
    text["lm_head.weight"] = weights.pop("lm_head.weight")
    if "model.embed_tokens.weight" not in text:  # tied, and saved once
        text["model.embed_tokens.weight"] = text["lm_head.weight"].clone()
    vision = {name.removeprefix("vision_model."): t for name, t in take(weights, "model.vision_tower.").items()}
    projector = [weights.pop(f"model.multi_modal_projector.linear.{part}") for part in ("weight", "bias")]
    if spare := sorted([*saved, *weights]):
        raise InputError(f"{folder} has weights that pi0_fast has no place for, such as {spare[0]}.")
    return text, vision, projector


def _text_config(weights: dict[str, Tensor]) -> Any:
    vocabulary, width = weights["lm_head.weight"].shape
    head_width = len(weights["model.layers.0.self_attn.k_proj.weight"])
    return transformers.GemmaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=len(weights["model.layers.0.mlp.up_proj.weight"]),
        num_hidden_layers=_layer_count(weights, "model.layers."),
        num_attention_heads=len(weights["model.layers.0.self_attn.q_proj.weight"]) // head_width,
        num_key_value_heads=1,
        head_dim=head_width,
        tie_word_embeddings=False,
    )


def _vision_config(weights: dict[str, Tensor]) -> Any:
    width, _, patch, _ = weights["embeddings.patch_embedding.weight"].shape
    return transformers.SiglipVisionConfig(  # type: ignore[call-arg]
        hidden_size=width,
        intermediate_size=len(weights["encoder.layers.0.mlp.fc1.weight"]),
        num_hidden_layers=_layer_count(weights, "encoder.layers."),
        num_attention_heads=VISION_HEADS,
        patch_size=patch,
        image_size=patch * math.isqrt(len(weights["embeddings.position_embedding.weight"])),
        vision_use_head=False,
    )


def _layer_count(weights: dict[str, Tensor], prefix: str) -> int:
    return len({name.removeprefix(prefix).partition(".")[0] for name in weights if name.startswith(prefix)})
