"""Writes ticks as a LeRobotDataset, through LeRobot's own class."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from vla_runtime.common.clock import MILLISECOND_NS
from vla_runtime.common.compatibility import ENVIRONMENT_STATE
from vla_runtime.control.trace import Frame
from vla_runtime.recording.messages import Opening

FORMAT_VERSION = 1  # of the columns that we add to LeRobot's
LOSSLESS_PIXELS = 160 * 160  # up to this, PNG. Video would blur what little such a camera sees
# Otherwise each frame of video is first written as a PNG, which takes longer than a tick.
WRITING = {"streaming_encoding": True, "encoder_drop_on_full": False, "video_backend": "pyav"}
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
        from lerobot.datasets import LeRobotDataset

        robot, root = opening.robot, Path(opening.target)
        scene = np.array([name.startswith(ENVIRONMENT_STATE) for name in robot.state_names], bool)
        parts = {"observation.state": ~scene, "observation.environment_state": scene}
        self._states = {key: np.flatnonzero(part) for key, part in parts.items() if part.any()}
        self._cameras = {f"observation.images.{name}": name for name in robot.cameras}
        features = {"action": _vector([axis.name for axis in robot.axes])}
        features |= {key: _vector([robot.state_names[i] for i in columns]) for key, columns in self._states.items()}
        features |= {key: _camera(robot.cameras[name]) for key, name in self._cameras.items()}
        features |= {key: {"dtype": dtype, "shape": (1,), "names": None} for key, dtype in COLUMNS.items()}
        if root.is_dir():
            root.rmdir()  # LeRobot insists on making it. This fails unless it is empty
        self._root, self._class, self._seals = root, LeRobotDataset, opening.hardware
        self._dataset: Any = LeRobotDataset.create(
            "local/recording", robot.rate_hz, features, root, opening.robot_type, **WRITING
        )
        (root / "meta/vla_recording.json").write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        self._held: Frame | None = None  # the newest, until we know whether it is its episode's last

    def add(self, frame: Frame) -> None:
        self._write_held(done=False, success=False)
        self._held = frame

    def end_episode(self, outcome: str | None) -> None:
        if self._held is not None:
            self._write_held(done=True, success=outcome == "success")
            self._dataset.save_episode(parallel_encoding=False)
            if self._seals:  # until then its files have no footers, and a power cut would lose them all
                self._dataset.finalize()
                self._dataset = None

    def close(self) -> None:
        if self._dataset is not None:
            self._dataset.clear_episode_buffer()
            self._dataset.finalize()
            if not self._dataset.num_episodes:  # or the same command would next be refused
                shutil.rmtree(self._root)

    def _write_held(self, done: bool, success: bool) -> None:
        frame, self._held = self._held, None
        if frame is None:
            return
        if self._dataset is None:
            self._dataset = self._class.resume("local/recording", self._root, **WRITING)
        seen, tick = frame.observation, frame.tick
        columns = (
            -1 if tick.request_id is None else tick.request_id,
            frame.chunk_step,
            frame.latency_ns / MILLISECOND_NS,
            tick.lateness_ns / MILLISECOND_NS,
            tick.limited,
            done,
            success,
        )
        row: dict[str, Any] = {"task": seen.task, "action": tick.command.astype(np.float32)}
        row |= {key: seen.state[own].astype(np.float32) for key, own in self._states.items()}
        row |= {key: seen.images[name] for key, name in self._cameras.items()}
        row |= {key: np.array([value], dtype) for (key, dtype), value in zip(COLUMNS.items(), columns, strict=True)}
        self._dataset.add_frame(row)


def _vector(names: list[str]) -> dict[str, Any]:
    return {"dtype": "float32", "shape": (len(names),), "names": names}


def _camera(shape: tuple[int, int]) -> dict[str, Any]:
    lossless = shape[0] * shape[1] <= LOSSLESS_PIXELS or min(shape) < 64 or shape[0] % 2 or shape[1] % 2  # AV1's limits
    return {"dtype": "image" if lossless else "video", "shape": (*shape, 3), "names": ["height", "width", "channels"]}
