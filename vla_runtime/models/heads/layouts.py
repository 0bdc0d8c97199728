"""Turns a head's config.json into a HeadConfig.

There are two layouts. vllm-project/speculators nests the layer's settings in `transformer_layer_config`. The others
are flat: SafeAILab, SpecForge and z-lab add their keys to a Llama's or a Qwen 3's configuration.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from vla_runtime.errors import one_line
from vla_runtime.models.building import architecture_of
from vla_runtime.models.heads.config import HeadConfig, Target
from vla_runtime.models.limits import layer_windows

Settings = Mapping[str, Any]
Kind = Literal["eagle3", "dflash"]

OUR_KEY = "vla_runtime"
FORMAT_VERSION = 1
NESTED_LAYER = "transformer_layer_config"
EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"
NORM_FLAGS = ("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")
FLAT_CLASSES: dict[str, Kind] = {
    "LlamaForCausalLM": "eagle3",  # SafeAILab keeps the target's class name.
    "LlamaForCausalLMEagle3": "eagle3",
    "Eagle3LlamaForCausalLM": "eagle3",
    "DFlashDraftModel": "dflash",
}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
OPTIONAL_SIZES = ("num_key_value_heads", "head_dim", "max_position_embeddings")
ARITHMETIC = ("hidden_act", "rms_norm_eps", "attention_bias", "rope_theta", "rope_scaling", "rope_parameters")
QWEN_WINDOWS = ("layer_types", "sliding_window", "use_sliding_window", "max_window_layers")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")  # The others depend on the sequence's length, or on its images.
# Other trainers and servers give these settings a meaning. Each may be absent, or have the value that changes nothing.
NEUTRAL_VALUES: dict[str, Any] = {
    "attention_mode": "gqa",
    "attention_multiplier": None,
    "attention_sink_bias": False,
    "attn_logit_softcapping": 0,
    "embedding_multiplier": 1,
    "final_logit_softcapping": 0,
    "input_embedding_scale": 1,
    "is_neox_style": True,
    "logit_scale": 1,
    "next_layer_regular": True,
    "output_multiplier": 1,
    "parallel_draft_step": 1,
    "parallel_drafting": False,
    "partial_rotary_factor": 1,
    "projector_type": None,
    "pure_draft_prefix_len": 0,
    "quantization_config": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "shift_label": False,
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "use_swa": False,
}
# These sections hold nothing but the algorithm's own settings, so a key that is unknown there is a variant.
SECTION_KEYS = {
    "eagle_config": (EAGLE_TAPS, *NORM_FLAGS),
    "dflash_config": ("target_layer_ids", "mask_token_id", "block_size", "causal", "sample_from_anchor"),
}


class Unusable(Exception):
    """Its message is only the cause. The caller names the head."""


@dataclass(frozen=True, kw_only=True)
class IntendedTarget:
    """What a config.json says of the model that its head was made for. Not every layout records each."""

    name: str | None
    layers: int | None
    hidden: int
    vocabulary: int


def describes_head(settings: Settings) -> bool:
    """Variants that we do not run count too, so that they are refused as heads and not loaded as language models."""
    if any(key in settings for key in ("speculators_model_type", "draft_vocab_size", "num_target_layers")):
        return True
    if any(key in settings for key in SECTION_KEYS):
        return True
    return any(word in str(settings.get("architectures")).lower() for word in ("eagle3", "dflash"))


def intended_target(settings: Settings) -> IntendedTarget:
    ours = _section(settings, OUR_KEY)
    if ours and ours.get("format_version") != FORMAT_VERSION:
        raise Unusable(
            f"its format_version is {ours.get('format_version')!r}, and this release reads {FORMAT_VERSION}. "
            "Upgrade vla-runtime"
        )
    _kind(settings)
    layer = _layer_settings(settings)
    name = _section(_section(settings, "speculators_config"), "verifier").get("name_or_path")
    return IntendedTarget(
        name=name if isinstance(name, str) and name else None,
        layers=_optional_count(ours, "target_layers") or _optional_count(settings, "num_target_layers"),
        hidden=_optional_count(settings, "target_hidden_size") or _count(layer, "hidden_size"),
        vocabulary=_count(layer, "vocab_size"),
    )


def draft_vocabulary(settings: Settings) -> int:
    return _optional_count(settings, "draft_vocab_size") or _count(_layer_settings(settings), "vocab_size")


def head_config(settings: Settings, target: Target) -> HeadConfig:
    kind = _kind(settings)
    _refuse_variants(settings)
    layer = _layer(settings, kind)
    return _eagle3(settings, layer, target) if kind == "eagle3" else _dflash(settings, layer, target)


def is_nested(settings: Settings) -> bool:
    return "speculators_model_type" in settings


def _kind(settings: Settings) -> Kind:
    if is_nested(settings):
        name = settings["speculators_model_type"]
        if name in ("eagle3", "dflash"):
            return "eagle3" if name == "eagle3" else "dflash"
    else:
        classes = settings.get("architectures")
        name = classes[0] if isinstance(classes, list) and classes else None
        if isinstance(name, str) and name in FLAT_CLASSES:
            return FLAT_CLASSES[name]
    raise Unusable(f"its type is {name!r}, and only EAGLE-3 and DFlash heads are supported")


def _eagle3(settings: Settings, layer: Any, target: Target) -> HeadConfig:
    section = _section(settings, "eagle_config")
    if section.get(EAGLE_TAPS):
        # SpecForge and SGLang number a stream by the layer that it leaves, and vLLM by the layer that it enters.
        taps = tuple(number + 1 for number in _layer_ids(section, EAGLE_TAPS))
    elif settings.get(EAGLE_TAPS):
        taps = _layer_ids(settings, EAGLE_TAPS)
    else:
        taps = (2, target.layers // 2, target.layers - 3)
    flags = {name: _flag(settings, name) or _flag(section, name) for name in NORM_FLAGS}
    if flags["norm_before_fc"] and flags["fc_norm"]:
        raise Unusable("it sets both norm_before_fc and fc_norm, which exclude each other")
    if _layer_settings(settings).get("is_causal") is False:
        raise Unusable("it sets is_causal to False, and an EAGLE-3 head's attention is causal")
    return HeadConfig(
        kind="eagle3",
        layer=layer,
        taps=taps,
        is_foreign=OUR_KEY not in settings,
        norm_before_fc=flags["norm_before_fc"],
        fc_norm=flags["fc_norm"],
        norm_before_residual=flags["norm_before_residual"],
        norm_output=flags["norm_output"],
    )


def _dflash(settings: Settings, layer: Any, target: Target) -> HeadConfig:
    merged = {**_layer_settings(settings), **settings, **_section(settings, "dflash_config")}
    if is_nested(settings):
        taps = _layer_ids(settings, "aux_hidden_state_layer_ids")
    else:
        taps = _flat_dflash_taps(merged, layer.num_hidden_layers, target)
    block_size = _count(merged, "block_size")
    sample_from_anchor = _flag(merged, "sample_from_anchor")
    if block_size == 1 and not sample_from_anchor:
        raise Unusable("its block_size is 1, which leaves no row to guess a token")
    mask_token = merged.get("mask_token_id")
    if type(mask_token) is not int or not 0 <= mask_token < layer.vocab_size:
        raise Unusable(f"its mask_token_id is {mask_token!r}, which is none of the {layer.vocab_size} tokens")
    windows = layer_windows(layer)
    if any(window is not None and window < block_size for window in windows):
        raise Unusable(f"its sliding_window is shorter than its block of {block_size} rows, which is not supported")
    sliding_is_causal = not _flag(merged, "sliding_window_non_causal")
    for key in ("causal", "is_causal"):
        if merged.get(key) is not None:
            sliding_is_causal = _flag(merged, key)
            if sliding_is_causal and None in windows:
                raise Unusable(f"it sets {key}, and a causal block is supported only in layers with a sliding window")
    return HeadConfig(
        kind="dflash",
        layer=layer,
        taps=taps,
        is_foreign=OUR_KEY not in settings,
        block_size=block_size,
        mask_token=mask_token,
        sample_from_anchor=sample_from_anchor,
        sliding_is_causal=sliding_is_causal,
    )


def _flat_dflash_taps(settings: Settings, head_layers: int, target: Target) -> tuple[int, ...]:
    """These ids name the layer that a stream leaves. By default there is one for each layer of the head."""
    if settings.get("target_layer_ids") is not None:
        ids = _layer_ids(settings, "target_layer_ids")
    elif head_layers == 1:
        ids = (target.layers // 2,)
    else:
        ids = tuple(round(1 + n * (target.layers - 4) / (head_layers - 1)) for n in range(head_layers))
    if max(ids) == target.layers - 1:
        raise Unusable(
            f"it reads the output of the last layer of {target.name}, which transformers gives after the final norm "
            "and the servers before it, and it does not say which it was trained on"
        )
    return tuple(number + 1 for number in ids)


def _layer(settings: Settings, kind: Kind) -> Any:
    """Only the keys that we know reach transformers, so that `auto_map` and the like have no effect."""
    from transformers import Qwen3Config  # This takes seconds, and every engine imports this module.

    source = _layer_settings(settings)
    # A flat EAGLE-3 head has a Llama layer, whichever model_type was copied from its target.
    family = source.get("model_type", "qwen3") if is_nested(settings) or kind == "dflash" else "llama"
    if family not in ("llama", "qwen3"):
        raise Unusable(f"its layers are of the type {family!r}, and only llama and qwen3 are supported")
    chosen: dict[str, Any] = {key: _count(source, key) for key in SIZES}
    chosen |= {key: _count(source, key) for key in OPTIONAL_SIZES if source.get(key) is not None}
    chosen |= {key: source[key] for key in ARITHMETIC if source.get(key) is not None}
    try:
        if family == "qwen3":
            layer: Any = Qwen3Config(**chosen, **{key: source[key] for key in QWEN_WINDOWS if key in source})
        else:
            layer = _llama_layer(chosen, source, kind)
    except Exception as error:  # A broken setting may raise anything.
        raise Unusable(f"its layer's settings are invalid ({one_line(error)})") from error
    _check_layer(layer)
    return layer


def _llama_layer(chosen: dict[str, Any], source: Settings, kind: Kind) -> Any:
    """A sliding_window counts only where layer_types asks for it, since many heads copy one from their target."""
    from transformers import LlamaConfig, Qwen3Config

    layer_types = source.get("layer_types") or ["full_attention"] * chosen["num_hidden_layers"]
    window = source.get("sliding_window") if "sliding_attention" in layer_types else None
    layer: Any = LlamaConfig(**chosen, mlp_bias=source.get("mlp_bias") or False)
    if kind == "dflash":  # Its attention normalises queries and keys, whatever the type of its configuration.
        sizes = {"head_dim": layer.head_dim, "num_key_value_heads": layer.num_key_value_heads}
        layer = Qwen3Config(**(chosen | sizes))
    layer.layer_types = layer_types
    layer.sliding_window = window
    return layer


def _check_layer(layer: Any) -> None:
    kinds = layer.layer_types
    if len(kinds) != layer.num_hidden_layers or any(k not in ("full_attention", "sliding_attention") for k in kinds):
        raise Unusable(f"its layer_types must be full_attention or sliding_attention for each layer, and are {kinds}")
    if "sliding_attention" in kinds and (type(layer.sliding_window) is not int or layer.sliding_window < 1):
        raise Unusable("it has sliding_attention layers, which need use_sliding_window and a positive sliding_window")
    rope = layer.rope_parameters
    if "mrope_section" in rope:
        raise Unusable("its RoPE has three axes (mrope_section), which is not supported in a head")
    if any(isinstance(value, dict) for value in rope.values()):
        raise Unusable("its RoPE differs by the type of layer, which is not supported in a head")
    if rope.get("rope_type") not in ROPE_TYPES:
        raise Unusable(f"its RoPE is of the type {rope.get('rope_type')!r}, and not one of {', '.join(ROPE_TYPES)}")
    for key, value in (("rope_theta", rope.get("rope_theta")), ("rms_norm_eps", layer.rms_norm_eps)):
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise Unusable(f"its {key} is {value!r}, and not a positive number")
    if architecture_of(layer) is None:
        raise Unusable(
            f"its layer is not one that we run (hidden_act {layer.hidden_act!r}, {layer.num_attention_heads} heads of "
            f"{layer.head_dim} with {layer.num_key_value_heads} KV heads, RoPE {rope})"
        )


def _refuse_variants(settings: Settings) -> None:
    layer = _layer_settings(settings)
    sections = {name: _section(settings, name) for name in SECTION_KEYS}
    ropes = (_section(layer, "rope_parameters"), _section(layer, "rope_scaling"))
    for part in (settings, layer, *ropes, *sections.values()):
        for key, neutral in NEUTRAL_VALUES.items():
            if part.get(key) not in (None, neutral):
                raise Unusable(f"it sets {key} to {one_line(repr(part[key]))}, which is not supported")
    for name, section in sections.items():
        for key, value in section.items():
            if value is not None and key not in SECTION_KEYS[name] and key not in NEUTRAL_VALUES:
                raise Unusable(f"it sets {name}.{key}, which belongs to a variant that is not supported")


def _layer_settings(settings: Settings) -> Settings:
    if not is_nested(settings):
        return settings
    if not (layer := _section(settings, NESTED_LAYER)):
        raise Unusable(f"its config.json lacks {NESTED_LAYER}")
    return layer


def _section(settings: Settings, key: str) -> Settings:
    section = settings.get(key) or {}
    if not isinstance(section, dict):
        raise Unusable(f"its {key} is {one_line(repr(section))}, and not an object")
    return section


def _count(settings: Settings, key: str) -> int:
    value = settings.get(key)
    if value is None:
        raise Unusable(f"its config.json lacks {key}")
    if type(value) is not int or value < 1:
        raise Unusable(f"its {key} is {value!r}, and not a positive integer")
    return value


def _optional_count(settings: Settings, key: str) -> int | None:
    return None if settings.get(key) is None else _count(settings, key)


def _flag(settings: Settings, key: str) -> bool:
    value = settings.get(key)
    if value is not None and not isinstance(value, bool):
        raise Unusable(f"its {key} is {value!r}, and not true or false")
    return bool(value)


def _layer_ids(settings: Settings, key: str) -> tuple[int, ...]:
    ids = settings.get(key)
    if not isinstance(ids, list) or not ids or any(type(number) is not int or number < 0 for number in ids):
        raise Unusable(f"its {key} is {ids!r}, and not a list of layer numbers")
    return tuple(ids)
