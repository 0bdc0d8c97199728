"""Says what a checkpoint expects, and what would stop it from loading."""

import sys
from dataclasses import asdict, replace
from typing import Any

from vla_runtime.common import checkpoints, plugins
from vla_runtime.errors import InputError


def inspect_policy(policy: str, **policy_options: Any) -> dict[str, Any]:
    """`policy` is a folder, a Hugging Face id (only its small files are downloaded), or a built-in name."""
    location = checkpoints.locate(policy) if checkpoints.is_checkpoint(policy) else None
    folders = [location.folder] if location else []
    family: Any = checkpoints.family_of(*folders) if folders else sys.modules[plugins.find("policy", policy).__module__]
    if not hasattr(family, "describe"):
        raise InputError(f"{policy} is code, not a checkpoint, so there is nothing to inspect.")
    description: Any
    if location:
        description = checkpoints.describe_with_weights(location, policy_options)
    else:
        description = plugins.call(family.describe, f"policy {policy!r}", [], policy_options, {})
    described = asdict(replace(description, problems=tuple(map(str, description.problems))))
    return {"folder": str(location.folder) if location else None, **described}
