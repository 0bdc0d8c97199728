"""Reads the actions of a LeRobot dataset's episodes from its parquet files. Needs neither LeRobot nor the videos."""

import os
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import parquet

from vla_runtime.contracts import Floats
from vla_runtime.errors import InputError, one_line

COLUMNS = ["episode_index", "frame_index", "action"]


def read_episodes(dataset: str, most: int) -> list[Floats]:
    """The first `most` episodes, each [frames, axes]. Version 2 has a file for each, and version 3 many in a file."""
    folder = Path(os.path.expanduser(dataset))
    if not (files := sorted(folder.glob("data/*/[!.]*.parquet"))):
        raise InputError(f"{dataset} has no data/*/*.parquet. Name the folder of a LeRobot dataset.")
    frames: dict[int, dict[int, Floats]] = defaultdict(dict)
    for path in files:
        if len(frames) > most:  # the last one wanted may go on in the next file
            break
        try:
            if missing := [name for name in COLUMNS if name not in parquet.read_schema(path).names]:
                raise ValueError(f"it has no column {missing[0]!r}")
            for batch in parquet.ParquetFile(path).iter_batches(columns=COLUMNS):
                for episode, frame, action in zip(*(batch[name].to_pylist() for name in COLUMNS), strict=True):
                    frames[int(episode)][int(frame)] = np.array(action, dtype=np.float64).ravel()
                if len(frames) > most:
                    break
        except (OSError, TypeError, ValueError, pyarrow.ArrowException) as error:
            cause = one_line(error)
            raise InputError(f"Cannot read {path}: {cause}. Is the dataset whole, and not Git LFS pointers?") from error
    episodes = [[action for _, action in sorted(frames[number].items())] for number in sorted(frames)[:most]]
    actions = [action for episode in episodes for action in episode]
    if len({len(action) for action in actions}) != 1 or not len(actions[0]) or not np.isfinite(actions).all():
        raise InputError(f"The actions in {dataset} must be finite numbers, as many in each frame.")
    return [np.array(episode) for episode in episodes]
