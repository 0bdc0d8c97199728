"""The options of whatever loads a model, each declared once. Needs no torch, so a mistake shows before any loading."""

import math
from dataclasses import dataclass, field
from typing import Any

from vla_runtime.errors import DecodeError

BACKENDS = ("auto", "torch", "cpu", "cuda")
MAX_BATCH = 256
MAX_DEPTH = 128
MAX_ROBOTS = 256


def resolve_depth(speculation: str | int) -> int | None:
    """`speculation` is "auto", "off" or a depth. None leaves the depth to the planner."""
    named = {"auto": None, "off": 0}
    text = str(speculation).strip().lower()
    if text in named:
        return named[text]
    if not (text.isdecimal() and len(text) < 9 and int(text) <= MAX_DEPTH):
        raise DecodeError(f"speculation must be auto, off or a depth from 0 to {MAX_DEPTH}, not {speculation!r}.")
    return int(text)


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How the sequences of one model share its passes and its KV cache."""

    max_batch: int = 64  # The most sequences in one pass. The others wait.
    kv_cache_mb: float | None = None
    disable_speculation_above: int | None = None  # A count of decoding sequences.

    def __post_init__(self) -> None:
        if not isinstance(self.max_batch, int) or not 1 <= self.max_batch <= MAX_BATCH:
            raise DecodeError(f"max_batch must be a whole number from 1 to {MAX_BATCH}, not {self.max_batch}.")
        if self.kv_cache_mb is not None and not 0 < self.kv_cache_mb < math.inf:
            raise DecodeError(f"kv_cache_mb must be above 0, not {self.kv_cache_mb}.")
        if (above := self.disable_speculation_above) is not None and (not isinstance(above, int) or above < 0):
            raise DecodeError(f"disable_speculation_above must be a whole number, 0 or more, not {above}.")


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where a model runs, in which precision, and on which back end."""

    device: str = "auto"
    dtype: str = "auto"
    portable: bool = False  # Another way to ask for the torch back end.
    backend: str = "auto"

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise DecodeError(f"backend must be one of {', '.join(BACKENDS)}, not {self.backend!r}.")
        if self.portable and self.backend not in ("auto", "torch"):
            raise DecodeError(f"portable means the torch back end, so it does not go with backend {self.backend}.")

    @property
    def wanted_backend(self) -> str:
        return "torch" if self.portable else self.backend


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Placement):
    """What a policy and a text model have in common."""

    speculation: str | int = "auto"
    max_batch: int = Batching.max_batch

    def __post_init__(self) -> None:
        super().__post_init__()
        resolve_depth(self.speculation)
        Batching(max_batch=self.max_batch)


@dataclass(frozen=True, kw_only=True)
class EngineOptions(ModelOptions):
    """What the engine of a rollout or a benchmark is started with."""

    policy: str = "reference"
    policy_options: dict[str, Any] = field(default_factory=dict, hash=False)  # For its family, or its factory.
    draft: str | None = None  # A head drafter's folder or Hugging Face id.
