"""A LeRobotDataset that grows by whole episodes, and that LeRobot can open at any moment.

LeRobot's own writer keeps files open across episodes and rewrites its metadata in place, so a crash loses them all.
Here an episode's files are written aside, and then renamed into the dataset in an order in which nothing refers to
what is not there yet: videos, tasks, notes, rows, the index of episodes, statistics, and last info.json's totals.
"""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

import pandas as pd  # type: ignore[import-untyped]
import pyarrow as pa
import pyarrow.parquet as pq
from lerobot.datasets import LeRobotDatasetMetadata
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.utils import (
    DATA_DIR,
    DEFAULT_EPISODES_PATH,
    DEFAULT_TASKS_PATH,
    EPISODES_DIR,
    INFO_PATH,
    STATS_PATH,
    serialize_dict,
)

from vla_runtime.errors import InputError
from vla_runtime.recording.contents import FORMAT_VERSION, MARKER, NOTES, Contents, read_contents
from vla_runtime.recording.episode import EpisodeFiles, Features, Stats
from vla_runtime.recording.messages import INTERVENTION, STAGING
from vla_runtime.recording.migration import add_interventions
from vla_runtime.recording.staging import Staging, sync

# The index's newest file is rewritten for each episode, so its size is bounded. A file for each episode would have a
# footer of about 50 kB, and would slow down every reader.
EPISODES_PER_INDEX_FILE = 50


