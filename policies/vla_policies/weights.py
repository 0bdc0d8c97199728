"""Builds a stock transformers model from a checkpoint's tensors, and refuses it unless they fit exactly."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vla_policies.tensors import AGAIN, ONE_RUN, check_values, weight_files
from vla_runtime.errors import InputError
from vla_runtime.models.weights import WeightFiles, read_safetensors


def read_weights(folder: Path, device: str) -> dict[str, Tensor]:
    """For the device "meta" only the files' headers are read, so a load can be rehearsed without the memory."""
    files = weight_files(folder)
    if device == "meta":
        # transformers refuses meta tensors, so each is a view of one zero. They must stay in float32 to stay views.
        return {name: torch.zeros(()).expand(shape) for name, shape in WeightFiles(files).shapes.items()}
    check_values(folder)
    return read_safetensors(files)


def check_unquantised(config: Any, folder: Path) -> None:
    if getattr(config, "quantization_config", None):
        raise InputError(f"{folder} is quantised, which is not supported. Use its unquantised original.")


def take(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Moves the tensors whose names begin with `prefix` out of `weights`, and takes it off their names."""
    return {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}


def build(kind: Any, config: Any, weights: Mapping[str, Tensor], folder: Path, device: str, dtype: torch.dtype) -> Any:
    """transformers alone would fill what is missing with random numbers."""
    model, report = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"{folder} lacks {len(missing)} of its weights, such as {missing[0]}. {AGAIN}")
    if wrong := sorted([name for name, *_ in report["mismatched_keys"]] + list(report["unexpected_keys"])):
        raise InputError(
            f"{len(wrong)} of the weights in {folder} do not fit its configuration, such as {wrong[0]}. {ONE_RUN}"
        )
    return model.to(device).eval().requires_grad_(False)
