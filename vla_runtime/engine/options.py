"""What an engine is started with. Needs no torch, so the robot side can hold it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    policy: str = "reference"
    speculation: str | int = "auto"
    device: str = "auto"
    dtype: str = "auto"
    portable: bool = False
