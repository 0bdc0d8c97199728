"""What a run tells the processes that record it."""

from dataclasses import dataclass
from typing import Literal, Protocol

from vla_runtime.contracts import RobotSpec
from vla_runtime.control.trace import Frame

LIVE = "live"  # in place of a file for Rerun


@dataclass(frozen=True)
class Opening:
    sink: Literal["dataset", "rerun"]
    target: str
    robot: RobotSpec
    robot_type: str
    hardware: bool  # its episodes cannot be run again, so an unfinished one is kept, and each is sealed at once


@dataclass(frozen=True)
class EpisodeEnd:
    outcome: str | None = None


class Sink(Protocol):
    def add(self, frame: Frame) -> None: ...

    def end_episode(self, outcome: str | None) -> None: ...

    def close(self) -> None:
        """Drops an episode that has not been ended."""
