"""A GR00T N1.7 fine-tune of LeRobot's own classes, on a tiny base model in NVIDIA's layout."""

import json
from unittest.mock import patch

import tiny_lerobot as tiny
import transformers
from lerobot.policies.groot import processor_groot
from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config
from tokenizers import Tokenizer, models, pre_tokenizers

HORIZON = 16
MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
TEMPLATE = (
    "{% for part in messages[0].content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}"
)


def byte_tokenizer(marks, **special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, pad_token="<pad>", **special)
    tokenizer.add_tokens(marks, special_tokens=True)
    return tokenizer


def save_backbone(folder):
    tokenizer = byte_tokenizer(MARKS)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    transformers.Qwen2VLImageProcessor(patch_size=16, min_pixels=32 * 32).save_pretrained(folder)
    transformers.Qwen3VLVideoProcessor().save_pretrained(folder)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    text = tiny.LAYERS | {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 272, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    ids = dict(zip(names, tokenizer.convert_tokens_to_ids(MARKS), strict=True))
    vision |= {"deepstack_visual_indexes": [0]}
    transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids).save_pretrained(folder)
    return str(folder)


def save_base(folder, backbone, embodiment, relative):
    attention = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16, "positional_embeddings": None}
    config = GR00TN17Config(
        model_name=backbone,
        select_layer=2,
        backbone_embedding_dim=32,
        hidden_size=32,
        input_embedding_dim=32,
        diffusion_model_cfg=attention | {"output_dim": 32, "interleave_self_attention": True},
        vl_self_attention_cfg=attention,
    )
    GR00TN17(config, load_backbone_weights=False).save_pretrained(folder)

    def spans(low, high):
        widths = {"arm": 2, "gripper": 1}
        parts = {"min": low, "max": high, "mean": 0, "std": 1}
        return {key: {part: [value] * width for part, value in parts.items()} for key, width in widths.items()}

    statistics = {"state": spans(-9, 9), "action": spans(-5, 7), "relative_action": spans(-0.5, 0.5)}
    kinds = [{"rep": rep, "type": "NON_EEF"} for rep in ("RELATIVE" if relative else "ABSOLUTE", "ABSOLUTE")]
    modalities = {
        "video": {"delta_indices": [0], "modality_keys": ["top"]},
        "state": {"delta_indices": [0], "modality_keys": ["arm", "gripper"]},
        "action": {"delta_indices": [*range(HORIZON)], "modality_keys": ["arm", "gripper"], "action_configs": kinds},
    }
    settings = {"modality_configs": {embodiment: modalities}, "use_relative_action": relative, "max_action_horizon": 40}
    settings |= {"image_target_size": [32, 32], "image_crop_size": [32, 32]}
    (folder / "statistics.json").write_text(json.dumps({embodiment: statistics}))
    (folder / "processor_config.json").write_text(json.dumps({"processor_kwargs": settings}))
    return str(folder)


def save_groot(folder, embodiment="new_embodiment", relative=False):
    backbone = save_backbone(folder.with_name("backbone"))
    base = save_base(folder.with_name("base"), backbone, embodiment, relative)
    settings = {"base_model_path": base, "embodiment_tag": embodiment, "use_relative_actions": relative}
    with patch.object(processor_groot, "GROOT_N1_7_BACKBONE_MODEL", backbone):
        return tiny.save_policy(folder, "groot", use_bf16=False, **settings)
