"""What a model's configuration says about where we can run it exactly. A short check at load cannot see these."""

from collections.abc import Collection
from typing import Any

from vla_runtime.errors import DecodeError

ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# These hand their sliding window to the attention function. Others may apply it through their mask alone.
PASS_THEIR_WINDOW = (
    *("mistral", "ministral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "phi3", "starcoder2"),
    *("gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text", "gpt_oss", "olmo3", "cohere2"),
)
DEFAULT_CONTEXT_TOKENS = 2048


def require_attention_only(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise DecodeError(f"{config.model_type} is an encoder-decoder model. Choose a causal language model.")
    # A model that also sees keeps its decoder's settings apart.
    if other := set(getattr(config.get_text_config(), "layer_types", None) or ()) - ATTENTION_LAYERS:
        raise DecodeError(
            f"{config.model_type} models are not supported: the state of their {', '.join(sorted(other))} layers "
            "cannot be rolled back. Choose a model made of attention layers."
        )


def layer_windows(config: Any) -> list[int | None]:
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def context_tokens(config: Any) -> int:
    """The longest sequence for which a cached pass equals the model's plain one."""
    limits = [getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT_TOKENS]
    if config.model_type not in PASS_THEIR_WINDOW:
        limits += filter(None, layer_windows(config))
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        limits.append(config.attention_chunk_size)
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *ropes.values()):  # one setting, or one for each kind of layer
        # Past its original length longrope changes the rotation of every token, cached ones included.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            limits.append(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    return int(min(limits))


def check_ids(tokens: Collection[int], vocabulary: int) -> None:
    """On the host: on a GPU, an index out of range would end every sequence, and the process's use of the device."""
    if len(tokens) and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        outside = next(token for token in tokens if not 0 <= token < vocabulary)
        raise DecodeError(f"Token {outside} is outside the model's vocabulary of {vocabulary}.")
