"""Gives a head's tensors one set of names, and checks each. The kernels read them by address."""

from collections.abc import Mapping

import torch
from torch import Tensor

from vla_runtime.models.building import architecture_of, expected_shapes
from vla_runtime.models.heads.config import HeadConfig, Target
from vla_runtime.models.heads.layouts import Unusable

EMBEDDING = "embed_tokens.weight"
LM_HEAD = "lm_head.weight"
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# These copies of the target's weights serve only the loss in training.
TRAINING_ONLY = ("verifier_lm_head.weight", "verifier_norm.weight")


def checked_tensors(
    stored: Mapping[str, Tensor], config: HeadConfig, draft_vocabulary: int, target: Target
) -> dict[str, Tensor]:
    """The result has the names that HeadCheckpoint lists. It has `d2t` only if that changes a token."""
    tensors = _renamed(stored)
    shapes = _shapes(config, draft_vocabulary, target)
    if unknown := sorted(tensors.keys() - shapes.keys()):
        raise Unusable(f"it holds {unknown[0]}, which has no place in the head that its config.json describes")
    is_reduced = draft_vocabulary != target.vocabulary
    optional = {"t2d"} if is_reduced else {"t2d", "d2t"}
    if config.layer.hidden_size == target.hidden:  # Only then can the target's own tables stand in.
        optional |= {EMBEDDING} if is_reduced else {EMBEDDING, LM_HEAD}
    if missing := sorted(shapes.keys() - tensors.keys() - optional):
        raise Unusable(f"it lacks {missing[0]}")
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            raise Unusable(f"{name} has the shape {list(tensor.shape)}, and not {list(shapes[name])}")
        if name not in ("d2t", "t2d"):
            _check_values(name, tensor)
    in_draft = tensors.pop("t2d", None)
    if (offsets := tensors.pop("d2t", None)) is not None:
        _check_offsets(offsets, in_draft if is_reduced else None, target)
        if is_reduced or offsets.any():
            tensors["d2t"] = offsets.long()
    return tensors


def target_tokens(offsets: Tensor) -> Tensor:
    """The target's id of each draft token. `d2t` holds the distance to it."""
    return torch.arange(len(offsets), device=offsets.device) + offsets


def _renamed(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for stored_name, tensor in stored.items():
        name = stored_name
        if name.startswith("midlayer."):
            name = "layers.0." + name.removeprefix("midlayer.")
        if name in tensors:
            raise Unusable(f"it holds {name} twice, once under the name midlayer")
        if name not in TRAINING_ONLY:
            tensors[name] = tensor
    return tensors


def _shapes(config: HeadConfig, draft_vocabulary: int, target: Target) -> dict[str, tuple[int, ...]]:
    sizes = architecture_of(config.layer)
    assert sizes is not None  # The configuration's reader has refused any other layer.
    shapes = {name.removeprefix("model."): shape for name, shape in expected_shapes(config.layer, sizes).items()}
    joined_taps = len(config.taps) * target.hidden
    shapes["fc.weight"] = (sizes.hidden, joined_taps)
    shapes[LM_HEAD] = (draft_vocabulary, sizes.hidden)
    shapes["d2t"] = (draft_vocabulary,)
    shapes["t2d"] = (target.vocabulary,)
    if config.kind == "dflash":
        shapes["hidden_norm.weight"] = (sizes.hidden,)
        return shapes
    shapes["layers.0.hidden_norm.weight"] = (sizes.hidden,)
    for part in "qkv":  # The first layer reads a token's embedding beside the state.
        name = f"layers.0.self_attn.{part}_proj.weight"
        shapes[name] = (shapes[name][0], 2 * sizes.hidden)
    if config.norm_before_fc:
        shapes["input_norm.weight"] = (joined_taps,)
    if config.fc_norm:
        shapes |= {f"fc_norm.{number}.weight": (target.hidden,) for number in range(len(config.taps))}
    return shapes


def _check_values(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise Unusable(f"{name} is of the type {tensor.dtype}, and not float32, bfloat16 or float16")
    if not (tensor.min().isfinite() and tensor.max().isfinite()):
        raise Unusable(f"{name} holds NaN or infinity")


def _check_offsets(offsets: Tensor, in_draft: Tensor | None, target: Target) -> None:
    """`in_draft` is `t2d`: for each of the target's tokens, whether the head has it."""
    if offsets.dtype not in (torch.int64, torch.int32):
        raise Unusable(f"d2t is of the type {offsets.dtype}, and not int64 or int32")
    tokens = target_tokens(offsets)
    if len(outside := tokens[(tokens < 0) | (tokens >= target.vocabulary)]):
        raise Unusable(
            f"d2t leads to token {int(outside[0])}, and {target.name} has {target.vocabulary} tokens "
            "(d2t must hold offsets, not ids)"
        )
    if len(tokens.unique()) != len(tokens):
        raise Unusable("d2t leads two draft tokens to the same token")
    if in_draft is not None and not torch.equal(in_draft.nonzero()[:, 0], tokens.sort().values):
        raise Unusable("d2t and t2d name different tokens")
