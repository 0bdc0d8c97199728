"""Turns a policy's name, folder, Hugging Face id or `module:factory` into a policy."""

from collections.abc import Callable, Mapping
from typing import Any

from vla_runtime.common import checkpoints, plugins
from vla_runtime.contracts import AnyPolicy, BatchPolicy, Policy, TokenPolicy
from vla_runtime.errors import InputError


def load_policy(ref: str, options: Mapping[str, Any] | None = None, **placement: Any) -> AnyPolicy:
    """The factory, or the family, gets `options`, and those of `placement` (device, dtype) that it names."""
    factory: Callable[..., Any]
    if checkpoints.is_checkpoint(ref):
        location = checkpoints.locate(ref)
        factory, folders = checkpoints.family_of(location.folder).load, [location.folder]  # before a long download
        location.fetch_weights()
    else:
        factory, folders = plugins.find("policy", ref), []
    policy = plugins.call(factory, f"policy {ref!r}", folders, options, placement)
    if not isinstance(policy, Policy | BatchPolicy | TokenPolicy):
        raise InputError(
            f"{ref} gave a {type(policy).__name__}, which is not a policy. It needs spec and check_task, "
            "and either predict, or predict_batch and new_memory, or decoder, codec and prompt."
        )
    return policy
