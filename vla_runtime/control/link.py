"""The control loop's view of an engine."""

from concurrent.futures import Future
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

    @property
    def busy_ns(self) -> int | None:
        """How long the engine takes over a chunk. With None, it takes one of a robot's requests at a time."""

    def submit(self, request: ChunkRequest) -> None: ...

    def poll(self) -> list[Arrival]:
        """What has arrived since the last call. Raises EngineError if the engine is gone for good."""


class RobotLink(Link, Protocol):
    first_fingerprint: str | None

    @property
    def fingerprint(self) -> str | None:
        """Of the policy that the engine has now. An engine of the first release gives none."""

    @property
    def replaced(self) -> tuple[str, ...]:
        """The fingerprints that an operator has swapped for that one, and thereby agreed to the change from."""

    def check_task(self, task: str) -> Future[str | None]:
        """The policy's reason to refuse the task, or None. It may wait a moment for the answer."""
