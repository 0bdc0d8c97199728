"""A writer's process, a thread that feeds it from a bounded queue, and one that listens to it and replaces it."""

import contextlib
import logging
import os
import pickle
import threading
from collections import deque
from dataclasses import replace
from typing import IO

from vla_runtime.common.children import read_answer, start_child
from vla_runtime.control.trace import Frame
from vla_runtime.errors import InputError
from vla_runtime.recording.messages import BACKLOG_BYTES, TICK_BYTES, EpisodeEnd, Opening
from vla_runtime.recording.unsaved import Unsaved

PATIENCE_S = 5
MAX_RESTARTS = 3


class Writer:
    def __init__(self, opening: Opening, may_wait: bool, max_backlog_bytes: int = BACKLOG_BYTES) -> None:
        self.opening = opening
        self.dropped_frames = 0
        self._may_wait = may_wait
        self._max_bytes = max_backlog_bytes
        self._changed = threading.Condition()
        self._queue: deque[tuple[object, int]] = deque()
        self._unsaved = Unsaved()
        self._is_feeding = False
        self._bytes = 0
        self._unconfirmed = 0  # These episodes have ended, and the writer has yet to say that they are saved.
        self._dropping = False
        self._closing = False
        self._failure = ""
        self._answered = threading.Event()
        self._listener = threading.Thread(target=self._supervise, name="vla-record-answers", daemon=True)
        self._listener.start()

    def wait_until_ready(self) -> None:
        self._answered.wait()
        if self._failure:
            raise InputError(self._failure)

    def add(self, frame: Frame) -> None:
        """When the writer is too far behind the episode ends there, since a gap would falsify its timestamps."""
        size = TICK_BYTES + sum(image.nbytes for image in frame.observation.images.values())
        with self._changed:
            if self._may_wait:
                self._changed.wait_for(lambda: not self._bytes or self._bytes + size <= self._max_bytes)
            elif self._bytes > (self._max_bytes // 2 if self._dropping else self._max_bytes):
                if not self._dropping:
                    self._put_end(EpisodeEnd())
                    warning = "The writer of %s is too far behind, so ticks are being dropped."
                    log = logging.getLogger(__name__)
                    threading.Thread(target=log.warning, args=(warning, self.opening.target)).start()
                self._dropping = True
                self.dropped_frames += 1
                return
            self._dropping = False
            self._put(frame, size)

    def end_episode(self, outcome: str | None, is_dropped: bool = False) -> None:
        """If the opening `confirms`, this returns once the episode is on the disk, or raises OSError."""
        with self._changed:
            self._put_end(EpisodeEnd(outcome, is_dropped))
            self._changed.wait_for(lambda: not self._unconfirmed or self._failure)
            if self._unconfirmed:
                raise OSError(self._failure)

    def close(self) -> str:
        """Why the writer failed, if it did."""
        log = logging.getLogger(__name__)
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        self._listener.join(PATIENCE_S)
        if self._listener.is_alive():
            risk = f" Ctrl-C now would lose its last {len(self._queue)} ticks." if self._queue else ""
            log.warning("Still writing %s.%s", self.opening.target, risk)
        self._listener.join()
        if self.dropped_frames:
            log.warning(
                "The writer of %s fell behind: %d ticks are missing, and an episode ends at each gap.",
                self.opening.target,
                self.dropped_frames,
            )
        return self._failure

    def _put_end(self, end: EpisodeEnd) -> None:
        if self.opening.confirms:
            self._unconfirmed += 1
        self._put(end, 0)

    def _put(self, message: object, size: int) -> None:
        if not self._failure:
            self._queue.append((message, size))
            self._bytes += size
            self._changed.notify_all()

    def _feed(self, pipe: IO[bytes]) -> None:
        # The pipe breaks only if the writer has ended, and the listener reports that.
        with contextlib.suppress(OSError), pipe:
            while (message := self._next()) is not None:
                pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
                pipe.flush()

    def _next(self) -> object | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing or not self._is_feeding)
            if not self._queue or not self._is_feeding:
                return None
            message, size = self._queue.popleft()
            self._bytes -= size
            if self.opening.restarts:
                self._unsaved.add(message, size)
            self._changed.notify_all()
            return message

    def _supervise(self) -> None:
        """A robot's episodes cannot be run again, so a writer that a signal has ended is replaced."""
        try:
            failure, status = self._run_process(self.opening)
            for _ in range(MAX_RESTARTS):
                if failure or status >= 0 or not self.opening.restarts or not self._answered.is_set():
                    break
                lost = self._unsaved.forgotten_ticks
                logging.getLogger(__name__).warning(
                    "The writer of %s was killed, and another takes over. %s",
                    self.opening.target,
                    f"{lost} ticks that it had not saved are lost." if lost else "Nothing is lost.",
                )
                failure, status = self._run_process(replace(self.opening, append=True))
            if failure or status or not self._closing:
                self._fail(failure or self.opening.failure(f"the writer ended with status {status}"))
        except OSError as error:
            self._fail(self.opening.failure(f"its writer could not be started: {error}"))
        finally:
            self._answered.set()

    def _run_process(self, opening: Opening) -> tuple[str, int]:
        """Gives the failure that it reported, if any, and its exit status."""
        environment = {"SVT_LOG": "1"} | dict(os.environ) | {"HF_HUB_OFFLINE": "1"}
        process = start_child("vla_runtime.recording.writer_main", environment=environment)
        assert process.stdin is not None and process.stdout is not None
        with contextlib.suppress(OSError):
            pickle.dump(opening, process.stdin)
            process.stdin.flush()
        feeder = threading.Thread(target=self._feed, args=(process.stdin,), name="vla-record", daemon=True)
        failure = ""
        with process.stdout:
            while (answer := read_answer(process)) is not None:
                if "failure" in answer:
                    failure = answer["failure"]
                elif "ready" in answer:
                    self._send_again(answer["episodes"])
                    feeder.start()
                    self._answered.set()
                else:
                    self._note_saved(answer["episodes"])
        with self._changed:
            self._is_feeding = False
            self._changed.notify_all()
        if feeder.ident is not None:
            feeder.join()
        with contextlib.suppress(OSError):
            process.stdin.close()
        return failure, process.wait()

    def _send_again(self, episodes: int) -> None:
        with self._changed:
            again = self._unsaved.take(episodes)
            self._queue.extendleft(reversed(again))
            self._bytes += sum(size for _, size in again)
            self._is_feeding = True

    def _note_saved(self, episodes: int) -> None:
        with self._changed:
            self._unsaved.note_saved(episodes)
            self._unconfirmed = max(self._unconfirmed - 1, 0)
            self._changed.notify_all()

    def _fail(self, failure: str) -> None:
        with self._changed:
            self._failure = failure
            self._queue.clear()
            self._bytes = 0
            self._changed.notify_all()
        if self._answered.is_set() and not self._closing and not self.opening.confirms:
            logging.getLogger(__name__).warning("%s The run goes on without it.", failure)
