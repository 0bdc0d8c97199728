"""The control loop's view of an engine."""

from typing import NamedTuple, Protocol

from vla_runtime.contracts import ActionChunk, ChunkRequest, PolicySpec


class Arrival(NamedTuple):
    piece: ActionChunk
    at_ns: int  # on the robot's clock


class Link(Protocol):
    """Neither call waits."""

    spec: PolicySpec

    @property
    def trouble(self) -> str | None:
        """Why no request can be sent now, if none can."""

    def submit(self, request: ChunkRequest) -> None: ...

    def poll(self) -> list[Arrival]:
        """What has arrived since the last call. Raises EngineError if the engine is gone for good."""
