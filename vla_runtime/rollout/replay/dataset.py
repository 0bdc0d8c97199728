"""The episodes of a LeRobotDataset, read through LeRobot's own class."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata

from vla_runtime.common import datasets
from vla_runtime.common.compatibility import ENVIRONMENT_STATE, Layout, names_of_scene
from vla_runtime.common.datasets import ACTION, SCENE, STATE
from vla_runtime.contracts import Floats, Observation
from vla_runtime.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RecordedEpisode:
    index: int
    rows: list[int]  # Where each tick's frame lies in the dataset.
    tasks: list[str]  # There is one for each tick.
    actions: Floats  # [ticks, axes]


class RecordedDataset:
    """It holds the actions and the tasks. Pictures are decoded only when they are asked for."""

    def __init__(self, source: Path | str, most_episodes: int | None, task: str | None) -> None:
        """A `task` replaces every recorded one."""
        self._source = source
        with datasets.reading(source):
            meta = LeRobotDatasetMetadata(*datasets.repo_and_root(source))
            if ACTION not in meta.features:
                raise InputError(f"{source} has no feature {ACTION!r}, so there is nothing to compare a policy with.")
            if not meta.total_frames:
                raise InputError(f"{source} has no frames. Record some episodes first.")
            wanted = None
            if most_episodes is not None and most_episodes < meta.total_episodes:
                wanted = list(range(most_episodes))
            self._dataset = LeRobotDataset(*datasets.repo_and_root(source), episodes=wanted, return_uint8=True)
            self._camera_keys = datasets.camera_keys(meta)
            self.episodes = self._read_episodes(task)
            self.layout = self._read_layout()

    def observe(self, episode: RecordedEpisode, tick: int) -> Observation:
        """The state is the robot's own values, and then the scene's."""
        with datasets.reading(self._source):
            frame = self._dataset[episode.rows[tick]]
        images = {name: datasets.picture(frame[key]).contiguous().numpy() for name, key in self._camera_keys.items()}
        parts = [np.asarray(frame.get(key, ()), np.float32).ravel() for key in (STATE, SCENE)]
        return Observation(images=images, state=np.concatenate(parts), task=episode.tasks[tick])

    def _read_episodes(self, task: str | None) -> list[RecordedEpisode]:
        columns = self._dataset.select_columns(["episode_index", "task_index", ACTION]).with_format("numpy")[:]
        indices = columns["episode_index"]
        actions = np.asarray(columns[ACTION], np.float64).reshape(len(indices), -1)
        if not (finite := np.isfinite(actions).all(axis=1)).all():
            spoilt = indices[finite.argmin()]
            raise InputError(f"{self._source} has an action that is not finite in episode {spoilt}. Drop that episode.")
        tasks = {int(index): task or str(text) for text, index in self._dataset.meta.tasks["task_index"].items()}
        episodes = []
        for index in np.unique(indices).tolist():
            rows = np.flatnonzero(indices == index)
            episode_tasks = [tasks[task_index] for task_index in columns["task_index"][rows].tolist()]
            episodes.append(
                RecordedEpisode(index=index, rows=rows.tolist(), tasks=episode_tasks, actions=actions[rows])
            )
        return episodes

    def _read_layout(self) -> Layout:
        meta = self._dataset.meta
        scene_names = tuple(datasets.feature_names(meta.features.get(SCENE)))
        if not all(name.startswith(ENVIRONMENT_STATE) for name in scene_names):
            scene_names = names_of_scene(len(scene_names))
        # Datasets differ in the order of a picture's `shape`, so a real frame gives the size.
        images = self.observe(self.episodes[0], 0).images
        return Layout(
            rate_hz=round(meta.fps),
            action_names=tuple(datasets.feature_names(meta.features[ACTION])),
            state_names=(*datasets.feature_names(meta.features.get(STATE)), *scene_names),
            cameras={name: (image.shape[0], image.shape[1]) for name, image in images.items()},
        )
