"""Compares a loaded network with its files. Some of LeRobot's loaders return random weights when they fail."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from vla_policies.lerobot.statistics import OLD_BUFFER
from vla_policies.tensors import AGAIN, ONE_RUN, check_values
from vla_runtime.errors import InputError
from vla_runtime.models.weights import WeightFiles

COMPILED = "._orig_mod"  # in the names of a module that was saved under torch.compile
GLANCE = 16  # values that are compared first, to tell most tensors apart without reading them


def read_weights(files: Sequence[Path]) -> WeightFiles:
    """A tensor takes memory only while it is held."""
    return WeightFiles(files, wanted=lambda name: not OLD_BUFFER.fullmatch(name))


def copy_weights(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """It goes one tensor at a time, where LeRobot's loader holds the whole file beside the network.

    What does not fit is left as it is, for `check_weights` to name.
    """
    targets = {name.replace(COMPILED, ""): tensor for name, tensor in network.state_dict().items()}
    for name in weights:
        target = targets.get(name.replace(COMPILED, ""))
        if target is not None and (saved := weights[name]).shape == target.shape:
            target.copy_(saved)


def load_compiled_parts(network: nn.Module, weights: Mapping[str, Tensor]) -> None:
    if parts := {name.replace(COMPILED, ""): weights[name] for name in weights if COMPILED in name}:
        network.load_state_dict(parts, strict=False)


def check_weights(network: nn.Module, weights: Mapping[str, Tensor], folder: Path, may_drop: bool = False) -> None:
    """Each of its tensors must have come from the files, and unless its loader `may_drop` some, all were used."""
    stored_names = {name.replace(COMPILED, ""): name for name in weights}
    loaded = {stored_names.get(name.replace(COMPILED, ""), name): own for name, own in network.state_dict().items()}
    spare = {name: weights[name] for name in weights if name not in loaded}
    wrong = []
    for name, tensor in loaded.items():
        if name in weights:
            found = _same(tensor, weights[name])
        elif source := next((other for other, own in spare.items() if _same(tensor, own)), None):  # it was renamed
            found = spare.pop(source) is not None
        else:  # it is tied to another. A norm's ones, or a bias's zeros, would match by chance
            found = not tensor.numel() or (_varies(tensor) and any(_same(tensor, own) for own in weights.values()))
        if not found:
            wrong.append(name)
    if wrong:
        check_values(folder)  # A NaN equals nothing, so it may be the cause.
        first = wrong[0]
        if first not in weights:
            cause = "is missing"
        elif weights[first].shape != loaded[first].shape:
            cause = wrong_shape(weights[first].shape, loaded[first].shape)
        else:
            cause = "holds NaN" if weights[first].isnan().any() else "was not loaded"
        raise not_whole(folder, len(wrong), f"{first} {cause}")
    if unused := [name for name, tensor in spare.items() if tensor.is_floating_point()]:
        if not may_drop:
            raise InputError(f"{unused_tensors(folder, unused)} {ONE_RUN}")
        logging.getLogger(__name__).warning("%s", unused_tensors(folder, unused))


def wrong_shape(stored: Sequence[int], wanted: Sequence[int]) -> str:
    return f"has shape {list(stored)}, and config.json asks for {list(wanted)}"


def not_whole(folder: Path, count: int, first_cause: str) -> InputError:
    return InputError(f"The weights in {folder} are not whole ({count} tensors): {first_cause}. {AGAIN}")


def unused_tensors(folder: Path, names: Sequence[str]) -> str:
    return (
        f"The weights in {folder} hold {len(names)} tensors that its config.json has no place for, such as {names[0]}."
    )


def _same(loaded: Tensor, saved: Tensor) -> bool:
    return loaded.shape == saved.shape and all(
        torch.equal(loaded.flatten()[:count], saved.flatten()[:count].to(loaded)) for count in (GLANCE, None)
    )


def _varies(tensor: Tensor) -> bool:
    return bool((tensor != tensor.flatten()[0]).any())
