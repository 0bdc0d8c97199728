"""The event log of an engine or a robot: one JSON object a line, in files that rotate. Writing never waits."""

import json
import logging
import os
import queue
import sys
import threading
from collections import deque
from datetime import datetime, timezone
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from typing_extensions import Self

from vla_runtime.errors import InputError

FORMAT_VERSION = 1
FILE_BYTES = 10 * 2**20
OLDER_FILES = 4
RECENT_EVENTS = 50
MAX_UNWRITTEN = 10_000  # While the disk hangs, further events are counted and dropped.
CLOSING_S = 2
Event = dict[str, Any]


class EventLog:
    """Any thread may write. Without a file, it only keeps the recent events."""

    def __init__(self, file: str | Path | None = None) -> None:
        self.file = None if file is None else Path(os.path.expanduser(file))
        self.recent: deque[Event] = deque(maxlen=RECENT_EVENTS)
        self._unwritten: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread: threading.Thread | None = None
        if self.file is not None:
            self._thread = threading.Thread(target=self._run, args=(_open(self.file),), name="vla-events", daemon=True)
            self._thread.start()

    @classmethod
    def chosen_or_default(cls, file: str | Path | None, default_name: str) -> Self:
        """A file that the user chose must be writable. The default one need not be, as on a read-only system."""
        if file is not None:
            return cls(file)
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        try:
            return cls(Path(state, "vla-runtime", f"{default_name}.jsonl"))
        except InputError as error:
            logging.getLogger(__name__).warning("No events will be kept. %s", error)
            return cls()

    def write(self, event: str, **fields: Any) -> None:
        """A field that is None is left out."""
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
        entry = {"format_version": FORMAT_VERSION, "time": now, "process": os.getpid(), "event": event}
        entry |= {name: value for name, value in fields.items() if value is not None}
        self.recent.append(entry)
        if self._thread is None:
            return
        if self._unwritten.qsize() >= MAX_UNWRITTEN:
            self._dropped += 1
            return
        if self._dropped:
            entry = entry | {"dropped_before": self._dropped}
            self._dropped = 0
        self._unwritten.put(entry)

    def close(self) -> None:
        if self._thread is not None:
            self._unwritten.put(None)
            self._thread.join(CLOSING_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, handler: logging.Handler) -> None:
        # The lines are ASCII, so no control character of a task reaches the terminal that shows the file.
        while (entry := self._unwritten.get()) is not None:
            handler.emit(logging.makeLogRecord({"msg": json.dumps(entry, default=str)}))
        handler.close()


class _Handler(RotatingFileHandler):
    _has_warned = False

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk gets one warning, where the library would print a traceback for each event."""
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning("Cannot write events to %s (%s).", self.baseFilename, sys.exc_info()[1])


def _open(file: Path) -> logging.Handler:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        return _Handler(file, maxBytes=FILE_BYTES, backupCount=OLDER_FILES, encoding="ascii")
    except OSError as error:
        raise InputError(f"Cannot write events to {file} ({error.strerror}). Choose another --event-log.") from error
