"""What makes a process on another node act like this one: its files, its warnings and its errors."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from vla_runtime.errors import DecodeError, EngineError, InputError

# The process or its node has gone, through no fault of the work that it was given.
LOSSES = (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError, ray.exceptions.ObjectLostError)
MAX_LOSSES = 3  # of one piece of work, or of one process while it starts. After that, the work is what kills them


@dataclass(frozen=True)
class Files:
    """Nothing is copied between nodes: each needs the same files at the same paths."""

    folder: str
    paths: tuple[str, ...]

    @classmethod
    def named_in(cls, *options: object) -> "Files":
        """Whichever of the options, however nested, is a path here."""
        here = (os.path.expanduser(text) for text in _texts(options))
        return cls(str(Path.cwd()), tuple(path for path in here if os.path.exists(path)))  # noqa: PTH110 (it never raises)

    def find(self) -> None:
        """Checked first, or a folder that the node lacks would be taken for a Hugging Face id and downloaded."""
        if Path(self.folder).is_dir():
            os.chdir(self.folder)
        if missing := [path for path in self.paths if not Path(path).exists()]:
            raise InputError(
                f"The node {ray.util.get_node_ip_address()} has no {Path(self.folder, missing[0])}. "
                "Put it at that path on every node."
            )


class Warnings(logging.Handler):
    """Keeps a remote process's, for the command to show."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._kept: deque[str] = deque(maxlen=100)
        for package in ("vla_runtime", "vla_policies", "vla_envs"):
            logging.getLogger(package).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._kept.append(record.getMessage())

    def take(self) -> list[str]:
        return [self._kept.popleft() for _ in range(len(self._kept))]


def result_of(call: Any) -> Any:
    """An error that was written for the user is raised as it was, without Ray's traceback in its message."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, InputError | DecodeError | EngineError | OSError):
            raise error.cause from None
        raise


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(inner)
