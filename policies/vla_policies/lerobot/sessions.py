"""Keeps robots apart, with a copy of LeRobot's stateful objects for each."""

from copy import deepcopy
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin


def copy_state(*parts: Any) -> tuple[Any, ...]:
    """Copies networks and pipelines together, since a postprocessor may point at its preprocessor's anchor.

    The copies share the parameters and the tokenizers.
    """
    owners = [own for part in parts for own in (part.modules() if isinstance(part, nn.Module) else part.steps)]
    held = [own for owner in owners for own in vars(owner).values()]
    # A policy may keep frozen networks in a plain object, so that they are not saved with it.
    hidden = [own for holder in held for own in getattr(holder, "__dict__", {}).values()]
    networks = [own for own in (*parts, *held, *hidden) if isinstance(own, nn.Module)]
    shared: list[Any] = [parameter for network in networks for parameter in network.parameters()]
    shared += [own for own in (*held, *hidden) if isinstance(own, PreTrainedTokenizerBase | ProcessorMixin)]
    return deepcopy(parts, {id(own): own for own in shared})
