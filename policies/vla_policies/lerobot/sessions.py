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
    shared: list[Any] = [own for part in parts if isinstance(part, nn.Module) for own in part.parameters()]
    for owner in owners:
        shared += [own for own in vars(owner).values() if isinstance(own, PreTrainedTokenizerBase | ProcessorMixin)]
    return deepcopy(parts, {id(own): own for own in shared})
