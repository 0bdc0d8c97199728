"""Turns a policy's name, folder, Hugging Face id or `module:factory` into a policy."""

from collections.abc import Mapping
from typing import Any

from vla_runtime import checkpoints, plugins
from vla_runtime.contracts import AnyPolicy, BatchPolicy, Policy, TokenPolicy
from vla_runtime.errors import InputError


def load_policy(ref: str, options: Mapping[str, Any] | None = None, **placement: Any) -> AnyPolicy:
    """The factory, or the family, gets `options`, and those of `placement` (device, dtype) that it names."""
    if checkpoints.is_checkpoint(ref):
        family = checkpoints.family_of(checkpoints.locate(ref, weights=False))  # before a long download
        policy = plugins.call(family.load, f"policy {ref!r}", [checkpoints.locate(ref)], options, placement)
    else:
        policy = plugins.call(plugins.find("policy", ref), f"policy {ref!r}", [], options, placement)
    if not isinstance(policy, Policy | BatchPolicy | TokenPolicy):
        raise InputError(
            f"{ref} gave a {type(policy).__name__}, which is not a policy. It needs spec and check_task, "
            "and either predict, or predict_batch and new_memory, or decoder, codec and prompt."
        )
    return policy
