"""What a run tells the processes that record it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from vla_runtime.contracts import RobotSpec
from vla_runtime.control.trace import Frame

LIVE = "live"  # in place of a file for Rerun
STAGING = ".saving"  # Files are written in this folder of a dataset, until they are whole.
OTHER_DECISIONS = "meta/vla_decisions.jsonl"  # A task planner's decisions that fell in no episode.
INTERVENTION = "intervention"  # LeRobot's column for the ticks on which a person drove.
BACKLOG_BYTES = 2**29  # This much may wait in a writer's process, and as much again in the run's.
TICK_BYTES = 1024  # A tick takes about this much, besides its pictures.


@dataclass(frozen=True)
class Opening:
    sink: Literal["dataset", "rerun"]
    target: str
    robot: RobotSpec
    robot_type: str
    hardware: bool  # Its episodes cannot be run again, so an unfinished one is kept.
    append: bool = False
    interventions: bool = False  # A person can take over, so the dataset needs the column for that.

    @property
    def confirms(self) -> bool:
        """A simulator can wait between episodes, so none of them is reported before it is on the disk."""
        return self.sink == "dataset" and not self.hardware

    @property
    def restarts(self) -> bool:
        return self.sink == "dataset" and self.hardware

    def failure(self, cause: str) -> str:
        """What the user is told when this writer has failed."""
        text = f"Cannot record to {self.target} ({cause})."
        try:
            kept = json.loads(Path(self.target, "meta/info.json").read_bytes())["total_episodes"]
        except (OSError, ValueError, KeyError):
            return text
        return f"{text} It holds {kept} whole episode{'' if kept == 1 else 's'}, and --append continues it."


@dataclass(frozen=True)
class EpisodeEnd:
    outcome: str | None = None
    is_dropped: bool = False


class Sink(Protocol):
    @property
    def episodes(self) -> int:
        """How many are on the disk."""

    def add(self, frame: Frame) -> None: ...

    def end_episode(self, outcome: str | None) -> None: ...

    def drop_episode(self) -> None: ...

    def close(self) -> None:
        """Drops an episode that has not been ended."""
