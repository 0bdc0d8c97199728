"""What keeps robots apart: a copy of LeRobot's stateful objects for each, and noise that no neighbour changes."""

from copy import deepcopy
from typing import Any

import numpy as np
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from vla_runtime.contracts import ChunkRequest


def noise_seed(seed: int, request: ChunkRequest) -> int:
    entropy = [number % 2**64 for number in (seed, request.episode, request.tick)]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def copy_state(*parts: Any) -> tuple[Any, ...]:
    """Copies networks and pipelines together, since a postprocessor may point at its preprocessor's anchor.

    The copies share the parameters and the tokenizers.
    """
    owners = [own for part in parts for own in (part.modules() if isinstance(part, nn.Module) else part.steps)]
    shared: list[Any] = [own for part in parts if isinstance(part, nn.Module) for own in part.parameters()]
    for owner in owners:
        shared += [own for own in vars(owner).values() if isinstance(own, PreTrainedTokenizerBase | ProcessorMixin)]
    return deepcopy(parts, {id(own): own for own in shared})
