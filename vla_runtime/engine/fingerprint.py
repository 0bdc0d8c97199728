"""Says which policy an engine serves, so that a robot notices when another comes back under the same name.

It covers what decides the actions: the weights, the policy's options and the dtype. It leaves out where they lie, and
the device, back end and speculation, so that replicas agree.
"""

import hashlib
import inspect
import json
from collections.abc import Iterator, Mapping
from itertools import chain

import numpy as np
import torch

from vla_runtime.backends.choose import resolve_placement
from vla_runtime.common import checkpoints
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import AnyPolicy

DEPTH = 4  # A factory's policy is searched for weights through so many attributes and containers.


def fingerprint(options: EngineOptions, policy: AnyPolicy) -> str:
    """`policy` has just been loaded, so what it holds is not yet any robot's state."""
    settings = [options.policy_options, resolve_placement(options)[1]]
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    if checkpoints.is_checkpoint(options.policy):
        digest.update(checkpoints.digest(checkpoints.locate(options.policy).folder).encode())
    elif isinstance(given := getattr(policy, "fingerprint", None), str):
        digest.update(given.encode(errors="replace"))
    else:
        for part in (options.policy.encode(), _source_of(policy)):
            digest.update(part)
        # A module's numbers may be this process's own, so only its arrays and networks count.
        of_module = getattr(inspect.getmodule(type(policy)), "__dict__", {}).values()
        weights = [value for value in of_module if isinstance(value, np.ndarray | torch.Tensor | torch.nn.Module)]
        for part in chain(_of_values(policy, DEPTH), _of_values(weights, 1)):
            digest.update(part)
    return digest.hexdigest()


def _source_of(policy: AnyPolicy) -> bytes:
    try:
        return inspect.getsource(type(policy)).encode()
    except (OSError, TypeError):
        return b""


def _of_values(value: object, depth: int) -> Iterator[bytes]:
    """Numbers, arrays and torch modules. Text is left out, since it is often a path of this machine."""
    if isinstance(value, int | float | np.number):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, torch.Tensor):
        yield value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, torch.nn.Module):
        yield from _of_values(value.state_dict(), 1)
    elif depth and not inspect.ismodule(value) and not inspect.isclass(value):
        inner = value if isinstance(value, list | tuple | Mapping) else getattr(value, "__dict__", ())
        for item in inner.values() if isinstance(inner, Mapping) else inner:
            yield from _of_values(item, depth - 1)
