"""A writer's process, and the thread that feeds it from a bounded queue."""

import contextlib
import logging
import os
import pickle
import threading
from collections import deque

from vla_runtime.common.children import read_answer, start_child
from vla_runtime.control.trace import Frame
from vla_runtime.errors import InputError
from vla_runtime.recording.messages import EpisodeEnd, Opening

MAX_BACKLOG_BYTES = 2**30
PATIENCE_S = 5
QUIET = {"SVT_LOG": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


class Writer:
    def __init__(self, opening: Opening, may_wait: bool, max_backlog_bytes: int = MAX_BACKLOG_BYTES) -> None:
        self._target, self._may_wait, self._max_bytes = opening.target, may_wait, max_backlog_bytes
        self._queue: deque[tuple[object, int]] = deque([(opening, 0)])
        self._changed, self._bytes, self._closing = threading.Condition(), 0, False
        self._dropping, self.dropped_frames, self._failure = False, 0, ""
        self._answered = threading.Event()
        environment = QUIET | dict(os.environ) | {"HF_HUB_OFFLINE": "1"}
        self._process = start_child("vla_runtime.recording.writer_main", environment=environment)
        self._thread = threading.Thread(target=self._pump, name="vla-record", daemon=True)
        self._thread.start()

    def wait_until_ready(self) -> None:
        self._answered.wait()
        if self._failure:
            raise InputError(self._failure)

    def add(self, frame: Frame) -> None:
        """When the writer is too far behind the episode ends there, since a gap would falsify its timestamps."""
        size = 1024 + sum(image.nbytes for image in frame.observation.images.values())
        with self._changed:
            if self._may_wait:
                self._changed.wait_for(lambda: not self._bytes or self._bytes + size <= self._max_bytes)
            elif self._bytes > (self._max_bytes // 2 if self._dropping else self._max_bytes):
                if not self._dropping:
                    self._put(EpisodeEnd(), 0)
                    warning = "The writer of %s is too far behind, so ticks are being dropped."
                    threading.Thread(target=logging.getLogger(__name__).warning, args=(warning, self._target)).start()
                self._dropping, self.dropped_frames = True, self.dropped_frames + 1
                return
            self._dropping = False
            self._put(frame, size)

    def end_episode(self, outcome: str | None) -> None:
        with self._changed:
            self._put(EpisodeEnd(outcome), 1)
            if self._may_wait:  # then a kill loses no episode that was reported
                self._changed.wait_for(lambda: not self._bytes)

    def close(self) -> str:
        """Why the writer failed, if it did."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(PATIENCE_S)
        if self._thread.is_alive():
            logging.getLogger(__name__).warning(
                "Still writing %s. Ctrl-C now would lose its last %d ticks.", self._target, len(self._queue)
            )
        self._thread.join()
        if self.dropped_frames:
            logging.getLogger(__name__).warning(
                "The writer of %s fell behind: %d ticks are missing, and an episode ends at each gap.",
                self._target,
                self.dropped_frames,
            )
        return self._failure

    def _put(self, message: object, size: int) -> None:
        if not self._failure:
            self._queue.append((message, size))
            self._bytes += size
            self._changed.notify_all()

    def _pump(self) -> None:
        pipe = self._process.stdin
        assert pipe is not None
        answer = None
        with contextlib.suppress(OSError), pipe:
            while (entry := self._next()) is not None:
                pickle.dump(entry[0], pipe, pickle.HIGHEST_PROTOCOL)
                pipe.flush()
                with self._changed:
                    self._bytes -= entry[1]
                    self._changed.notify_all()
                if isinstance(entry[0], Opening):
                    answer = read_answer(self._process)
                    if answer is None or "failure" in answer:
                        break
                    self._answered.set()
        with self._process:  # Leaving this block waits for the writer to end.
            if answer is None or "failure" not in answer:
                answer = read_answer(self._process)
        said = "" if answer is None else answer.get("failure", "")
        status = self._process.returncode
        if said or status:
            with self._changed:
                self._failure = f"Cannot record to {self._target} ({said or f'the writer ended with status {status}'})."
                self._queue.clear()
                self._bytes = 0
                self._changed.notify_all()
            if self._answered.is_set() and not self._closing:
                logging.getLogger(__name__).warning("%s The run goes on.", self._failure)
        self._answered.set()

    def _next(self) -> tuple[object, int] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            return self._queue.popleft() if self._queue else None
