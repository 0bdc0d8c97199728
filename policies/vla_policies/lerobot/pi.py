"""Reads LeRobot's pi0 and pi0.5 into our own transformer, with the sizes that LeRobot gives them."""

import importlib
from dataclasses import replace
from typing import Any

from lerobot.policies.common.vla_utils import resize_with_pad_torch
from torch import Tensor

from vla_policies.pi.layout import UNNEEDED, GemmaSizes, PiSizes, plain_name
from vla_policies.pi.network import read_parts
from vla_runtime.models.flow import FlowParts
from vla_runtime.models.reader import Mismatch, WeightReader
from vla_runtime.models.tower_sizes import TowerSizes

__all__ = ["plain_name", "read"]

# LeRobot's code fixes PaliGemma's sizes, so no config.json has them.
VISION = TowerSizes(width=1152, mlp_width=4304, layers=27, heads=16, patch=14)
VOCABULARY = 257_152
# A pi0.5 that began as a pi0 may still hold these, and LeRobot skips them.
UNNEEDED_BY_PI05 = (r"^state_proj\.", r"^gemma_expert\.model\..*norm\.weight$")


def read(reader: WeightReader, config: Any, cameras: int, writes: bool = False) -> FlowParts:
    modeling = importlib.import_module(f"lerobot.policies.{config.type}.modeling_{config.type}")
    height, width = config.image_resolution
    if height != width:
        raise Mismatch("its images are not square")
    sizes = PiSizes(
        is_pi05=config.type == "pi05",
        vision=VISION,
        prefix=_gemma_sizes(modeling.get_gemma_config(config.paligemma_variant)),
        expert=_gemma_sizes(modeling.get_gemma_config(config.action_expert_variant)),
        vocabulary=VOCABULARY,
        image_side=height,
        state_size=config.max_state_dim,
        action_size=config.max_action_dim,
    )
    parts = read_parts(
        reader,
        sizes,
        cameras=cameras,
        resize=_resize,
        chunk_steps=config.chunk_size,
        most_tokens=config.tokenizer_max_length,
        denoising_steps=config.num_inference_steps,
        periods=(config.min_period, config.max_period),
        writes=writes,
    )
    reader.require_all_read(except_for=UNNEEDED + (UNNEEDED_BY_PI05 if sizes.is_pi05 else ()))
    return replace(parts, most_guidance=config.rtc_config.max_guidance_weight if config.rtc_config else 0.0)


def _gemma_sizes(gemma: Any) -> GemmaSizes:
    return GemmaSizes(
        width=gemma.width,
        mlp_width=gemma.mlp_dim,
        layers=gemma.depth,
        heads=gemma.num_heads,
        kv_heads=gemma.num_kv_heads,
        head_dim=gemma.head_dim,
    )


def _resize(frames: Tensor, side: int) -> Tensor:
    resized: Tensor = resize_with_pad_torch(frames / 255, side, side)
    return resized
