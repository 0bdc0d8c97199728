"""Reads pi0's and pi0.5's weights into our own transformer."""

import importlib
from typing import Any

import torch
from lerobot.policies.common.vla_utils import resize_with_pad_torch
from torch import Tensor

from vla_runtime.models import expert_reading
from vla_runtime.models.expert import ActionExpert, PrefixTransformer
from vla_runtime.models.flow import FlowParts
from vla_runtime.models.reader import Architecture, Mismatch, WeightReader
from vla_runtime.models.siglip import Siglip, TowerSizes

# LeRobot's code fixes PaliGemma's sizes, so no config.json has them.
VISION = TowerSizes(width=1152, mlp_width=4304, layers=27, heads=16, patch=14)
VOCABULARY = 257_152
EPS = 1e-6
LANGUAGE = "paligemma.model.language_model"
# Neither transformer writes text, and the expert reads none. Checkpoints differ in which of these they hold.
UNNEEDED = (r"lm_head\.", r"vision_tower\.head\.", r"gemma_expert\.model\.embed_tokens\.")
# A pi0.5 that began as a pi0 may still hold these, and LeRobot skips them.
UNNEEDED_BY_PI05 = (r"^state_proj\.", r"^gemma_expert\.model\..*norm\.weight$")


def plain_name(name: str) -> str:
    """Releases of LeRobot and transformers differ in these parts of a weight's name, and torch.compile adds one."""
    name = name.replace("_orig_mod.", "").removeprefix("model.").removeprefix("paligemma_with_expert.")
    return name.replace("vision_tower.vision_model.", "vision_tower.").replace("action_time_mlp_", "time_mlp_")


class PiSenses:
    rows_after_tokens = 0

    def __init__(self, reader: WeightReader, side: int, cameras: int, hidden: int) -> None:
        patches = (side // VISION.patch) ** 2
        self._tower = Siglip(reader.within("vision_tower"), VISION, patches, EPS)
        self._project = reader.linear({"multi_modal_projector.linear": hidden}, VISION.width, bias=True)
        self.rows = cameras * patches
        self.pixel_shape: tuple[int, ...] = (cameras, 3, side, side)

    def pixels(self, frames: Tensor) -> Tensor:
        pixels = frames / 255
        if pixels.shape[1:3] != self.pixel_shape[2:]:
            pixels = resize_with_pad_torch(pixels, *self.pixel_shape[2:])
        return pixels.mul_(2).sub_(1).permute(0, 3, 1, 2)

    def encode(self, pixels: Tensor, states: Tensor) -> Tensor:
        rows: Tensor = self._project(self._tower(pixels.flatten(0, 1)))
        return rows.reshape(len(pixels), self.rows, -1)


def read(reader: WeightReader, config: Any, cameras: int) -> FlowParts:
    modeling = importlib.import_module(f"lerobot.policies.{config.type}.modeling_{config.type}")
    prefix_sizes = modeling.get_gemma_config(config.paligemma_variant)
    height, width = config.image_resolution
    if height != width:
        raise Mismatch("its images are not square")
    prefix = _read_prefix(reader, prefix_sizes)
    senses = PiSenses(reader.within("paligemma.model"), height, cameras, prefix_sizes.width)
    expert = _read_expert(reader, config, modeling.get_gemma_config(config.action_expert_variant))
    reader.tensor(f"{LANGUAGE}.norm.weight", prefix_sizes.width)  # It is never used, but a whole checkpoint has it.
    reader.require_all_read(except_for=UNNEEDED + (UNNEEDED_BY_PI05 if config.type == "pi05" else ()))
    return FlowParts(
        backend=reader.backend,
        senses=senses,
        prefix=prefix,
        expert=expert,
        shape=(config.chunk_size, config.max_action_dim),
        state_size=config.max_state_dim,
        most_tokens=config.tokenizer_max_length,
        steps=config.num_inference_steps,
        most_guidance=config.rtc_config.max_guidance_weight if config.rtc_config else 0.0,
    )


def _architecture(gemma: Any, vocabulary: int) -> Architecture:
    return Architecture(
        vocabulary=vocabulary,
        hidden=gemma.width,
        intermediate=gemma.mlp_dim,
        heads=gemma.num_heads,
        kv_heads=gemma.num_kv_heads,
        head_dim=gemma.head_dim,
        eps=EPS,
        gelu=True,
        embedding_scale=gemma.width**0.5,
    )


def _read_prefix(reader: WeightReader, gemma: Any) -> PrefixTransformer:
    table = f"{LANGUAGE}.embed_tokens.weight"
    # The table and the head are tied, and a checkpoint may hold either.
    embedding = reader.embedding(table if table in reader else "paligemma.lm_head.weight", VOCABULARY, gemma.width)
    sizes = _architecture(gemma, VOCABULARY)
    layers = [
        reader.layer(
            f"{LANGUAGE}.layers.{number}",
            sizes,
            lambda name: 1 + reader.floats(f"{name}.weight", sizes.hidden),
            keys_only=number == gemma.depth - 1,
        )
        for number in range(gemma.depth)
    ]
    return PrefixTransformer(weights=reader.transformer(sizes, layers, embedding=embedding))


@torch.no_grad()
def _read_expert(reader: WeightReader, config: Any, gemma: Any) -> ActionExpert:
    sizes = _architecture(gemma, 1)
    times = expert_reading.embed_times(config.num_inference_steps, sizes.hidden, config.min_period, config.max_period)
    if config.type == "pi05":
        return expert_reading.adaptive_expert(
            reader, "gemma_expert.model", sizes, gemma.depth, config.max_action_dim, times
        )

    def norm(name: str) -> Tensor:
        return 1 + reader.floats(f"{name}.weight", sizes.hidden)

    layers = [reader.layer(f"gemma_expert.model.layers.{number}", sizes, norm) for number in range(gemma.depth)]
    head = reader.float_linear("action_out_proj", config.max_action_dim, sizes.hidden)
    action_in, step_biases, action_mlp = expert_reading.action_time_mlp(reader, config.max_action_dim, times)
    return ActionExpert(
        weights=reader.transformer(sizes, layers, final_norm=norm("gemma_expert.model.norm"), head=head),
        cache_layers=list(range(gemma.depth)),
        action_in=action_in,
        step_biases=step_biases,
        action_mlp=action_mlp,
        state_in=reader.float_linear("state_proj", sizes.hidden, config.max_state_dim),
    )
