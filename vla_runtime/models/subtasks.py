"""What the engine asks of a policy that writes its subtask as text, and then acts on that in place of the task.

Such a policy has one of the two writers below as its `subtask_writer`.
"""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from vla_runtime.contracts import ChunkRequest, Observation, Prompt
from vla_runtime.models.transformer import Transformer

MAX_SUBTASK_TOKENS = 64  # With the one that ends it.


@dataclass(eq=False)
class Sight:
    """One observation's encoded images. The text or the chunk, whichever comes first, leaves them for the other."""

    rows: Tensor | None = None  # [rows, hidden]


@dataclass(frozen=True, kw_only=True)
class SightedObservation(Observation):
    sight: Sight


def sight_of(observation: Observation) -> Sight | None:
    return observation.sight if isinstance(observation, SightedObservation) else None


class SubtaskWriter(Protocol):
    every_s: float  # From one text's observation to the next one's, in the robot's time.
    waits: bool  # A chunk waits for a text that is due. Otherwise it acts on the last, and the next chunk on the new.

    def check_subtask(self, text: str) -> None:
        """Raises ValueError if the policy could not read all of it."""


@runtime_checkable
class TokenWriter(SubtaskWriter, Protocol):
    """Its text is decoded by the engine, on the transformer that also reads the observation for the actions."""

    decoder: Transformer
    stop_tokens: frozenset[int]

    def prompt(self, observation: Observation) -> Prompt: ...

    def text(self, tokens: list[int]) -> str:
        """Raises ValueError if they are not all words."""


class CallWriter(SubtaskWriter, Protocol):
    """Its text is one call of the policy's own code."""

    def write(self, request: ChunkRequest) -> str: ...
