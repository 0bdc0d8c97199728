"""Reads SmolVLA's weights into our own transformer."""

from dataclasses import replace
from typing import Any

import torch
import transformers
from lerobot.policies.common.vla_utils import resize_with_pad
from lerobot.policies.smolvla.smolvlm_with_expert import get_intermediate_size, split_hub_reference
from torch import Tensor

from vla_runtime.models import expert_reading
from vla_runtime.models.expert import ActionExpert, PrefixTransformer
from vla_runtime.models.flow import FlowParts
from vla_runtime.models.reader import Architecture, Mismatch, WeightReader
from vla_runtime.models.siglip import Siglip
from vla_runtime.models.tower_sizes import TowerSizes

TEXT = "vlm.model.text_model"


def plain_name(name: str) -> str:
    name = name.replace("_orig_mod.", "").removeprefix("model.").removeprefix("vlm_with_expert.")
    return name.replace("action_time_mlp_", "time_mlp_")


class SmolSenses:
    rows_after_tokens = 1  # The state's.

    def __init__(self, reader: WeightReader, config: Any, backbone: Any, cameras: int, shifted: bool) -> None:
        vision = backbone.vision_config
        hidden = backbone.text_config.hidden_size
        sizes = TowerSizes(
            width=vision.hidden_size,
            mlp_width=vision.intermediate_size,
            layers=vision.num_hidden_layers,
            heads=vision.num_attention_heads,
            patch=vision.patch_size,
        )
        trained_patches = vision.image_size // sizes.patch
        self._tower = Siglip(reader.within("vlm.model.vision_model"), sizes, trained_patches**2, vision.layer_norm_eps)
        self._merged = backbone.scale_factor  # So many patches each way become one row.
        projection = "vlm.model.connector.modality_projection.proj"
        self._project = reader.linear({projection: hidden}, sizes.width * self._merged**2)
        self._state_in = reader.float_linear("state_proj", hidden, config.max_state_dim)
        side = config.resize_imgs_with_padding[0]
        self._patches = side // sizes.patch  # Along a side.
        ids = position_ids(self._patches, self._patches, trained_patches, shifted)
        self._tower.positions = self._tower.positions[ids]
        self.rows = cameras * (self._patches // self._merged) ** 2 + 1
        self.pixel_shape: tuple[int, ...] = (cameras, 3, side, side)

    def pixels(self, frames: Tensor) -> Tensor:
        pixels: Tensor = resize_with_pad(frames.permute(0, 3, 1, 2) / 255, *self.pixel_shape[2:], pad_value=0)
        return pixels.mul_(2).sub_(1)

    def encode(self, pixels: Tensor, states: Tensor) -> Tensor:
        patches = self._tower(pixels.flatten(0, 1))
        cells = self._patches // self._merged
        squares = patches.view(len(patches), cells, self._merged, cells, -1).transpose(2, 3)
        rows = self._project(squares.reshape(len(pixels), self.rows - 1, -1)).float()
        return torch.cat([rows * rows.shape[2] ** 0.5, self._state_in(states)[:, None]], dim=1)


def position_ids(
    rows: int, columns: int, trained_patches: int, shifted: bool, device: torch.device | None = None
) -> Tensor:
    """Each patch takes the position of the trained cell that holds its corner, with transformers' own rounding.

    transformers 4.57 moved each corner back a little, so that one on a cell's edge was `shifted` to the cell before.
    """
    boundaries = torch.arange(1 / trained_patches, 1.0, 1 / trained_patches, device=device)

    def cells(patches: int) -> Tensor:
        places = torch.arange(patches, device=device)
        corners = places / patches * (1 - 1e-6) if shifted else places * (1.0 / torch.tensor(patches))
        return torch.bucketize(corners, boundaries, right=True)

    return (cells(rows)[:, None] * trained_patches + cells(columns)).flatten()


def read_backbone(config: Any) -> Any:
    name, revision = split_hub_reference(config.vlm_model_name)
    return transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)


