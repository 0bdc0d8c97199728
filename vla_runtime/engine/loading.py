"""Turns a policy's name, folder or `module:factory` into a policy."""

import json
import os
from pathlib import Path
from typing import Any

from vla_runtime import plugins
from vla_runtime.contracts import Policy, TokenPolicy
from vla_runtime.errors import InputError

MANIFEST = "vla_policy.json"


def load_policy(ref: str, **placement: Any) -> Policy | TokenPolicy:
    """A factory gets those of `placement` (device, dtype) that it names; a family's also gets the folder."""
    folder = Path(os.path.expanduser(ref))
    arguments = [folder] if ref and folder.is_dir() and not plugins.is_named("policy", ref) else []
    policy = plugins.make("policy", _family(folder) if arguments else ref, *arguments, **placement)
    if not isinstance(policy, Policy | TokenPolicy):
        raise InputError(
            f"{ref} gave a {type(policy).__name__}, which is not a policy. "
            "It needs spec and check_task, and either predict, or decoder, codec and prompt."
        )
    return policy


def _family(folder: Path) -> str:
    try:
        family = json.loads((folder / MANIFEST).read_bytes())["family"]
    except FileNotFoundError:
        raise InputError(f"{folder} has no {MANIFEST}. Name a folder that `vla train` has finished.") from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"Cannot read the family from {folder / MANIFEST}: {error!r}.") from error
    # Only installed families: a checkpoint must not be able to name code to run.
    if not isinstance(family, str) or not plugins.is_named("policy", family):
        raise InputError(f"{folder} is of the family {family!r}, which is not installed.")
    return family
