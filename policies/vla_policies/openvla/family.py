"""Recognises and describes OpenVLA's checkpoints. The code that comes with them is never run."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from vla_policies.codecs.bins import OpenVlaCodec
from vla_policies.vlm.reading import MAX_BINS, bounds, count, reading, weight_problems
from vla_runtime import extras
from vla_runtime.checkpoints import Description, read_json
from vla_runtime.contracts import PolicySpec, TokenPolicy
from vla_runtime.errors import InputError

CAMERA = "image"
USUAL_AXES = 7
BACKBONES = {"vision_backbone_id": "dinosiglip-vit-so-224px", "llm_backbone_id": "llama2-7b-pure"}


def recognises(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "openvla"


def describe(folder: Path, *, dataset: str | None = None, crop_area: float = 1.0) -> Description:
    if not 0.1 <= crop_area <= 1:
        raise InputError(f"crop_area must be from 0.1 to 1, not {crop_area}.")
    problems, axes = (*_variant_problems(folder), *weight_problems(folder)), USUAL_AXES
    try:
        axes = _codec(folder, dataset).axes
    except InputError as error:
        problems += (str(error),)
    return Description(
        kind="OpenVLA",
        spec=PolicySpec(
            rate_hz=0,
            action_names=("",) * axes,
            state_names=(),
            cameras={CAMERA: (0, 0)},
            chunk_steps=1,
            replan_steps=1,
        ),
        facts={
            "codec": "bins, a token for each value",
            "datasets": ", ".join(_statistics(folder)[1]) or "none",
            "execution": "a chunk is one step, so it needs --execution sync",
        },
        speed=(f"Little: its {axes} tokens are drafted and verified, but most of its time goes into the prompt.",),
        problems=problems,
    )


def load(
    folder: Path, *, device: str = "cpu", dtype: Any = None, dataset: str | None = None, crop_area: float = 1.0
) -> TokenPolicy:
    description = describe(folder, dataset=dataset, crop_area=crop_area)
    if description.problems:
        raise InputError(description.problems[0])
    extras.require("engine")
    import torch

    from vla_policies.openvla.policy import OpenVlaPolicy

    with reading(folder):
        return OpenVlaPolicy(folder, description.spec, _codec(folder, dataset), crop_area, device, dtype or torch.float)


def _variant_problems(folder: Path) -> list[str]:
    config = read_json(folder / "config.json")
    problems = [
        f"The {key} of {folder} is {config.get(key)!r}, and only {supported!r} is supported."
        for key, supported in BACKBONES.items()
        if config.get(key) != supported
    ]
    # Its config.json is OpenVLA's, and its own heads are pickles, which a download leaves behind.
    names = [folder.absolute().name, *(part for part in folder.parts if part.startswith("models--"))]
    if any(folder.glob("action_head*.pt")) or any(re.search(r"openvla.*[-_]oft(?![a-z])", n.lower()) for n in names):
        problems.append(f"{folder} is OpenVLA-OFT, which does not write its actions token by token. Choose OpenVLA.")
    return problems


def _statistics(folder: Path) -> tuple[Path, dict[str, Any]]:
    """By dataset. A fine-tune's config.json keeps its base model's, and its own are in a file beside that."""
    if (file := folder / "dataset_statistics.json").exists():
        return file, read_json(file)
    sets = read_json(file := folder / "config.json").get("norm_stats")
    return file, sets if isinstance(sets, dict) else {}


def _codec(folder: Path, dataset: str | None) -> OpenVlaCodec:
    file, sets = _statistics(folder)
    if not sets:
        raise InputError(f"{folder} lacks statistics. Copy its training run's dataset_statistics.json into it.")
    if dataset is None and len(sets) == 1:
        dataset = next(iter(sets))
    if dataset not in sets:
        cause = "has statistics for several datasets" if dataset is None else f"has no statistics for {dataset!r}"
        raise InputError(f"{folder} {cause}. Choose your robot's with --policy-option dataset=NAME: {', '.join(sets)}.")
    with reading(file):
        action = sets[dataset]["action"]
        low, high = bounds(f"q01 and q99 of {dataset}", action["q01"], action["q99"])
        scaled = action.get("mask", [True] * len(low))
        if len(scaled) != len(low) or not all(isinstance(flag, bool) for flag in scaled):
            raise ValueError(f"the mask of {dataset} must be {len(low)} times true or false")
    with reading(folder / "config.json"):
        config = read_json(folder / "config.json")
        bins = count("n_action_bins", config.get("n_action_bins", 256), 3, MAX_BINS)
        unpadded = config["text_config"]["vocab_size"] - config.get("pad_to_multiple_of", 64)
        vocabulary = count("its vocabulary", unpadded, bins, 2**24)
        return OpenVlaCodec(np.where(scaled, low, -1), np.where(scaled, high, 1), vocabulary=vocabulary, bins=bins)
