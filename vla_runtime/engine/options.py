"""What an engine is started with. Needs no torch, so the robot side can hold it."""

from dataclasses import dataclass, field
from typing import Any

MAX_ROBOTS = 256


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    policy: str = "reference"
    policy_options: dict[str, Any] = field(default_factory=dict, hash=False)  # its family's, or its factory's
    speculation: str | int = "auto"
    device: str = "auto"
    dtype: str = "auto"
    portable: bool = False
    max_batch: int = 64  # chunks in one pass
