"""Recognises and describes VLA-0, VLA-0-Smol and one's own. Each is read into a recipe for the same policy class."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from vla_policies.tensors import check_values
from vla_policies.vlm import manifest, smol, vla0
from vla_policies.vlm.recipe import SPECULATION, Recipe
from vla_runtime.common import extras
from vla_runtime.common.checkpoints import Description, MissingWeights
from vla_runtime.contracts import TokenPolicy

FORMATS = (manifest, smol, vla0)  # a manifest has the last word on its folder, so it is asked first


def recognises(folder: Path) -> bool:
    return any(format.recognises(folder) for format in FORMATS)


def describe(folder: Path, **options: Any) -> Description:
    recipe = _read(folder, options)
    return Description(
        kind=recipe.kind,
        spec=recipe.spec,
        facts={
            "codec": recipe.codec_summary,
            "prompt": repr(recipe.wording.text),
            "crop": f"{recipe.framing.crop_pixels or recipe.framing.crop}",
        },
        speed=(SPECULATION,),
        options=tuple(field.name for field in fields(recipe.options)) if recipe.options else (),
        problems=recipe.problems,
    )


def load(folder: Path, *, device: str = "cpu", dtype: Any = None, **options: Any) -> TokenPolicy:
    recipe = _read(folder, options)
    if recipe.problems:
        raise recipe.problems[0]
    return _build(recipe, device, dtype)


def rehearse(folder: Path, **options: Any) -> None:
    """Raises what `load` would raise before it reads the weights' values. They need not be there yet."""
    with suppress(MissingWeights):
        _build(_read(folder, options), "meta", None)


def check_weights(folder: Path) -> None:
    check_values(folder)


def _build(recipe: Recipe, device: str, dtype: Any) -> TokenPolicy:
    extras.require("engine")
    import torch

    from vla_policies.vlm.policy import VlmPolicy

    return VlmPolicy(recipe, device, dtype or torch.float32)


def _read(folder: Path, options: dict[str, Any]) -> Recipe:
    recipe: Recipe = next(format for format in FORMATS if format.recognises(folder)).read(folder, **options)
    return recipe
