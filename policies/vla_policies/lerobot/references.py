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
TOKENIZER_KEYS = ("tokenizer_name", "paligemma_tokenizer_name")  # in a step
CONSENT = "Read that code first; --policy-option trust_remote_code=true then lets it run."


def resolved(saved: Saved, options: Reading) -> Saved:
    """With the user's backbone and tokenizer in place of the saved ones, and whole paths to the files beside it."""
    config, pipelines = dict(saved.config), deepcopy(saved.pipelines)
    steps = [step for own in pipelines.values() for step in own]
    backbone, tokenizer = (own and os.path.expanduser(own) for own in (options.backbone, options.tokenizer))
    backbones = [config[key] for key in BACKBONE_KEYS if key in config]
    if backbone and not backbones:
        raise InputError(f"A {saved.type} checkpoint names no backbone to replace. Leave the option out.")
    if (
        tokenizer
        and "text_tokenizer_name" not in config
        and not any("tokenizer_name" in own["config"] for own in steps)
    ):
        raise InputError(f"This {saved.type} checkpoint names no tokenizer to replace. Leave the option out.")
    if backbone:
        config |= {key: backbone for key in BACKBONE_KEYS if key in config}
    for step in steps:
        settings = step["config"]
        for key, name in step.pop("artifacts").items():
            settings[key] = str(inside(saved.folder.absolute(), name))
        for key in settings.keys() & TOKENIZER_KEYS:
            settings[key] = tokenizer or (backbone if backbone and settings[key] in backbones else settings[key])
    used = next((step["config"]["tokenizer_name"] for step in steps if "tokenizer_name" in step["config"]), tokenizer)
    if "text_tokenizer_name" in config and used:
        config["text_tokenizer_name"] = used
    return replace(saved, config=config, pipelines=pipelines)


def check_references(saved: Saved) -> None:
    tokenizers = [step["config"].get("tokenizer_name") for step in saved.steps]
    for key in BACKBONE_KEYS:
        _check_reference("backbone", saved.config.get(key))
    for name in (*tokenizers, saved.config.get("text_tokenizer_name")):
        _check_reference("tokenizer", name)


def check_no_code(saved: Saved) -> None:
    for step in saved.steps:
        outside = "registry_name" not in step and not name_of(step).startswith("lerobot.")
        if outside or step["config"].get("trust_remote_code"):
            raise InputError(f"The processor step {name_of(step)} of {saved.folder} would run its own code. {CONSENT}")


def _check_reference(option: str, name: Any) -> None:
    if name is None or (isinstance(name, str) and (os.path.isdir(name) or hub.ID.fullmatch(name))):  # noqa: PTH112
        return
    last = PureWindowsPath(str(name)).name  # which splits at either slash
    example = f"HuggingFaceTB/{last}" if last.startswith("SmolVLM") else "FOLDER_OR_HUB_ID"
    raise InputError(
        f"The {option} is named by a path that is not on this machine: {name}. "
        f"Say where it is, as in --policy-option {option}={example}."
    )
