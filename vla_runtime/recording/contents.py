"""Reads what a dataset holds, for a run that continues it. Nothing here changes a file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lerobot.datasets.compute_stats import aggregate_stats
from lerobot.datasets.dataset_metadata import CODEBASE_VERSION
from lerobot.datasets.io_utils import load_info, load_stats, load_tasks
from lerobot.datasets.utils import DATA_DIR, EPISODES_DIR, update_chunk_file_indices
from lerobot.utils.constants import DEFAULT_FEATURES

from vla_runtime.errors import InputError, named
from vla_runtime.recording.episode import Features, Stats
from vla_runtime.recording.messages import INTERVENTION

FORMAT_VERSION = 1  # This is the version of the columns that we add to LeRobot's.
MARKER = "meta/vla_recording.json"
NOTES = "meta/vla_episodes/episode-{:06d}.json"  # An episode's outcome and checkpoints, by its index.
Place = tuple[int, int]  # LeRobot numbers a file by its chunk, and within that chunk.


@dataclass
class Contents:
    info: Any  # LeRobot's DatasetInfo
    tasks: dict[str, int] = field(default_factory=dict)
    stats: Stats | None = None
    index_schema: pa.Schema | None = None  # The index is meta/episodes, which has a row for each episode.
    last_places: dict[str, Place] = field(default_factory=dict)  # For "data", "meta/episodes" and "videos/KEY".
    leftovers: list[Path] = field(default_factory=list)  # These files are of an episode that a crash cut short.
    miscounted: bool = False  # A crash came between the index and the totals or the statistics.

    @property
    def video_keys(self) -> list[str]:
        return [key for key, feature in self.info.features.items() if feature["dtype"] == "video"]

    def next_place(self, kind: str) -> Place:
        if kind not in self.last_places:
            return 0, 0
        chunk, file = update_chunk_file_indices(*self.last_places[kind], self.info.chunks_size)
        return chunk, file

    def name(self, kind: str, place: Place) -> str:
        """The path of a file of rows or of video, from the dataset's root."""
        template: str = self.info.data_path if kind == DATA_DIR else self.info.video_path
        return template.format(video_key=kind.removeprefix("videos/"), chunk_index=place[0], file_index=place[1])


def read_contents(root: Path, features: Features, rate_hz: int) -> Contents:
    """Raises InputError unless episodes with these features and this rate can follow."""
    try:
        contents = Contents(load_info(root))
        problems = _version_problems(root, contents.info) or _differences(contents.info, features, rate_hz)
        if not problems:
            _read_episodes(root, contents)
    except (OSError, ValueError, KeyError, TypeError) as error:
        problems = [f"it is damaged ({named(error)})"]
    if problems:
        raise InputError(f"Cannot append to {root}: {'; '.join(problems)}. Choose another --record.")
    return contents


def _version_problems(root: Path, info: Any) -> list[str]:
    if info.codebase_version != CODEBASE_VERSION:
        return [f"it is in LeRobot's format {info.codebase_version}, not {CODEBASE_VERSION}"]
    # LeRobot's tools leave the marker behind when they copy a dataset.
    if (root / MARKER).exists():
        version = json.loads((root / MARKER).read_bytes())["format_version"]
        if version != FORMAT_VERSION:
            return [f"its format_version is {version}, and this release writes {FORMAT_VERSION}"]
    return []


def _differences(info: Any, ours: Features, rate_hz: int) -> list[str]:
    theirs = {key: feature for key, feature in info.features.items() if key not in DEFAULT_FEATURES}
    optional = {INTERVENTION}  # The store adds this column to a dataset, and any run can fill it.
    found = []
    if info.fps != rate_hz:
        found.append(f"its rate is {info.fps} Hz, and this run's is {rate_hz} Hz")
    if missing := [key for key in ours if key not in theirs and key not in optional]:
        found.append(f"it lacks {', '.join(missing)}")
    if extra := [key for key in theirs if key not in ours and key not in optional]:
        found.append(f"this run lacks {', '.join(extra)}")
    for key in (key for key in ours if key in theirs):
        for aspect in ("names", "shape", "dtype"):
            if theirs[key].get(aspect) != ours[key][aspect]:
                found.append(
                    f"its {key} has the {aspect} {theirs[key].get(aspect)}, and this run's {ours[key][aspect]}"
                )
                break
    return found


