"""Reads a LeRobotDataset, through LeRobot's own class, into a configuration and training tensors of bounded size."""

import math
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vla_policies.reference.config import ReferenceConfig, split_words
from vla_policies.reference.fitting import Examples
from vla_policies.reference.losses import FORESIGHT_CHUNKS
from vla_policies.reference.network import shrink
from vla_runtime.common.compatibility import names_of_scene
from vla_runtime.common.datasets import (
    ACTION,
    SCENE,
    STATE,
    camera_keys,
    feature_names,
    picture,
    reading,
    repo_and_root,
)
from vla_runtime.common.datasets import locate as locate
from vla_runtime.common.progress import OnProgress
from vla_runtime.errors import InputError

STEPS = FORESIGHT_CHUNKS * ReferenceConfig.chunk_steps
LONGEST_SIDE, KEYPOINTS = 128, 8
MAX_BYTES = 2**30  # of the frames that are kept
MAX_AXES = 64
READ_FRAMES = 16  # at a time, at the cameras' full size
FOLLOWING = 0.5  # a state value measures an axis if it stays this close to the command, in the command's spread


def read(source: Path | str, most_frames: int, on_progress: OnProgress) -> tuple[ReferenceConfig, Examples]:
    """Frames spread evenly over the dataset, each with the next STEPS actions as `labels`, in units of bins."""
    with reading(source):
        dataset = _open(source)
        cameras = camera_keys(dataset.meta)
        first = dataset[0]
    config = _layout(dataset.meta, cameras, first)
    views = [config.view_shape(name) for name in cameras]
    axes, states = len(config.action_names), len(config.state_names)
    layout = {
        "labels": ((STEPS, axes), torch.float32),
        "counted": ((STEPS, axes), torch.bool),
        "state": ((states,), torch.float32),
        "words": ((config.task_words + 1,), torch.int64),
        **{f"images.{camera}": ((*view, 3), torch.uint8) for camera, view in enumerate(views)},
    }
    frame_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in layout.values())
    count = min(len(dataset), most_frames, MAX_BYTES // frame_bytes)
    frames = {name: torch.empty(count, *shape, dtype=dtype) for name, (shape, dtype) in layout.items()}
    indices, tasks = np.linspace(0, len(dataset) - 1, count).round().astype(int).tolist(), list[str]()
    for start in range(0, count, READ_FRAMES):
        with reading(source):
            for row, item in enumerate(dataset.__getitems__(indices[start : start + READ_FRAMES]), start):
                frames["labels"][row] = item[ACTION].reshape(STEPS, axes)
                frames["counted"][row] = ~item[f"{ACTION}_is_pad"][:, None]
                frames["state"][row] = torch.cat([item.get(key, torch.zeros(0)).flatten() for key in (STATE, SCENE)])
                for camera, key in enumerate(cameras.values()):
                    frames[f"images.{camera}"][row] = shrink(picture(item[key]), views[camera])
                tasks.append(item["task"])
        on_progress("frames", len(tasks), count)
    for name, what in (("labels", "an action"), ("state", "a state")):
        if not (finite := frames[name].isfinite().flatten(1).all(dim=1)).all():
            index = indices[int(finite.int().argmin())]
            raise InputError(
                f"{source} has {what} that is not finite, at or soon after frame {index}. Drop its episode."
            )
    config = _with_statistics(config, frames, tasks)
    return config, _as_examples(config, frames, tasks)


def tasks_of(source: Path | str) -> list[str]:
    with reading(source):
        return [str(task) for task in _open(source).meta.tasks.index]


def _open(source: Path | str) -> Any:
    from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata

    where = repo_and_root(source)
    meta = LeRobotDatasetMetadata(*where)
    if ACTION not in meta.features or not 0 < math.prod(meta.features[ACTION]["shape"]) <= MAX_AXES:
        raise InputError(f"{source} needs a feature {ACTION!r} of 1 to {MAX_AXES} values.")
    if meta.total_frames < 2:
        raise InputError(f"{source} has {meta.total_frames} frames. Record some episodes first.")
    ahead = {ACTION: [step / meta.fps for step in range(STEPS)]}
    return LeRobotDataset(*where, delta_timestamps=ahead, return_uint8=True)


def _layout(meta: Any, cameras: dict[str, str], first: dict[str, Any]) -> ReferenceConfig:
    """Names and sizes, with statistics that change nothing."""
    actions, states, scene = (feature_names(meta.features.get(key)) for key in (ACTION, STATE, SCENE))
    states += names_of_scene(len(scene))
    if not cameras and not states:
        raise InputError(f"The dataset has no camera, no {STATE!r} and no {SCENE!r}, so a policy would see nothing.")
    coordinates = 2 * KEYPOINTS * len(cameras)
    return ReferenceConfig(
        rate_hz=max(round(meta.fps), 1),
        cameras={name: list(first[key].shape[-2:]) for name, key in cameras.items()},
        longest_side=LONGEST_SIDE,
        keypoints=KEYPOINTS,
        keypoint_mean=[0.0] * coordinates,
        keypoint_std=[1.0] * coordinates,
        action_names=actions,
        action_low=[0.0] * len(actions),
        action_high=[1.0] * len(actions),
        state_names=states,
        state_mean=[0.0] * len(states),
        state_std=[1.0] * len(states),
        pose_columns=[None] * len(actions),
        words=[],
        task_words=max([ReferenceConfig.task_words, *(len(split_words(str(task))) for task in meta.tasks.index)]),
    )


def _with_statistics(config: ReferenceConfig, frames: Examples, tasks: list[str]) -> ReferenceConfig:
    actions, states = frames["labels"].flatten(0, 1), frames["state"].double().numpy()
    commands, spread = frames["labels"][:, 0].double().numpy(), states.std(axis=0)
    sentences = {" ".join(split_words(task)) for task in set(tasks)}
    # The network pools the words, so "red on blue" and "blue on red" each need an entry of their own.
    bags = Counter(frozenset(sentence.split()) for sentence in sentences)
    twins = [sentence for sentence in sentences if bags[frozenset(sentence.split())] > 1 and " " in sentence]
    return replace(
        config,
        action_low=actions.amin(dim=0).tolist(),
        action_high=actions.amax(dim=0).tolist(),
        state_mean=states.mean(axis=0).tolist(),
        state_std=np.where(spread > 1e-4, spread, 1).tolist(),  # a value that never changed may yet jitter
        pose_columns=[_pose_column(command, states) for command in commands.T],
        words=sorted({word for bag in bags for word in bag}) + sorted(twins),
    )


def _pose_column(command: np.ndarray, states: np.ndarray) -> int | None:
    """Found in the data, since names may be missing, may differ, or may be shared by a position and its change."""
    distances = np.sqrt(((states - command[:, None]) ** 2).mean(axis=0))
    return int(distances.argmin()) if len(distances) and distances.min() < FOLLOWING * command.std() else None


def _as_examples(config: ReferenceConfig, frames: Examples, tasks: list[str]) -> Examples:
    grid, ids = config.codec().grid, {task: config.word_ids(task) for task in set(tasks)}
    for rows in frames["labels"].split(1024):  # in place, since the grid works in float64
        rows.copy_(torch.from_numpy(grid.levels(rows.numpy())))
    # Past an episode's end LeRobot repeats its last action. That holds a position, but would keep a velocity going.
    frames["counted"] |= torch.tensor([column is not None for column in config.pose_columns])
    pose = torch.from_numpy(grid.levels(config.pose(frames["state"].numpy()))).float()
    return frames | {"words": torch.tensor([ids[task] for task in tasks]), "pose": pose}
