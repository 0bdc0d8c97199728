"""Writes one episode's rows and videos, in files of its own."""

import contextlib
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lerobot.datasets.compute_stats import compute_episode_stats
from lerobot.datasets.feature_utils import get_hf_features_from_features

from vla_runtime.recording.cameras import PixelStats, VideoFile, to_png

ROW_GROUP_BYTES = 2**26  # A long episode's pictures go to the disk in groups of this size, which bounds the memory.
Features = dict[str, dict[str, Any]]
Stats = dict[str, dict[str, np.ndarray]]


def rows_writer(file: BinaryIO, schema: pa.Schema) -> pq.ParquetWriter:
    # LeRobot's streaming reader finds an episode's row groups by the statistics of `episode_index`.
    return pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=False, write_statistics=["episode_index"])


class EpisodeFiles:
    def __init__(self, features: Features, rate_hz: int, rows: Path, videos: dict[str, Path]) -> None:
        self.length = 0
        self.video_infos: dict[str, dict[str, Any]] = {}
        self._features = features
        self._schema = get_hf_features_from_features(features).arrow_schema
        self._videos = {key: VideoFile(path, features[key]["shape"], rate_hz) for key, path in videos.items()}
        self._pixels = {key: PixelStats() for key in features if features[key]["dtype"] in ("image", "video")}
        self._numbers: dict[str, list[np.ndarray]] = defaultdict(list)
        self._group: dict[str, list[Any]] = defaultdict(list)
        self._group_bytes = 0
        self._file = rows.open("wb")
        self._parquet = rows_writer(self._file, self._schema)

    def add(self, row: dict[str, Any]) -> None:
        """The row has a value for each feature."""
        if self._group_bytes > ROW_GROUP_BYTES:
            self._write_group()
        for key, feature in self._features.items():
            if key in self._pixels:
                self._add_picture(key, row[key])
            else:
                value = np.asarray(row[key], feature["dtype"]).reshape(feature["shape"])
                self._numbers[key].append(value)
                self._group[key].append(value.item() if value.size == 1 else value)
        self.length += 1

    def finish(self) -> Stats:
        self._write_group()
        self._parquet.close()
        self._file.close()
        self.video_infos = {key: video.finish() for key, video in self._videos.items()}
        numbers = {key: np.array(values, np.float64) for key, values in self._numbers.items()}
        stats: Stats = compute_episode_stats(numbers, self._features)
        for key, pixels in self._pixels.items():
            # LeRobot weighs a video by its pixels and a PNG by its frames, and its episodes may be in this dataset.
            stats[key] = pixels.summary(pixels.pixels if key in self._videos else self.length)
        return stats

    def abandon(self) -> None:
        """Closes the files, even on a full disk."""
        for key, video in self._videos.items():
            if key not in self.video_infos:
                video.abandon()
        with contextlib.suppress(OSError, pa.ArrowException):
            self._parquet.close()
        # Otherwise a writer that failed to close would try again when it is collected, and print a traceback.
        self._parquet.is_open = False
        with contextlib.suppress(OSError):
            self._file.close()

    def _add_picture(self, key: str, image: np.ndarray) -> None:
        shape = self._features[key]["shape"]
        if image.shape != shape:
            raise ValueError(f"{key} has the shape {image.shape}, not {shape}")
        if image.dtype.kind == "f":  # LeRobot takes such a picture to run from 0 to 1.
            image = (image.clip(0, 1) * 255).round().astype(np.uint8)
        self._pixels[key].add(image)
        if key in self._videos:
            self._videos[key].add(image)
        else:
            png = to_png(image)
            self._group[key].append({"bytes": png, "path": f"frame-{self.length:06d}.png"})
            self._group_bytes += len(png)

    def _write_group(self) -> None:
        self._parquet.write_table(pa.Table.from_pydict(self._group, self._schema))
        self._group.clear()
        self._group_bytes = 0