def _read_episodes(root: Path, contents: Contents) -> None:
    """An episode is whole if it is in the index, because that is written after the episode's files are closed."""
    info = contents.info
    tables = _read_index(root, contents)
    rows = [row for table in tables for row in _columns(table, stats=False).to_pylist()]
    # A crash costs at most the episode that was being saved. If more is missing, we must not write over the remains.
    if len(rows) < info.total_episodes - 1 or [row["episode_index"] for row in rows] != list(range(len(rows))):
        raise ValueError(f"info.json counts {info.total_episodes} episodes, and {EPISODES_DIR} lists {len(rows)}")
    frames = sum(row["length"] for row in rows)
    for kind in (DATA_DIR, *(f"videos/{key}" for key in contents.video_keys)):
        _check_files(root, contents, kind, rows, frames)
    if (notes := root / NOTES.format(len(rows))).exists():
        contents.leftovers.append(notes)
    if rows:
        contents.index_schema = tables[0].schema
        contents.tasks = {task: int(index) for task, index in load_tasks(root)["task_index"].items()}
        if info.total_episodes == len(rows):
            contents.stats = _stored_stats(root)
    contents.miscounted = info.total_episodes != len(rows) or (bool(rows) and contents.stats is None)
    if rows and contents.miscounted:
        episodes = (row for table in tables for row in _columns(table, stats=True).to_pylist())
        contents.stats = aggregate_stats([_episode_stats(row) for row in episodes])
    info.total_episodes = len(rows)
    info.total_frames = frames


def _read_index(root: Path, contents: Contents) -> list[pa.Table]:
    paths = sorted((root / EPISODES_DIR).glob("*/*.parquet"))
    tables = []
    for path in paths:
        try:
            tables.append(pq.ParquetFile(path).read())
        except pa.ArrowInvalid:
            # LeRobot's own writer, which earlier releases used, leaves its newest file without a footer.
            if path != paths[-1]:
                raise
            contents.leftovers.append(path)
        else:
            chunk = int(path.parent.name.removeprefix("chunk-"))
            contents.last_places[EPISODES_DIR] = chunk, int(path.stem.removeprefix("file-"))
    return tables


def _check_files(root: Path, contents: Contents, kind: str, rows: list[dict[str, Any]], frames: int) -> None:
    places = {(row[f"{kind}/chunk_index"], row[f"{kind}/file_index"]) for row in rows}
    paths = {root / contents.name(kind, place) for place in places}
    if missing := sorted(path for path in paths if not path.is_file()):
        raise FileNotFoundError(missing[0].relative_to(root))
    if places:
        contents.last_places[kind] = max(places)
    following = root / contents.name(kind, contents.next_place(kind))
    if following.exists():
        contents.leftovers.append(following)
    if kind == DATA_DIR:
        # LeRobot reads every file here, and takes a row's position for its index.
        stored = sum(pq.read_metadata(path).num_rows for path in (root / kind).glob("*/*.parquet") if path != following)
        if stored != frames:
            raise ValueError(f"{EPISODES_DIR} lists {frames} frames, and {DATA_DIR} holds {stored}")


def _stored_stats(root: Path) -> Stats | None:
    try:
        stats: Stats | None = load_stats(root)
    except json.JSONDecodeError:
        return None
    return stats


def _columns(table: pa.Table, stats: bool) -> pa.Table:
    return table.select([name for name in table.column_names if name.startswith("stats/") == stats])


def _episode_stats(row: dict[str, Any]) -> Stats:
    stats: Stats = {}
    for column, value in row.items():
        _, key, name = column.split("/")
        if value is not None:
            stats.setdefault(key, {})[name] = np.array(value, np.int64 if name == "count" else np.float64)
    return stats