class DatasetStore:
    """After any error, only `close` may be called."""

    def __init__(self, root: Path, features: Features, rate_hz: int, robot_type: str, append: bool) -> None:
        self._root = root
        self._episode: EpisodeFiles | None = None
        self._episode_tasks: list[str] = []
        self._index: pa.Table | None = None  # These are the rows of the index's newest file, if this run began it.
        self._staging = Staging(root)
        with contextlib.ExitStack() as on_error:
            on_error.callback(self._staging.unlock)
            self._is_new = all(path.name == STAGING for path in root.iterdir())
            if self._is_new:
                on_error.callback(self._tidy)
                self._contents = self._create(features, rate_hz, robot_type)
            elif append:
                self._contents = read_contents(root, features, rate_hz)
                on_error.callback(self._tidy)
                self._recover()
                add_interventions(root, self._staging, self._contents.info, features.get(INTERVENTION))
            else:
                raise InputError(f"{root} is not empty. Nothing is overwritten: choose another --record.")
            on_error.pop_all()
        self._saved_tasks = len(self._contents.tasks)
        self._file_kinds = [*(f"videos/{key}" for key in self._contents.video_keys), DATA_DIR]

    @property
    def episodes(self) -> int:
        return int(self._contents.info.total_episodes)

    def add(self, row: dict[str, Any], task: str) -> None:
        contents = self._contents
        info = contents.info
        if self._episode is None:
            videos = {key: self._staging.path(self._next_name(f"videos/{key}")) for key in contents.video_keys}
            self._episode = EpisodeFiles(info.features, info.fps, self._staging.path(self._next_name(DATA_DIR)), videos)
            self._episode_tasks = []
        if task not in self._episode_tasks:
            self._episode_tasks.append(task)
        number = self._episode.length
        position = {
            "timestamp": number / info.fps,
            "frame_index": number,
            "episode_index": info.total_episodes,
            "index": info.total_frames + number,
            "task_index": contents.tasks.setdefault(task, len(contents.tasks)),
        }
        self._episode.add(row | position)

    def save_episode(self, notes: dict[str, Any]) -> None:
        """The notes go into a file of their own, since an index that another writer began has no columns for them."""
        contents = self._contents
        episode = self._episode
        assert episode is not None
        stats = episode.finish()
        self._episode = None
        if contents.index_schema is not None and f"stats/{INTERVENTION}/count" not in contents.index_schema.names:
            stats.pop(INTERVENTION, None)  # The column was added later, and the earlier episodes have no statistics.
        notes_text = json.dumps({"episode_index": self.episodes} | notes, indent=4) + "\n"
        notes_name = self._staging.write(NOTES.format(self.episodes), notes_text.encode())
        *videos, rows = (self._next_name(kind) for kind in self._file_kinds)
        for kind in self._file_kinds:
            contents.last_places[kind] = contents.next_place(kind)
        index = self._stage_index(episode.length, stats)
        for key, video_info in episode.video_infos.items():
            contents.info.features[key].setdefault("info", video_info)
        contents.info.total_episodes += 1
        contents.info.total_frames += episode.length
        contents.stats = stats if contents.stats is None else aggregate_stats([contents.stats, stats])
        self._staging.publish([*videos, *self._stage_tasks(), notes_name, rows, index, *self._stage_totals()])

    def drop_episode(self) -> None:
        if self._episode is not None:
            self._episode.abandon()
            self._episode = None
        self._staging.clear()
        tasks = self._contents.tasks
        while len(tasks) > self._saved_tasks:  # Only the dropped episode had these, the newest.
            tasks.popitem()

    def close(self) -> None:
        """Drops an episode that has not been saved."""
        try:
            if self._episode is not None:
                self._episode.abandon()
        finally:
            self._tidy()
            self._staging.unlock()

    def _create(self, features: Features, rate_hz: int, robot_type: str) -> Contents:
        self._staging.clear()
        draft = self._staging.path("dataset")
        info = LeRobotDatasetMetadata.create("local/recording", rate_hz, features, robot_type, draft).info
        (draft / MARKER).write_text(json.dumps({"format_version": FORMAT_VERSION}) + "\n")
        for name in (MARKER, INFO_PATH):
            sync(draft / name)
        (draft / "meta").replace(self._root / "meta")
        return Contents(info)

    def _recover(self) -> None:
        self._staging.clear()
        for path in self._contents.leftovers:
            path.unlink()
        if self._contents.miscounted:
            self._staging.publish(self._stage_totals())

    def _tidy(self) -> None:
        self._staging.clear()
        # A dataset without episodes goes, or the same command would next be refused.
        if self._is_new and not any((self._root / EPISODES_DIR).glob("*/*.parquet")):
            with contextlib.suppress(OSError):
                for name in ("videos", DATA_DIR):
                    shutil.rmtree(self._root / name, ignore_errors=True)
                # One rename takes the metadata away, so that a crash here leaves no half of it.
                if (self._root / "meta").exists():
                    (self._root / "meta").replace(self._root / STAGING)
                self._staging.clear()
                self._root.rmdir()

    def _next_name(self, kind: str) -> str:
        return self._contents.name(kind, self._contents.next_place(kind))

    def _stage_index(self, length: int, stats: Stats) -> str:
        contents = self._contents
        if self._index is None or len(self._index) >= EPISODES_PER_INDEX_FILE:
            contents.last_places[EPISODES_DIR] = contents.next_place(EPISODES_DIR)
            self._index = None
        table = pa.Table.from_pylist([self._index_row(length, stats)])
        if contents.index_schema is None:
            contents.index_schema = table.schema
        table = _conformed(table, contents.index_schema)
        self._index = table if self._index is None else pa.concat_tables([self._index, table]).combine_chunks()
        buffer = pa.BufferOutputStream()
        pq.write_table(self._index, buffer, compression="zstd", use_dictionary=False, write_statistics=False)
        chunk, file = contents.last_places[EPISODES_DIR]
        name = DEFAULT_EPISODES_PATH.format(chunk_index=chunk, file_index=file)
        return self._staging.write(name, buffer.getvalue().to_pybytes())

    def _index_row(self, length: int, stats: Stats) -> dict[str, Any]:
        info = self._contents.info
        row = {
            "episode_index": info.total_episodes,
            "tasks": self._episode_tasks,
            "length": length,
            "dataset_from_index": info.total_frames,
            "dataset_to_index": info.total_frames + length,
        }
        for kind, (chunk, file) in self._contents.last_places.items():
            row[f"{kind}/chunk_index"] = chunk
            row[f"{kind}/file_index"] = file
        for key in self._contents.video_keys:
            row[f"videos/{key}/from_timestamp"] = 0.0
            row[f"videos/{key}/to_timestamp"] = length / info.fps
        return row | {f"stats/{key}/{name}": value.tolist() for key in stats for name, value in stats[key].items()}

    def _stage_tasks(self) -> list[str]:
        tasks = self._contents.tasks
        if len(tasks) == self._saved_tasks:
            return []
        self._saved_tasks = len(tasks)
        table = pd.DataFrame({"task_index": list(tasks.values())}, index=pd.Index(list(tasks), name="task"))
        return [self._staging.write(DEFAULT_TASKS_PATH, table.to_parquet())]

    def _stage_totals(self) -> list[str]:
        contents = self._contents
        contents.info.total_tasks = len(contents.tasks)
        contents.info.splits = {"train": f"0:{contents.info.total_episodes}"}
        files = {STATS_PATH: serialize_dict(contents.stats or {}), INFO_PATH: contents.info.to_dict()}
        return [self._staging.write(name, json.dumps(content, indent=4).encode()) for name, content in files.items()]


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """LeRobot refuses an index whose files differ in their columns, and another writer may have made the first."""
    present = set(table.column_names)
    columns = [table[name] if name in present else pa.nulls(len(table)) for name in schema.names]
    return pa.Table.from_arrays(columns, schema.names).cast(schema, safe=False)
