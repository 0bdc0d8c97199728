"""Compares the names and shapes in a checkpoint's files with its network's, which is built without memory for it."""

import importlib
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from lerobot.policies import get_policy_class

from vla_policies.lerobot.saved import FLOW_TYPES
from vla_policies.lerobot.weights import COMPILED, not_whole, read_weights, unused_tensors, wrong_shape
from vla_policies.tensors import ONE_RUN
from vla_runtime.errors import InputError

# Other types' constructors may download a backbone, and their loaders rename weights in their own ways.
COMPARED_TYPES = ("act", "diffusion", "vqbet", "tdmpc", *FLOW_TYPES)
# A flow policy's heads are never run, and its embedding may be stored as its head.
OPTIONAL_IN_FLOW = re.compile(r"lm_head\.|embed_tokens\.|vision_tower\.head\.")


def empty_network(config: Any) -> Any:
    config = deepcopy(config)
    config.device = "meta"
    with torch.device("meta"):
        return get_policy_class(config.type)(config)


def check_shapes(network: Any, files: Sequence[Path], folder: Path) -> None:
    """It raises only what the load would raise too. Values are not read."""
    kind = network.config.type
    plain = _naming(kind)
    weights = read_weights(files)
    stored = {plain(name): shape for name, shape in weights.shapes.items()}
    tensors = network.state_dict(keep_vars=True)
    found = {id(tensor) for name, tensor in tensors.items() if plain(name) in stored}  # Tied ones are saved once.
    needed = set(map(plain, tensors))
    spare = [name for name in weights if plain(name) not in needed]
    # A flow policy's loader may know a spare tensor under another name.
    renamable = {weights.shapes[name] for name in spare} if kind in FLOW_TYPES else set()
    causes = []
    for name, tensor in tensors.items():
        shape = stored.get(plain(name))
        if kind in FLOW_TYPES and OPTIONAL_IN_FLOW.search(name):
            continue
        if shape is not None and shape != tensor.shape:
            causes.append(f"{name} {wrong_shape(shape, tensor.shape)}")
        elif id(tensor) not in found and tensor.numel() and tuple(tensor.shape) not in renamable:
            causes.append(f"{name} is missing")
    if causes:
        raise not_whole(folder, len(causes), causes[0])
    unused = [name for name in spare if kind not in FLOW_TYPES and weights[name].is_floating_point()]
    if unused:
        raise InputError(f"{unused_tensors(folder, unused)} {ONE_RUN}")


def _naming(kind: str) -> Callable[[str], str]:
    if kind not in FLOW_TYPES:
        return lambda name: name.replace(COMPILED, "")
    family = importlib.import_module(f"vla_policies.lerobot.{'smolvla' if kind == 'smolvla' else 'pi'}")
    plain_name: Callable[[str], str] = family.plain_name
    return plain_name
