"""Which of a checkpoint's settings keep it off the fast path. `vla inspect` reads this too, so it needs no torch."""

from vla_policies.lerobot.checkpoint import Checkpoint
from vla_policies.lerobot.saved import FLOW_TYPES, STATE, TOKENIZER
from vla_policies.lerobot.statistics import NORMALISERS
from vla_policies.lerobot.types import BATCHED_TYPES

UNCOVERED_FLAGS = ("use_visual_memory", "use_proprioceptive_memory", "adapt_to_pi_aloha", "add_image_special_tokens")


def fallback(kind: str) -> str:
    return "LeRobot's network" if kind in BATCHED_TYPES else "LeRobot's own loop, one robot at a time"


def uncovered(checkpoint: Checkpoint) -> str | None:
    """The reason, if there is one."""
    saved = checkpoint.saved
    if saved.type not in BATCHED_TYPES:
        return f"a {saved.type} policy may keep state between calls"
    if saved.type not in FLOW_TYPES:
        return None
    what = _uncovered_setting(checkpoint)
    return what and f"our own transformer does not cover {what}"


def _uncovered_setting(checkpoint: Checkpoint) -> str | None:
    saved = checkpoint.saved
    if flags := [flag for flag in UNCOVERED_FLAGS if saved.config.get(flag)]:
        return flags[0]
    if not saved.config.get("use_cache", True):
        return "use_cache=false"
    size = saved.config.get("resize_imgs_with_padding", [1, 1])
    if not isinstance(size, list) or size != size[::-1]:
        return "frames that are not resized to a square"
    if steps := saved.unusual_steps():
        return f"the processor step {steps[0]}"
    if saved.settings("device_processor").get("float_dtype") not in (None, "float32"):
        return "inputs that are cast with float_dtype"
    tokenizer = saved.settings(TOKENIZER)
    if tokenizer and not (tokenizer.get("truncation", True) and isinstance(tokenizer.get("max_length"), int)):
        return "prompts of any length"
    modes = saved.settings(NORMALISERS[0]).get("norm_map", saved.config.get("normalization_mapping"))
    if isinstance(modes, dict) and modes.get("VISUAL", "IDENTITY") != "IDENTITY":
        return "normalised images"
    if not checkpoint.wiring.cameras or STATE not in checkpoint.wiring.vectors:
        return "a policy with no camera or no state"
    return None
