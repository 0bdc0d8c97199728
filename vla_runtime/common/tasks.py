"""The tasks that a policy knows, among which a goal's planner chooses. Needs no torch."""

import csv
import io
import json
import logging
import os
import re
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
DATASET_TASKS = ("meta/tasks.parquet", "meta/tasks.jsonl")  # In a LeRobotDataset of version 3, and of version 2.
LIST_MARK = re.compile(r"^([-*\u2022]|[0-9]+[.)])\s+")  # A bullet or a number before a task.
TaskSource = str | os.PathLike[str] | Iterable[str]


def read_tasks(source: TaskSource) -> tuple[str, ...]:
    """From a list, a file, or a LeRobotDataset's folder."""
    if isinstance(source, Mapping) or not isinstance(source, str | os.PathLike | Iterable):
        raise InputError(f"tasks must be a list, a file or a dataset's folder, not {source!r}.")
    if not isinstance(source, str | os.PathLike):
        return _checked(source, "The list of tasks")
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir may raise)
        return _checked(_of_dataset(path), str(source))
    return _checked(_of_file(path), str(source))


def known_tasks(policy: object, ref: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """The policy's own `known_tasks`, or else its checkpoint's. It is empty if there is no list."""
    own = getattr(policy, "known_tasks", ())
    if isinstance(own, list | tuple) and own:
        try:
            return read_tasks(own)
        except InputError as error:  # The policy still serves robots that bring a task, or a list of their own.
            logging.getLogger(__name__).warning("The policy's known_tasks are not used. %s", error)
    return of_checkpoint(checkpoints.locate(ref).folder, options) if checkpoints.is_checkpoint(ref) else ()


def of_checkpoint(folder: Path, options: Mapping[str, Any] | None = None) -> tuple[str, ...]:
    """Those of its list, or else of its training data, if that is on this machine and has few enough."""
    if (file := folder / checkpoints.TASKS).is_file():
        # Its lines are the training data's own words, so nothing in them is taken for a comment or a bullet.
        return _checked(read_text(file, MAX_FILE_BYTES).split("\n"), str(file))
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


def _checked(lines: Iterable[Any], where: str) -> tuple[str, ...]:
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


def _of_dataset(folder: Path) -> list[Any]:
    for name in DATASET_TASKS:
        if os.path.isfile(folder / name):  # noqa: PTH113 (Path.is_file may raise)
            return _of_file(folder / name)
    raise InputError(f"{folder} has no {DATASET_TASKS[0]}. Name a LeRobotDataset's folder, or a file of tasks.")


def _of_file(file: Path) -> list[Any]:
    """Most policies take any text for a task, so a table's or a list's punctuation must never pass for one."""
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        return _of_parquet(file)
    text = read_text(file, MAX_FILE_BYTES)
    try:
        if suffix in (".json", ".jsonl"):
            return _of_json(text, has_row_per_line=suffix == ".jsonl")
        if suffix in (".csv", ".tsv"):
            return _of_table(text, "," if suffix == ".csv" else "\t")
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"Cannot read {file}: {first_line(error)}.") from error
    if suffix in (".yaml", ".yml", ".toml"):
        raise InputError(f"Cannot read {file} as a list of tasks. Save one on each line of a .txt file.")
    lines = [line.strip() for line in text.split("\n")]
    return [LIST_MARK.sub("", line) for line in lines if not line.startswith("#")]


def _of_json(text: str, has_row_per_line: bool) -> list[Any]:
    rows = [json.loads(line) for line in text.split("\n") if line.strip()] if has_row_per_line else json.loads(text)
    if not isinstance(rows, list) or any(isinstance(row, dict) and "task" not in row for row in rows):
        raise ValueError('it must list texts, or objects with the key "task"')
    return [row["task"] if isinstance(row, dict) else row for row in rows]


def _of_table(text: str, delimiter: str) -> list[str]:
    # A spreadsheet in much of Europe puts semicolons between the columns.
    for between in (delimiter, ";"):
        rows = [row for row in csv.reader(io.StringIO(text), delimiter=between) if row]
        heading = [name.strip().lower() for name in rows[0]] if rows else []
        for name in ("task", "tasks"):
            if name in heading:
                column = heading.index(name)
                return [row[column] for row in rows[1:] if column < len(row)]
    rows = [row for row in csv.reader(io.StringIO(text), delimiter=delimiter) if row]
    if any(len(row) > 1 or ";" in row[0] for row in rows):
        raise ValueError('it has several columns, and none is named "task"')
    return [row[0] for row in rows]


def _of_parquet(file: Path) -> list[Any]:
    try:
        import pyarrow.parquet as pq  # The base install lacks it.
    except ImportError as error:
        raise InputError("Reading a dataset's tasks needs pyarrow. Install it, or list them in a file.") from error
    try:
        table = pq.ParquetFile(file).read()
        # The tasks are pandas' index, which has a name only in LeRobot's later releases.
        tasks: list[Any] = table["task" if "task" in table.column_names else "__index_level_0__"].to_pylist()
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {file}: {first_line(error)}.") from error
    return tasks
