"""Builds our own transformer from a transformers configuration, and weights under their usual names."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from vla_runtime.backends.base import Backend
from vla_runtime.backends.weights import Architecture, LayerWeights, Linear, Rope, Weights
from vla_runtime.common.exclusive import give_way
from vla_runtime.models.limits import context_tokens, layer_windows
from vla_runtime.models.transformer import Transformer

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "qwen2_vl_text", "qwen2_5_vl_text")
ACTIVATIONS = ("silu", "gelu_pytorch_tanh")
ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")
EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
MakeLinear = Callable[[list[str]], Linear]  # Gives one product for the layers with these names, stacked.


def architecture_of(config: Any) -> Architecture | None:
    """None for a model that our transformer does not cover."""
    if config.model_type not in FAMILIES or config.hidden_act not in ACTIVATIONS:
        return None
    if not getattr(config, "is_causal", True):  # With this, transformers lets every token see the later ones.
        return None
    if not config.num_hidden_layers or not config.num_key_value_heads:
        return None
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if config.num_attention_heads % config.num_key_value_heads or not _covers_rope(config, head_dim):
        return None
    return Architecture(
        vocabulary=config.vocab_size,
        hidden=config.hidden_size,
        intermediate=config.intermediate_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        eps=config.rms_norm_eps,
        gelu=config.hidden_act != "silu",
        qk_norm=config.model_type == "qwen3",
        embedding_scale=config.hidden_size**0.5 if config.model_type == "gemma" else 1.0,
    )


def expected_shapes(config: Any, sizes: Architecture) -> dict[str, tuple[int, ...]]:
    """Every weight that such a model has. The kernels read them by address, so none may have another shape."""
    is_qwen2 = config.model_type.startswith("qwen2")
    attention_bias = config.model_type in ("llama", "qwen3", "gemma") and config.attention_bias
    mlp_bias = config.model_type == "llama" and config.mlp_bias
    query_width = sizes.heads * sizes.head_dim
    key_width = sizes.kv_heads * sizes.head_dim
    linears = {
        "self_attn.q_proj": (query_width, sizes.hidden, attention_bias or is_qwen2),
        "self_attn.k_proj": (key_width, sizes.hidden, attention_bias or is_qwen2),
        "self_attn.v_proj": (key_width, sizes.hidden, attention_bias or is_qwen2),
        "self_attn.o_proj": (sizes.hidden, query_width, attention_bias),
        "mlp.gate_proj": (sizes.intermediate, sizes.hidden, mlp_bias),
        "mlp.up_proj": (sizes.intermediate, sizes.hidden, mlp_bias),
        "mlp.down_proj": (sizes.hidden, sizes.intermediate, mlp_bias),
    }
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (sizes.hidden,),
        "post_attention_layernorm.weight": (sizes.hidden,),
    }
    if sizes.qk_norm:
        layer["self_attn.q_norm.weight"] = layer["self_attn.k_norm.weight"] = (sizes.head_dim,)
    for name, (outputs, inputs, has_bias) in linears.items():
        layer[f"{name}.weight"] = (outputs, inputs)
        if has_bias:
            layer[f"{name}.bias"] = (outputs,)
    shapes = {f"model.layers.{n}.{name}": layer[name] for n in range(config.num_hidden_layers) for name in layer}
    shapes[f"{EMBEDDING}.weight"] = shapes[f"{HEAD}.weight"] = (sizes.vocabulary, sizes.hidden)
    shapes["model.norm.weight"] = (sizes.hidden,)
    return shapes


def build_transformer(
    config: Any,
    sizes: Architecture,
    backend: Backend,
    tensors: Mapping[str, Tensor],
    embedding: Tensor,
    linear: MakeLinear,
    rotary: Any = None,
) -> Transformer:
    """`embedding` is already on the device. Only the norms are read from `tensors`.

    `rotary` is a transformers model's own RoPE module. Its frequencies count, since casting the model rounds them.
    """

    def norm(name: str) -> Tensor:
        weight = tensors[f"{name}.weight"].to(backend.device, torch.float32, copy=True)
        return weight + 1 if config.model_type == "gemma" else weight  # Gemma stores the difference from 1.

    layers = []
    for number, window in enumerate(layer_windows(config)):
        give_way()
        attention = f"model.layers.{number}.self_attn"
        mlp = f"model.layers.{number}.mlp"
        layers.append(
            LayerWeights(
                attention_norm=norm(f"model.layers.{number}.input_layernorm"),
                qkv=linear([f"{attention}.{part}_proj" for part in "qkv"]),
                qk_norm=torch.stack([norm(f"{attention}.{part}_norm") for part in "qk"]) if sizes.qk_norm else None,
                output=linear([f"{attention}.o_proj"]),
                mlp_norm=norm(f"model.layers.{number}.post_attention_layernorm"),
                gate_up=linear([f"{mlp}.gate_proj", f"{mlp}.up_proj"]),
                down=linear([f"{mlp}.down_proj"]),
                window=window,
            )
        )
    weights = Weights(
        architecture=sizes,
        embedding=embedding,
        rope=_rope(config, sizes.head_dim, backend.device, rotary),
        layers=layers,
        final_norm=norm("model.norm"),
        head=linear([HEAD]),
    )
    return Transformer(weights, backend, context_tokens(config))


def _covers_rope(config: Any, head_dim: int) -> bool:
    """Our kernels turn all of a head, and read as many angles as that takes."""
    parameters = config.rope_parameters
    if parameters.get("rope_type") not in ROPE_TYPES or parameters.get("partial_rotary_factor", 1) != 1:
        return False
    try:
        return _rope(config, head_dim, torch.device("cpu")).table(1).shape[1] == head_dim
    except Exception:  # A broken setting may raise anything. The reader of transformers' own model then names it.
        return False


def _rope(config: Any, head_dim: int, device: torch.device, rotary: Any = None) -> Rope:
    parameters = config.rope_parameters
    if rotary is not None:
        follows_length = parameters["rope_type"] in ("dynamic", "longrope")  # A long pass has then changed `inv_freq`.
        frequencies = (rotary.original_inv_freq if follows_length else rotary.inv_freq).clone()
        scale = rotary.attention_scaling
    elif parameters["rope_type"] == "default":
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        scale = 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, scale = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    axes = None
    if "_vl_" in config.model_type:
        sections = parameters.get("mrope_section", [16, 24, 24])  # These are transformers' defaults.
        axes = torch.tensor([n % 3 for n, count in enumerate(sections) for _ in range(count)], device=device)
    return Rope(frequencies.to(device, torch.float32), scale, axes)
