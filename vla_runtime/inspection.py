"""Says what a checkpoint expects, without loading its weights."""

import os
import sys
from dataclasses import asdict, replace
from typing import Any

from vla_runtime import checkpoints, plugins
from vla_runtime.errors import InputError


def inspect_policy(policy: str, **policy_options: Any) -> dict[str, Any]:
    """`policy` is a folder, a Hugging Face id (only its small files are downloaded), or a built-in name."""
    folders = [checkpoints.locate(policy, weights=False)] if checkpoints.is_checkpoint(policy) else []
    family: Any = checkpoints.family_of(*folders) if folders else sys.modules[plugins.find("policy", policy).__module__]
    if not hasattr(family, "describe"):
        raise InputError(f"{policy} is code, not a checkpoint, so there is nothing to inspect.")
    description = plugins.call(family.describe, f"policy {policy!r}", folders, policy_options, {})
    if folders and not os.path.isdir(os.path.expanduser(policy)):  # noqa: PTH112
        unfetched = [problem for problem in description.problems if checkpoints.NO_WEIGHTS in problem]
        description = replace(description, problems=tuple(p for p in description.problems if p not in unfetched))
    return {"folder": str(folders[0]) if folders else None, **asdict(description)}
