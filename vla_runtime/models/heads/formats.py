"""Reads and writes a head's files: config.json and safetensors only, so never a pickle, and none of its own code."""

import json
import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from vla_runtime.common import hub
from vla_runtime.errors import DecodeError, first_line
from vla_runtime.models.heads import layouts, pairing
from vla_runtime.models.heads.config import HeadCheckpoint, Target
from vla_runtime.models.heads.layouts import Settings, Unusable
from vla_runtime.models.heads.tensors import LM_HEAD, checked_tensors, target_tokens
from vla_runtime.models.weights import read_safetensors

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
SHARDS = "model-*.safetensors"
INDEX = "model.safetensors.index.json"
CONVERSION = (
    "import torch,safetensors.torch as s;"
    't=torch.load("pytorch_model.bin",map_location="cpu",weights_only=True);'
    's.save_file({k:v.contiguous().clone() for k,v in t.items()},"model.safetensors")'
)
SPECULATIVE_TOKENS = 3  # The format needs a default depth for other engines. Our planner chooses its own.


def is_head(folder: Path) -> bool:
    """False also for a folder whose config.json is missing or broken, which the reader of models then reports."""
    try:
        return layouts.describes_head(_read_settings(folder))
    except Unusable:
        return False


def names_head(ref: str) -> bool:
    """For a folder or a Hugging Face id, of which only config.json is fetched."""
    return is_head(hub.model_folder(ref, [CONFIG]))


def read_head(ref: str, target: Target) -> HeadCheckpoint:
    """`ref` is a folder or a Hugging Face id. The weights are fetched only once the configuration suits the target."""
    try:
        settings = _read_settings(_fetch(ref, [CONFIG]))
        if not layouts.describes_head(settings):
            raise Unusable(f"its {CONFIG} describes neither an EAGLE-3 nor a DFlash head")
        intended = layouts.intended_target(settings)
        pairing.check_target(ref, intended, target)
        config = layouts.head_config(settings, target)
        pairing.check_taps(ref, intended, config.taps, target)
        draft_vocabulary = layouts.draft_vocabulary(settings)
        tensors = checked_tensors(_read_weights(ref), config, draft_vocabulary, target)
    except Unusable as error:
        raise DecodeError(f"Cannot use the head {ref}: {error}.") from error
    pairing.warn_if_in_doubt(ref, intended, target)
    _warn_of_untrained_norm(ref, settings, tensors)
    return HeadCheckpoint(config, tensors)


def save_head(folder: Path, head: HeadCheckpoint, target: Target, notes: dict[str, Any]) -> None:
    """Writes an EAGLE-3 head as vllm-project/speculators does, with its draft tokens in the order of the target's.

    An interruption leaves the folder's earlier head, or no config.json. It never leaves parts of two heads.
    """
    if head.config.kind != "eagle3":
        raise DecodeError("Only an EAGLE-3 head can be saved.")
    tensors = {name: tensor.detach().cpu() for name, tensor in head.tensors.items()}
    draft_vocabulary = len(tensors["d2t"]) if "d2t" in tensors else target.vocabulary
    settings = _speculators_settings(head, draft_vocabulary, target, notes)
    text = json.dumps(settings, indent=2) + "\n"
    try:  # What is written must be readable.
        config = layouts.head_config(json.loads(text), target)
        intended = layouts.intended_target(settings)
        pairing.check_target(str(folder), intended, target)
        pairing.check_taps(str(folder), intended, config.taps, target)
        tensors = checked_tensors(tensors, config, draft_vocabulary, target)
    except Unusable as error:
        raise DecodeError(f"Cannot save the head in {folder}: {error}.") from error
    tensors = _with_ascending_tokens(tensors, target)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        staging = Path(temporary)
        # Safetensors refuses tensors that share memory, as slices of a fused product do.
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        save_file(copies, staging / WEIGHTS, metadata={"format": "pt"})
        (staging / CONFIG).write_text(text)
        (staging / WEIGHTS).chmod((staging / CONFIG).stat().st_mode)  # Safetensors makes its file private.
        for name in (WEIGHTS, CONFIG):
            with (staging / name).open("rb+") as file:
                os.fsync(file.fileno())
        (folder / CONFIG).unlink(missing_ok=True)
        for name in (WEIGHTS, CONFIG):
            (staging / name).replace(folder / name)


