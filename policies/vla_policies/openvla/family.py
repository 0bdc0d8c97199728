"""Recognises and describes OpenVLA's checkpoints. The code that comes with them is never run."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from vla_policies.codecs.bins import OpenVlaCodec
from vla_policies.reading import MAX_BINS, bounds, count, reading, weight_problems
from vla_policies.tensors import check_values
from vla_runtime.common import extras, tables
from vla_runtime.common.checkpoints import Description, MissingWeights, read_json
from vla_runtime.contracts import Floats, PolicySpec, TokenPolicy
from vla_runtime.errors import InputError

CAMERA = "image"
USUAL_AXES = 7
BACKBONES = {"vision_backbone_id": "dinosiglip-vit-so-224px", "llm_backbone_id": "llama2-7b-pure"}


def recognises(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "openvla"


@dataclass(frozen=True, kw_only=True)
class Options:
    dataset: str | None = None
    crop_area: float | None = None  # this and the next are LIBERO's by default, if the dataset is
    # With "dataset" it goes from 0, closed, to 1. With "libero", 1 closes and -1 opens.
    gripper: Literal["dataset", "libero"] | None = None
    rate_hz: int = 0
    deltas: bool = True  # as in all of Open X-Embodiment

    def __post_init__(self) -> None:
        if self.crop_area is not None and not 0.1 <= self.crop_area <= 1:
            raise InputError(f"crop_area must be from 0.1 to 1, not {self.crop_area}.")


class LiberoCodec(OpenVlaCodec):
    """The model says 1 for an open gripper and 0 for a closed one. LIBERO takes -1 and 1."""

    def encode(self, actions: Floats) -> list[int]:
        return super().encode(np.column_stack([actions[:, :-1], (1 - actions[:, -1]) / 2]))

    def decode(self, tokens: Sequence[int]) -> Floats:
        actions = super().decode(tokens)
        return np.column_stack([actions[:, :-1], -np.sign(2 * actions[:, -1] - 1)])


def describe(folder: Path, **given: Any) -> Description:
    options = _options(folder, given)
    problems, axes = (*map(InputError, _variant_problems(folder)), *weight_problems(folder)), USUAL_AXES
    try:
        axes = _codec(folder, options).axes
    except InputError as error:
        problems += (error,)
    return Description(
        kind="OpenVLA",
        spec=PolicySpec(
            rate_hz=options.rate_hz,
            action_names=("",) * axes,
            state_names=(),
            cameras={CAMERA: (0, 0)},
            chunk_steps=1,
            replan_steps=1,
            deltas=options.deltas,
        ),
        facts={
            "codec": "bins, a token for each value",
            "datasets": ", ".join(_statistics(folder)[1]) or "none",
            "actions": f"{'deltas' if options.deltas else 'positions'}, and the gripper in the {options.gripper} form",
            "crop": f"{options.crop_area:g} of the area",
            "execution": "a chunk is one step, so it needs --execution sync",
        },
        speed=(f"Little: its {axes} tokens are drafted and verified, but most of its time goes into the prompt.",),
        options=tuple(field.name for field in fields(Options)),
        problems=problems,
    )


def load(folder: Path, *, device: str = "cpu", dtype: Any = None, **given: Any) -> TokenPolicy:
    description = describe(folder, **given)
    if description.problems:
        raise description.problems[0]
    return _build(folder, description.spec, _options(folder, given), device, dtype)


def rehearse(folder: Path, **given: Any) -> None:
    """Raises what `load` would raise before it reads the weights' values. They need not be there yet."""
    with suppress(MissingWeights):
        _build(folder, describe(folder, **given).spec, _options(folder, given), "meta", None)


def check_weights(folder: Path) -> None:
    check_values(folder)


def _build(folder: Path, spec: PolicySpec, options: Options, device: str, dtype: Any) -> TokenPolicy:
    extras.require("engine")
    import torch

    from vla_policies.openvla.policy import OpenVlaPolicy

    with reading(folder):
        codec, crop_area = _codec(folder, options), options.crop_area or 1.0
        return OpenVlaPolicy(folder, spec, codec, crop_area, device, dtype or torch.float)


def _options(folder: Path, given: dict[str, Any]) -> Options:
    options, sets = tables.build(Options, given), _statistics(folder)[1]
    dataset = next(iter(sets)) if options.dataset is None and len(sets) == 1 else options.dataset
    libero = (dataset or "").startswith("libero")
    gripper, crop_area = (
        options.gripper or ("libero" if libero else "dataset"),
        options.crop_area or (0.9 if libero else 1),
    )
    return replace(options, dataset=dataset, gripper=gripper, crop_area=crop_area)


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


def _codec(folder: Path, options: Options) -> OpenVlaCodec:
    (file, sets), dataset = _statistics(folder), options.dataset
    if not sets:
        raise InputError(f"{folder} lacks statistics. Copy its training run's dataset_statistics.json into it.")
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
        kind = LiberoCodec if options.gripper == "libero" else OpenVlaCodec
        return kind(np.where(scaled, low, -1), np.where(scaled, high, 1), vocabulary=vocabulary, bins=bins)
