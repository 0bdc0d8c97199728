"""The tasks that a policy knows, among which a goal's planner chooses. Needs no torch."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vla_runtime.common import checkpoints, datasets
from vla_runtime.common.compatibility import check_task
from vla_runtime.common.encoding import read_text
from vla_runtime.errors import InputError, first_line

MAX_TASKS = 200  # Each is a line of the planner's prompt.
MAX_FILE_BYTES = 2**20
DATASET_TASKS = "meta/tasks.parquet"
TaskSource = str | os.PathLike[str] | Iterable[str]


def read_tasks(source: TaskSource) -> tuple[str, ...]:
    """From a list, a file with one task on each line, or a LeRobotDataset's folder."""
    if isinstance(source, Mapping) or not isinstance(source, str | os.PathLike | Iterable):
        raise InputError(f"tasks must be a list, a file or a dataset's folder, not {source!r}.")
    if not isinstance(source, str | os.PathLike):
        return _checked(source, "The list of tasks")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir may raise)
        return _checked(_of_dataset(path), str(source))
    return _checked(read_text(path, MAX_FILE_BYTES).split("\n"), str(source))


def known_tasks(policy: object, ref: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """The policy's own `known_tasks`, or else its checkpoint's. It is empty if there is no list."""
    if own := getattr(policy, "known_tasks", ()):
        return read_tasks(own)
    return of_checkpoint(checkpoints.locate(ref).folder, options) if checkpoints.is_checkpoint(ref) else ()


def of_checkpoint(folder: Path, options: Mapping[str, Any] | None = None) -> tuple[str, ...]:
    """Those of its list, or else of its training data, if that is on this machine and has few enough."""
    if (folder / checkpoints.TASKS).is_file():
        return read_tasks(folder / checkpoints.TASKS)
    places = []
    if dataset := (options or {}).get("dataset"):
        places.append(Path(os.path.expanduser(dataset)))
    # The rest is only a hint, so nothing that is wrong with it keeps a policy from being served.
    with suppress(InputError, KeyError, TypeError, AttributeError, OSError):
        places += datasets.local_places(checkpoints.read_json(folder / "train_config.json")["dataset"])
    for place in places:
        with suppress(InputError):
            return _checked(_of_dataset(place), str(place))
    return ()


def write_tasks(folder: Path, tasks: Iterable[str]) -> None:
    """Into a checkpoint. If there are none, or too many to choose among, it gets no list."""
    with suppress(InputError):
        listed = _checked((" ".join(task.split()) for task in tasks), "")
        (folder / checkpoints.TASKS).write_text("".join(f"{task}\n" for task in listed), encoding="utf-8")


def _checked(lines: Iterable[str], where: str) -> tuple[str, ...]:
    given = list(lines)
    if not all(isinstance(line, str) for line in given):
        raise InputError(f"{where} must hold only text.")
    tasks = tuple(dict.fromkeys(line.strip() for line in given if line.strip()))
    if not 0 < len(tasks) <= MAX_TASKS:
        raise InputError(f"{where} has {len(tasks)} tasks, and a planner chooses among 1 to {MAX_TASKS}.")
    for number, task in enumerate(tasks, 1):
        try:
            check_task(task)
        except InputError as error:
            raise InputError(f"{where}, task {number}: {error}") from error
    return tasks


def _of_dataset(folder: Path) -> list[str]:
    file = folder / DATASET_TASKS
    if not os.path.isfile(file):  # noqa: PTH113 (Path.is_file may raise)
        raise InputError(f"{folder} has no {DATASET_TASKS}. Name a LeRobotDataset's folder, or a file of tasks.")
    try:
        import pyarrow.parquet as pq  # The base install lacks it.
    except ImportError as error:
        raise InputError("Reading a dataset's tasks needs pyarrow. Install it, or list them in a file.") from error
    try:
        table = pq.ParquetFile(file).read()
        # The tasks are pandas' index, which has a name only in LeRobot's later releases.
        tasks: list[str] = table["task" if "task" in table.column_names else "__index_level_0__"].to_pylist()
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {file}: {first_line(error)}.") from error
    return tasks
