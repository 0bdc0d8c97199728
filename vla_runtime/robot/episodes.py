"""Cuts a robot's ticks into the recording's episodes, and gives them the operator's marks."""

from collections import deque
from collections.abc import Callable
from typing import Literal

from vla_runtime.common.clock import SECOND_NS, Clock
from vla_runtime.common.events import EventLog
from vla_runtime.control.trace import Frame
from vla_runtime.recording.recorder import Recorder

Mark = Literal["success", "failure", "dropped"]
MARKING_S = 30  # An episode that has stopped waits this long for a mark, as it cannot be changed once it is saved.
REPEAT_NS = SECOND_NS // 2  # A key that is pressed twice or held down would mark an episode of a few ticks.


class Episodes:
    """`mark` may be called from any thread, and the other methods from the control thread."""

    def __init__(
        self, recorder: Recorder, clock: Clock, notify: Callable[[str], object], events: EventLog, is_attended: bool
    ) -> None:
        """Unless `is_attended`, nobody can mark an episode, so none waits for that."""
        self._recorder = recorder
        self._clock = clock
        self._notify = notify
        self._events = events
        self.can_be_marked = is_attended and recorder.has_dataset
        self._marking_ns = MARKING_S * SECOND_NS if self.can_be_marked else 0
        self._marks: deque[Mark] = deque()
        self._recorded_at_ns = clock.now_ns()
        self._marked_at_ns: int | None = None

    def mark(self, mark: Mark) -> None:
        self._marks.append(mark)

    def note_tick(self, frame: Frame | None, is_recorded: bool) -> None:
        """`frame` is None if the robot could not be read."""
        self._heed_marks()  # A key that was pressed before this tick is not meant for an episode that begins with it.
        if frame is not None and is_recorded and not frame.is_idle:
            self._recorder.add(frame)
            self._recorded_at_ns = self._clock.now_ns()
            return
        self._recorder.interrupt()
        if self._clock.now_ns() - self._recorded_at_ns >= self._marking_ns:
            self._recorder.end_episode()
        if frame is not None:
            self._recorder.show(frame)

    def finish(self) -> None:
        self._heed_marks()
        self._recorder.end_episode()

    def _heed_marks(self) -> None:
        while self._marks:
            self._notify(self._apply(self._marks.popleft()))

    def _apply(self, mark: Mark) -> str:
        """Returns what the operator is told."""
        frames = self._recorder.episode_ticks
        marked_at_ns = self._marked_at_ns
        if not self._recorder.has_dataset:
            return "There is no episode to mark, since nothing is being recorded. That needs --record."
        if not frames:
            return f"There is no episode to mark. One that has stopped can be marked once, within {MARKING_S} s."
        self._marked_at_ns = self._clock.now_ns()
        if marked_at_ns is not None and self._marked_at_ns - marked_at_ns < REPEAT_NS:
            return "That key came right after another mark, so it is ignored."
        if mark == "dropped":
            self._recorder.end_episode(is_dropped=True)
        else:
            self._recorder.end_episode(mark)
        self._events.write("episode_marked", mark=mark, frames=frames)
        return f"The episode of {frames} frames is {'dropped' if mark == 'dropped' else f'marked a {mark}'}."
