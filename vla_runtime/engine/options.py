"""What an engine is started with. Needs no torch, so the robot side can hold it."""

from dataclasses import dataclass

MAX_ROBOTS = 256


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    policy: str = "reference"
    speculation: str | int = "auto"
    device: str = "auto"
    dtype: str = "auto"
    portable: bool = False
    max_batch: int = 64  # chunks in one pass
