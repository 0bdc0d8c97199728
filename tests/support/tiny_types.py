"""Tiny checkpoints of types that prove themselves at load. Each has LeRobot's own network, on a tiny base model."""

import tiny_lerobot as tiny
import torch
import transformers
from lerobot.policies.lingbot_vla_v2.configuration_lingbot_vla_v2 import SlotMapping
from lerobot.policies.nat_vla.processor_nat_vla import vlm_config_of
from tiny_groot import byte_tokenizer, save_backbone

STEPS = {"chunk_size": 8, "n_action_steps": 4}
TEXT = tiny.LAYERS | {"num_key_value_heads": 1, "vocab_size": tiny.VOCABULARY}
NAT_TOKENIZER = {
    "time_horizon": 8,
    "group_width": 4,
    "encoder": {"channels": 1, "filters": 4, "downsampling_ratios": [2, 4], "compress": 2, "latent_dim": 8}
    | {"kernel_size": 3, "residual_kernel_size": 3, "last_kernel_size": 3, "lstm_layers": 1},
    "quantizer": {"levels": [4, 4], "scales": [2, 1]},
    "decoder": {"dim": 8, "intermediate_dim": 8, "num_blocks": 1, "group_norm_groups": 2, "attention_context": 2}
    | {"condition_embeddings": 1, "condition_id": 0},
}


def save_nat_vla(folder):
    base = folder.with_name("base")
    marks = ["<|im_start|>", "<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    tokenizer = byte_tokenizer(marks, bos_token="<bos>", eos_token="<|im_end|>")
    images = transformers.Lfm2VlImageProcessor(min_image_tokens=1, max_image_tokens=4, do_image_splitting=False)
    transformers.Lfm2VlProcessor(images, tokenizer).save_pretrained(base / "vlm")
    text = TEXT | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
    transformers.Lfm2VlConfig(
        text_config=text | {"eos_token_id": tokenizer.eos_token_id, "initializer_range": 0.3},
        vision_config=tiny.LAYERS | {"model_type": "siglip2_vision_model"},
        projector_hidden_size=32,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    ).save_pretrained(base / "vlm")
    settings = {"vlm": str(base), "vlm_config": vlm_config_of(base / "vlm"), "action_tokenizer_config": NAT_TOKENIZER}
    return tiny.save_policy(folder, "nat_vla", dtype=torch.float32, **settings | STEPS)


def save_xvla(folder, **changes):
    byte_tokenizer([]).save_pretrained(tokenizer := folder.with_name("base"))
    vision = {"model_type": "florence_vision", "embed_dim": [8, 8, 16, 16], "projection_dim": 32, "window_size": 2}
    vision |= {key: [1] * 4 for key in ("depths", "num_heads", "num_groups")}
    text = {"vocab_size": tiny.VOCABULARY, "d_model": 32}
    for half in ("encoder", "decoder"):
        text |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}
    settings = {"florence_config": {"vision_config": vision, "text_config": text}, "tokenizer_name": str(tokenizer)}
    settings |= {"hidden_size": 32, "depth": 1, "num_heads": 2, "action_mode": "auto", "num_denoising_steps": 2}
    return tiny.save_policy(folder, "xvla", **settings | STEPS | changes)


def save_evo1(folder, **changes):
    base = folder.with_name("base")
    tokenizer = byte_tokenizer(["<IMG_CONTEXT>", "<img>", "</img>"])
    tokenizer.save_pretrained(base)
    config = transformers.InternVLConfig(
        vision_config=tiny.LAYERS | {"image_size": [32, 32], "patch_size": [8, 8]},
        text_config=TEXT | {"model_type": "qwen2"},
        image_seq_length=4,
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
    )
    transformers.InternVLModel(config).save_pretrained(base)
    settings = {"vlm_model_name": str(base), "vlm_num_layers": 2, "image_resolution": (32, 32), "dtype": torch.float32}
    settings |= {"embed_dim": 32, "hidden_dim": 32, "state_hidden_dim": 32, "num_layers": 1}
    settings |= {"num_inference_timesteps": 2, "max_text_length": 128}
    return tiny.save_policy(folder, "evo1", **settings | STEPS | changes)


def save_lingbot_vla(folder):
    """It is saved in bfloat16, which is LeRobot's default."""
    base = folder.with_name("base")
    settings = {"tokenizer_path": save_backbone(base), "num_steps": 2}
    (base / "chat_template.jinja").write_text("{{ messages[0].content }}")
    for name, key in (("state_slots", tiny.STATE), ("action_slots", tiny.ACTION)):
        settings[name] = {f"{key}.arm.position": SlotMapping([{key: {"start": 0, "end": 3}}])}
    settings |= {"expert_hidden_size": 32, "expert_intermediate_size": 32}
    settings |= {"token_moe_layers": [0, 1], "token_num_experts": 4, "token_top_k": 2}
    settings |= {"token_moe_intermediate_size": 16, "token_shared_intermediate_size": 16}
    settings |= {"action_num_attention_heads": 2, "action_num_key_value_heads": 1, "action_head_dim": 16}
    return tiny.save_policy(folder, "lingbot_vla_v2", **settings | STEPS)