@torch.no_grad()
def read(reader: WeightReader, config: Any, cameras: int, shifted_patches: bool = False) -> FlowParts:
    backbone = read_backbone(config)
    text = backbone.text_config
    activations = (text.hidden_act, backbone.vision_config.hidden_act)
    if text.model_type != "llama" or activations != ("silu", "gelu_pytorch_tanh"):
        raise Mismatch("its backbone is not built like SmolVLM's")
    depth = min(config.num_vlm_layers, text.num_hidden_layers) if config.num_vlm_layers > 0 else text.num_hidden_layers
    expert_depth = config.num_expert_layers if config.num_expert_layers > 0 else depth
    if depth % expert_depth:
        raise Mismatch("the expert's layers do not divide the backbone's")
    cache_layers = list(range(0, depth, depth // expert_depth))
    every = config.self_attn_every_n_layers
    cross_layers = [n for n in cache_layers if "cross" in config.attention_mode and (every <= 0 or n % every)]
    sizes = Architecture(
        vocabulary=text.vocab_size,
        hidden=text.hidden_size,
        intermediate=text.intermediate_size,
        heads=text.num_attention_heads,
        kv_heads=text.num_key_value_heads,
        head_dim=text.head_dim,
        eps=text.rms_norm_eps,
        embedding_scale=text.hidden_size**0.5,
    )
    prefix = _read_prefix(reader, sizes, cache_layers, cross_layers)
    senses = SmolSenses(reader, config, backbone, cameras, shifted_patches)
    expert = _read_expert(reader, config, sizes, cache_layers, cross_layers)
    reader.tensor(f"{TEXT}.norm.weight", sizes.hidden)  # It is never used, but a whole checkpoint has it.
    unread_layers = [rf"text_model\.layers\.{number}\." for number in range(cache_layers[-1] + 1, depth)]
    reader.require_all_read(except_for=[r"lm_head\.", *unread_layers])
    return FlowParts(
        backend=reader.backend,
        senses=senses,
        prefix=prefix,
        expert=expert,
        shape=(config.chunk_size, config.max_action_dim),
        state_size=config.max_state_dim,
        most_tokens=config.tokenizer_max_length,
        steps=config.num_steps,
        most_guidance=config.rtc_config.max_guidance_weight if config.rtc_config else 0.0,
    )


def _read_prefix(
    reader: WeightReader, sizes: Architecture, cache_layers: list[int], cross_layers: list[int]
) -> PrefixTransformer:
    """The expert's view of the keys depends on no step, so it is worked out once, with the prefix."""
    embedding = reader.embedding(f"{TEXT}.embed_tokens.weight", sizes.vocabulary, sizes.hidden)
    layers = [
        reader.layer(
            f"{TEXT}.layers.{number}",
            sizes,
            lambda name: reader.floats(f"{name}.weight", sizes.hidden),
            keys_only=number == cache_layers[-1],
        )
        for number in range(cache_layers[-1] + 1)
    ]
    width = sizes.kv_heads * sizes.head_dim
    projections = {}
    for index in cross_layers:
        attention = f"lm_expert.layers.{cache_layers.index(index)}.self_attn"
        keys, values = (reader.linear({f"{attention}.{part}_proj": width}, width) for part in "kv")
        projections[index] = (keys, values)
    return PrefixTransformer(weights=reader.transformer(sizes, layers, embedding=embedding), projections=projections)


def _read_expert(
    reader: WeightReader, config: Any, prefix_sizes: Architecture, cache_layers: list[int], cross_layers: list[int]
) -> ActionExpert:
    hidden = int(prefix_sizes.hidden * config.expert_width_multiplier)
    sizes = replace(prefix_sizes, hidden=hidden, intermediate=get_intermediate_size(hidden))

    def norm(name: str) -> Tensor:
        return reader.floats(f"{name}.weight", hidden)

    layers = [
        reader.layer(f"lm_expert.layers.{number}", sizes, norm, cross=index in cross_layers)
        for number, index in enumerate(cache_layers)
    ]
    head = reader.float_linear("action_out_proj", config.max_action_dim, hidden)
    times = expert_reading.embed_times(config.num_steps, hidden, config.min_period, config.max_period)
    action_in, step_biases, action_mlp = expert_reading.action_time_mlp(reader, config.max_action_dim, times)
    return ActionExpert(
        weights=reader.transformer(sizes, layers, final_norm=norm("lm_expert.norm"), head=head),
        cache_layers=cache_layers,
        cross_layers=frozenset(cross_layers),
        is_causal=True,
        action_in=action_in,
        step_biases=step_biases,
        action_mlp=action_mlp,
    )
