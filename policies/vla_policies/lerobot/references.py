"""What a checkpoint names outside its weights: a backbone, a tokenizer, code to run."""

import os
from copy import deepcopy
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

from vla_policies.lerobot.options import Reading
from vla_policies.lerobot.saved import Saved, name_of
from vla_policies.tensors import inside
from vla_runtime.common import hub
from vla_runtime.errors import InputError

BACKBONE_KEYS = ("vlm_model_name", "vision_encoder_name", "text_encoder_name")
# These types have a setting of their own for the model that they start from, and their steps may repeat its value.
BASE_KEYS = {
    "eo1": "vlm_base",
    "groot": "base_model_path",
    "lawam": "base_vlm",
    "lingbot_vla_v2": "tokenizer_path",
    "molmoact2": "checkpoint_path",
    "vla_jepa": "qwen_model_name",
    "wall_oss_05": "pretrained_name_or_path",
    "wall_x": "pretrained_name_or_path",
}
# VLA-JEPA and FastWAM load these further models, which no option replaces.
FURTHER_KEYS = ("jepa_encoder_name", "text_encoder_model_id", "tokenizer_model_id")
TOKENIZER_KEYS = ("tokenizer_name", "paligemma_tokenizer_name")  # in a step
CONSENT = "Read that code first; --policy-option trust_remote_code=true then lets it run."


def backbone_keys(saved: Saved) -> list[str]:
    """The settings that the option `backbone` replaces."""
    return [key for key in (*BACKBONE_KEYS, BASE_KEYS.get(saved.type, "")) if saved.config.get(key) is not None]


def replacing_options(saved: Saved) -> list[str]:
    """Those of the options `backbone` and `tokenizer` that this checkpoint takes."""
    has_tokenizer = "text_tokenizer_name" in saved.config or any(
        "tokenizer_name" in step["config"] for step in saved.steps
    )
    return [option for option, applies in (("backbone", backbone_keys(saved)), ("tokenizer", has_tokenizer)) if applies]


def resolved(saved: Saved, options: Reading) -> Saved:
    """With the user's backbone and tokenizer in place of the saved ones, and whole paths to the files beside it."""
    config, pipelines = dict(saved.config), deepcopy(saved.pipelines)
    steps = [step for own in pipelines.values() for step in own]
    backbone, tokenizer = (own and os.path.expanduser(own) for own in (options.backbone, options.tokenizer))
    backbones = [config[key] for key in backbone_keys(saved)]
    if backbone and not backbones:
        raise InputError(f"A {saved.type} checkpoint names no backbone to replace. Leave the option out.")
    if tokenizer and "tokenizer" not in replacing_options(saved):
        raise InputError(f"This {saved.type} checkpoint names no tokenizer to replace. Leave the option out.")
    if backbone:
        config |= dict.fromkeys(backbone_keys(saved), backbone)
    for step in steps:
        settings = step["config"]
        for key, name in step.pop("artifacts").items():
            settings[key] = str(inside(saved.folder.absolute(), name))
        if backbone:
            settings |= {key: backbone for key, value in settings.items() if value in backbones}
        if tokenizer:
            settings |= dict.fromkeys(settings.keys() & TOKENIZER_KEYS, tokenizer)
    used = next((step["config"]["tokenizer_name"] for step in steps if "tokenizer_name" in step["config"]), tokenizer)
    if "text_tokenizer_name" in config and used:
        config["text_tokenizer_name"] = used
    return replace(saved, config=config, pipelines=pipelines)


def check_references(saved: Saved) -> None:
    tokenizers = [step["config"].get("tokenizer_name") for step in saved.steps]
    for key in backbone_keys(saved):
        _check_reference("backbone", saved.config[key])
    for name in (*tokenizers, saved.config.get("text_tokenizer_name")):
        _check_reference("tokenizer", name)
    for key in FURTHER_KEYS if saved.config.get("enable_world_model", True) else ():
        if not _is_reachable(name := saved.config.get(key)):
            raise InputError(f"{key} in {saved.folder / 'config.json'} is no folder on this machine: {name}. Edit it.")


def check_no_code(saved: Saved) -> None:
    for step in saved.steps:
        outside = "registry_name" not in step and not name_of(step).startswith("lerobot.")
        if outside or step["config"].get("trust_remote_code"):
            raise InputError(f"The processor step {name_of(step)} of {saved.folder} would run its own code. {CONSENT}")


def _is_reachable(name: Any) -> bool:
    if not isinstance(name, str):
        return name is None
    return os.path.isdir(name) or bool(hub.ID.fullmatch(name))  # noqa: PTH112 (Path.is_dir may raise)


def _check_reference(option: str, name: Any) -> None:
    if _is_reachable(name):
        return
    last = PureWindowsPath(str(name)).name  # which splits at either slash
    example = f"HuggingFaceTB/{last}" if last.startswith("SmolVLM") else "FOLDER_OR_HUB_ID"
    raise InputError(
        f"The {option} is named by a path that is not on this machine: {name}. "
        f"Say where it is, as in --policy-option {option}={example}."
    )