def _speculators_settings(
    head: HeadCheckpoint, draft_vocabulary: int, target: Target, notes: dict[str, Any]
) -> dict[str, Any]:
    config = head.config
    proposal = {"proposal_type": "greedy", "speculative_tokens": SPECULATIVE_TOKENS}
    return {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [proposal],
            "default_proposal_method": "greedy",
            "verifier": {"name_or_path": target.name, "architectures": []},
        },
        layouts.NESTED_LAYER: config.layer.to_diff_dict(),
        layouts.EAGLE_TAPS: list(config.taps),
        "draft_vocab_size": draft_vocabulary,
        "target_hidden_size": target.hidden,
        **{flag: getattr(config, flag) for flag in layouts.NORM_FLAGS},
        layouts.OUR_KEY: {**notes, "format_version": layouts.FORMAT_VERSION, "target_layers": target.layers},
    }


def _with_ascending_tokens(tensors: dict[str, Tensor], target: Target) -> dict[str, Tensor]:
    """Speculators selects rows by the mask `t2d`, which has no order, and ignores `d2t` for a whole vocabulary."""
    if "d2t" not in tensors:
        return tensors
    result = dict(tensors)
    tokens, order = target_tokens(result.pop("d2t")).sort()
    if LM_HEAD in result:
        result[LM_HEAD] = result[LM_HEAD][order]
    if len(tokens) < target.vocabulary:
        result["d2t"] = tokens - torch.arange(len(tokens))
        result["t2d"] = torch.zeros(target.vocabulary, dtype=torch.bool).index_fill_(0, tokens, True)
    return result


def _warn_of_untrained_norm(ref: str, settings: Settings, tensors: dict[str, Tensor]) -> None:
    """SpecForge alone takes `norm_output: false` to mean no final norm, whose weights then stay at 1."""
    if layouts.is_nested(settings) or settings.get("norm_output") is not False:
        return
    if (tensors["norm.weight"] == 1).all():
        message = "The head %s seems trained without its final norm. That changes its confidences, but not its guesses."
        logging.getLogger(__name__).warning(message, ref)


def _fetch(ref: str, files: Sequence[str], show_progress: bool = False) -> Path:
    return hub.model_folder(ref, files, show_progress, "head")


def _read_settings(folder: Path, name: str = CONFIG) -> Settings:
    try:
        settings = json.loads((folder / name).read_bytes())
    except (OSError, ValueError) as error:
        raise Unusable(f"its {name} cannot be read ({first_line(error)})") from error
    if not isinstance(settings, dict):
        raise Unusable(f"its {name} is not an object")
    return settings


def _read_weights(ref: str) -> dict[str, Tensor]:
    folder = _fetch(ref, [WEIGHTS, SHARDS, INDEX], show_progress=True)
    if (folder / WEIGHTS).is_file():
        files = [folder / WEIGHTS]
    elif (folder / INDEX).is_file():
        files = _indexed_shards(folder)
    else:
        raise DecodeError(_no_weights(ref, folder))
    try:
        return read_safetensors(files)
    except (OSError, SafetensorError) as error:
        raise Unusable(f"its weights cannot be read ({first_line(error)})") from error


def _indexed_shards(folder: Path) -> list[Path]:
    places = _read_settings(folder, INDEX).get("weight_map")
    if not isinstance(places, dict):
        raise Unusable(f"its {INDEX} has no weight_map")
    shards = {file.name: file for file in folder.glob(SHARDS)}
    names = sorted(set(map(str, places.values())))
    if absent := [name for name in names if name not in shards]:
        raise Unusable(f"its {INDEX} names {absent[0]!r}, which is no shard beside it")
    return [shards[name] for name in names]


def _no_weights(ref: str, folder: Path) -> str:
    """A download leaves a pickle behind, so for an id we cannot see whether there is one."""
    convert = f"python -c '{CONVERSION}'"
    if folder != Path(os.path.expanduser(ref)):
        name, _, revision = ref.partition("@")
        download = f"hf download {name} --local-dir head" + (f" --revision {revision}" if revision else "")
        return (
            f"The head {ref} has no {WEIGHTS}. If it has a pytorch_model.bin, that is a pickle, which is never opened. "
            f"If you trust that file, convert it, and then name the folder `head`: {download} && (cd head && {convert})"
        )
    if (folder / "pytorch_model.bin").exists():
        return (
            f"The head {ref} has its weights only in pytorch_model.bin, a pickle, which is never opened. "
            f"If you trust that file, convert it in its folder: {convert}"
        )
    return f"The head {ref} has no {WEIGHTS}. Fetch it again."
