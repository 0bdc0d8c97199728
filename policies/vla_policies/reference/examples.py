"""Collects the conveyor's demonstrations in worker processes, and lays them out as training tensors."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from vla_envs.conveyor.demonstrations import Demonstration, demonstrate
from vla_envs.conveyor.simulator import SPEC, Conveyor

from vla_policies.reference.config import ReferenceConfig, split_words
from vla_runtime.common.workers import worker_pool
from vla_runtime.contracts import Floats, Observation

FIRST_SEED = 1_000_000  # smaller seeds are never trained on
SEEDS_PER_TASK = 20


def collect(seeds: range) -> Iterator[list[Demonstration]]:
    """Yields the successful episodes among each SEEDS_PER_TASK seeds, in order."""
    groups = [seeds[start : start + SEEDS_PER_TASK] for start in range(0, len(seeds), SEEDS_PER_TASK)]
    with worker_pool() as pool:
        yield from pool.map(_demonstrate_all, groups)


def _demonstrate_all(seeds: range) -> list[Demonstration]:
    world = Conveyor()
    episodes = (demonstrate(world, seed, ReferenceConfig.chunk_steps) for seed in seeds)
    return [episode for episode in episodes if episode is not None]


def describe(episodes: Sequence[Demonstration]) -> ReferenceConfig:
    """The vocabulary, ranges and statistics that these episodes show."""
    observations = [observation for episode in episodes for observation in episode.observations]
    states = np.array([observation.state for observation in observations])
    actions = np.concatenate([episode.executed for episode in episodes])
    (shape,) = SPEC.cameras.values()
    return ReferenceConfig(
        rate_hz=SPEC.rate_hz,
        cameras={name: list(shape) for name in SPEC.cameras},
        longest_side=max(shape),
        keypoints=1,
        keypoint_mean=[0.0, 0.0],
        keypoint_std=[1.0, 1.0],
        action_names=[axis.name for axis in SPEC.axes],
        action_low=actions.min(axis=0).tolist(),
        action_high=actions.max(axis=0).tolist(),
        state_names=list(SPEC.state_names),
        state_mean=states.mean(axis=0).tolist(),
        state_std=states.std(axis=0).clip(1e-3).tolist(),
        pose_columns=[SPEC.state_names.index(axis.name) for axis in SPEC.axes],
        words=sorted({word for episode in episodes for word in split_words(episode.observations[0].task)}),
    )


def as_arrays(episodes: Sequence[Demonstration], config: ReferenceConfig) -> dict[str, np.ndarray]:
    """One row for each frame. `shown` and `labels` are its chunk, [steps, axes], in units of bins."""
    observations = [observation for episode in episodes for observation in episode.observations]
    chunks = [(e, slice(tick, tick + config.chunk_steps)) for e in episodes for tick in e.frame_ticks]
    states = np.array([observation.state for observation in observations])
    ((camera, shape),) = config.cameras.items()
    keypoints = np.concatenate([episode.keypoints for episode in episodes]) / shape[::-1] * 2 - 1
    codec = config.codec()
    return {
        "images.0": np.array([observation.images[camera] for observation in observations]),
        "words": np.array([config.word_ids(observation.task) for observation in observations]),
        "state": states,
        "keypoints": keypoints.astype(np.float32),
        "pose": codec.grid.levels(config.pose(states)).astype(np.float32),
        "shown": codec.grid.levels(np.array([episode.executed[ticks] for episode, ticks in chunks])).astype(np.float32),
        "labels": codec.grid.levels(np.array([episode.labels[ticks] for episode, ticks in chunks])).astype(np.float32),
    }


def collect_unrendered(seeds: range, config: ReferenceConfig) -> Iterator[dict[str, np.ndarray]]:
    """Yields, for each SEEDS_PER_TASK seeds, the rows of `as_arrays` that a decoder of FAST codes learns from.

    They have no images, which take half of the time, and there is one for every tick.
    """
    groups = [seeds[start : start + SEEDS_PER_TASK] for start in range(0, len(seeds), SEEDS_PER_TASK)]
    with worker_pool() as pool:
        yield from pool.map(partial(_unrendered_rows, config=config), groups)


class _UnrenderedConveyor(Conveyor):
    """Takes no pictures, and notes before each action the state and where the named block is, in pixels."""

    def reset(self, seed: int, task: str | None = None) -> None:
        super().reset(seed, task)
        self.states: list[Floats] = []
        self.keypoints: list[Floats] = []

    def observe(self) -> Observation:
        return Observation(images={}, state=self.state(), task=self.task.text)

    def send_action(self, action: Floats) -> None:
        self.states.append(self.state())
        self.keypoints.append(self.camera.project(self.block_position(self.task.colour)))
        super().send_action(action)


def _unrendered_rows(seeds: range, config: ReferenceConfig) -> dict[str, np.ndarray]:
    world = _UnrenderedConveyor()
    steps = config.chunk_steps
    words, states, keypoints, chunks = [], [], [], []
    for seed in seeds:
        if (episode := demonstrate(world, seed, steps)) is None:
            continue
        for tick in range(len(episode.labels) - steps):
            # Each code bears on every step, so a chunk cannot be shown with a slip and labelled without it.
            if not episode.slipped[tick : tick + steps - 1].any():
                words.append(config.word_ids(world.task.text))
                states.append(world.states[tick])
                keypoints.append(world.keypoints[tick])
                chunks.append(episode.labels[tick : tick + steps])
    (shape,) = config.cameras.values()
    grid = config.codec().grid
    state = np.array(states, np.float32).reshape(-1, len(config.state_names))
    return {
        "words": np.array(words, np.int64).reshape(-1, config.task_words + 1),
        "state": state,
        "keypoints": (np.reshape(keypoints, (-1, 2)) / shape[::-1] * 2 - 1).astype(np.float32),
        "pose": grid.levels(config.pose(state)).astype(np.float32),
        "labels": grid.levels(np.reshape(chunks, (-1, steps, grid.axes))).astype(np.float32),
    }
