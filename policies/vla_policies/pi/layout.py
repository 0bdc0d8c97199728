"""The sizes of a pi0 or pi0.5, and the names of its weights. It needs no torch."""

from dataclasses import dataclass

from vla_runtime.models.tower_sizes import TowerSizes

LANGUAGE = "paligemma.model.language_model"
EXPERT = "gemma_expert.model"
# The table and the head are tied, and a checkpoint may hold either.
EMBEDDINGS = (f"{LANGUAGE}.embed_tokens.weight", "paligemma.lm_head.weight")
# Only a subtask needs a head, and the expert reads no text. Checkpoints differ in which of these they hold.
UNNEEDED = (r"lm_head\.", r"vision_tower\.head\.", r"gemma_expert\.model\.embed_tokens\.")


@dataclass(frozen=True, kw_only=True)
class GemmaSizes:
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class PiSizes:
    is_pi05: bool
    vision: TowerSizes
    prefix: GemmaSizes
    expert: GemmaSizes
    vocabulary: int
    image_side: int
    state_size: int  # This and the next are padded, as the network has them.
    action_size: int


def plain_name(name: str) -> str:
    """Releases of LeRobot and transformers differ in these parts of a weight's name, and torch.compile adds one."""
    name = name.replace("_orig_mod.", "").removeprefix("model.").removeprefix("paligemma_with_expert.")
    return name.replace("vision_tower.vision_model.", "vision_tower.").replace("action_time_mlp_", "time_mlp_")
