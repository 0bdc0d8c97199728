"""Turns ticks into the rows of a LeRobotDataset."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from vla_runtime.common.clock import MILLISECOND_NS
from vla_runtime.common.compatibility import ENVIRONMENT_STATE
from vla_runtime.control.trace import Frame
from vla_runtime.recording.messages import INTERVENTION, Opening

LOSSLESS_PIXELS = 160 * 160  # up to this, PNG. Video would blur what little such a camera sees
COLUMNS = {
    "chunk.index": "int64",
    "chunk.step": "int64",
    "chunk.latency_ms": "float32",
    "tick.lateness_ms": "float32",
    "tick.limited": "bool",
    "next.done": "bool",
    "next.success": "bool",
}


class DatasetSink:
    def __init__(self, opening: Opening) -> None:
        from vla_runtime.recording.store import DatasetStore  # LeRobot is an extra.

        robot = opening.robot
        scene = np.array([name.startswith(ENVIRONMENT_STATE) for name in robot.state_names], bool)
        parts = {"observation.state": ~scene, "observation.environment_state": scene}
        self._states = {key: np.flatnonzero(part) for key, part in parts.items() if part.any()}
        self._cameras = {f"observation.images.{name}": name for name in robot.cameras}
        features = {"action": _vector([axis.name for axis in robot.axes])}
        features |= {key: _vector([robot.state_names[i] for i in columns]) for key, columns in self._states.items()}
        features |= {key: _camera(robot.cameras[name]) for key, name in self._cameras.items()}
        features |= {key: {"dtype": dtype, "shape": (1,), "names": None} for key, dtype in COLUMNS.items()}
        if opening.interventions:
            features[INTERVENTION] = {"dtype": "bool", "shape": (1,), "names": None}
        self._store = DatasetStore(Path(opening.target), features, robot.rate_hz, opening.robot_type, opening.append)
        self._held: Frame | None = None  # The newest frame waits until we know whether it is its episode's last.
        self._length = 0
        self._checkpoints: list[dict[str, Any]] = []  # The weights that moved the robot in this episode, in order.
        self._subtasks: list[dict[str, Any]] = []
        self._decisions: list[dict[str, Any]] = []

    @property
    def episodes(self) -> int:
        return self._store.episodes

    def add(self, frame: Frame) -> None:
        if self._held is not None:
            self._write(self._held, done=False, success=False)
        self._held = frame
        is_listed = bool(self._checkpoints) and self._checkpoints[-1]["fingerprint"] == frame.fingerprint
        if frame.tick.request_id is not None and not is_listed:
            self._checkpoints.append({"fingerprint": frame.fingerprint, "first_frame": self._length})
        if frame.subtask != (self._subtasks[-1]["subtask"] if self._subtasks else None):
            self._subtasks.append({"subtask": frame.subtask, "first_frame": self._length})
        self._decisions += [asdict(decision) | {"frame": self._length} for decision in frame.decisions]
        self._length += 1

    def end_episode(self, outcome: str | None) -> None:
        if self._held is not None:
            self._write(self._held, done=True, success=outcome == "success")
            texts = {"subtasks": self._subtasks, "decisions": self._decisions}
            notes = {"outcome": outcome, "checkpoints": self._checkpoints}
            self._store.save_episode(notes | {key: rows for key, rows in texts.items() if rows})
            self._begin_episode()

    def drop_episode(self) -> None:
        self._store.drop_episode()
        self._begin_episode()

    def close(self) -> None:
        self._store.close()

    def _begin_episode(self) -> None:
        self._held = None
        self._length = 0
        self._checkpoints = []
        self._subtasks = []
        self._decisions = []

    def _write(self, frame: Frame, done: bool, success: bool) -> None:
        seen = frame.observation
        tick = frame.tick
        row: dict[str, Any] = {
            "action": tick.command,
            "chunk.index": -1 if tick.request_id is None else tick.request_id,
            "chunk.step": frame.chunk_step,
            "chunk.latency_ms": frame.latency_ns / MILLISECOND_NS,
            "tick.lateness_ms": tick.lateness_ns / MILLISECOND_NS,
            "tick.limited": tick.limited,
            "next.done": done,
            "next.success": success,
            INTERVENTION: tick.intervention,  # The store leaves it out of a dataset that has no such column.
        }
        row |= {key: seen.state[columns] for key, columns in self._states.items()}
        row |= {key: seen.images[name] for key, name in self._cameras.items()}
        self._store.add(row, seen.task)


def _vector(names: list[str]) -> dict[str, Any]:
    return {"dtype": "float32", "shape": (len(names),), "names": names}


def _camera(shape: tuple[int, int]) -> dict[str, Any]:
    lossless = shape[0] * shape[1] <= LOSSLESS_PIXELS or min(shape) < 64 or shape[0] % 2 or shape[1] % 2  # AV1's limits
    return {"dtype": "image" if lossless else "video", "shape": (*shape, 3), "names": ["height", "width", "channels"]}
