"""The gate before the motors. Every command comes from here: the policy's, a person's, holds, homing, the watchdog's.

1. No command is outside its range, or further than `max_step` from the last one. An arm that is found outside its
   range comes back at the step limit. A velocity may always drop to zero at once.
2. A hold does not drift. Commands restart from the measured pose only after readings that agree with each other.
3. Nothing moves without a fresh, believable reading. `control/tracking.py` judges the readings.
4. A chunk is judged as a whole, as far as it has come, and against what was really played.
5. While the gate is closed, nothing moves. A pause closes it, and so does a policy that the operator has not agreed to.
"""

from collections.abc import Iterable

import numpy as np

from vla_runtime.contracts import Floats
from vla_runtime.control.safety import Limits
from vla_runtime.control.tracking import Tracker


class Gate:
    """`standstill` and `sent` may be called from the watchdog's thread."""

    def __init__(self, limits: Limits, state: Floats, tracker: Tracker | None = None, easing_ticks: int = 1) -> None:
        """A simulator needs no tracker, since its readings are true. After a hold, the step limits grow back."""
        self.limits = limits
        self.last = limits.at_rest(state)
        self.is_closed = False
        self.failed_sends = 0
        self._tracker = tracker
        self._easing_ticks = easing_ticks
        self._eased_ticks = 0
        self._taken = self.last  # The last command that the motors took.
        self.send_has_failed = False  # Since the last believable reading.

    def command(self, action: Floats | None, tick: int, speed: float = 1.0) -> Floats:
        """What to send for this action, or for the lack of one. `speed` scales the step limits."""
        if not self.may_move(tick):
            return self.hold()
        self.last, self._eased_ticks = self._step(action, self.last, self._eased_ticks, speed)
        return self.last

    def may_move(self, tick: int) -> bool:
        return not self.is_closed and (self._tracker is None or self._tracker.is_fresh(tick))

    def hold(self) -> Floats:
        self.last = self.limits.hold(self.last)
        self._eased_ticks = max(self._eased_ticks - 1, 0)
        return self.last

    def start_gently(self) -> None:
        self._eased_ticks = 0

    def preview(self, actions: Iterable[Floats | None]) -> Floats:
        """[steps, axes]: the commands that these actions will become, if they are the next."""
        commands = []
        command = self.last
        eased_ticks = self._eased_ticks
        for action in actions:
            command, eased_ticks = self._step(action, command, eased_ticks, 1.0)
            commands.append(command)
        return np.array(commands).reshape(-1, len(command))

    def read(self, state: Floats, tick: int, was_slow: bool = False) -> None:
        """Raises Doubt if the reading is not believed."""
        assert self._tracker is not None
        must_agree = was_slow and self.send_has_failed  # An arm without power may have fallen while it was read.
        if (restart := self._tracker.read(state, self._taken, tick, must_agree)) is not None:
            self._taken = restart
            self.last = self.limits.hold(restart)
        self.send_has_failed = False

    @property
    def may_send(self) -> bool:
        """A robot whose motors have been out gets a moment to show where its arm is, even if it may be rolling."""
        is_settling = self.send_has_failed and self._tracker is not None and self._tracker.is_settling
        return self._may_hold and not is_settling

    @property
    def _may_hold(self) -> bool:
        """An arm that may have fallen is sent nothing, since its old target would be a leap. Wheels are stopped."""
        is_unsure = self.send_has_failed or (self._tracker is not None and self._tracker.is_unsure)
        return not is_unsure or not np.array_equal(self._taken, self.limits.hold(self._taken))

    def standstill(self) -> Floats | None:
        """The hold for a control thread that has fallen silent, or has ended."""
        return self.limits.hold(self._taken) if self._may_hold else None

    def sent(self, command: Floats, was_taken: bool) -> None:
        if was_taken:
            self._taken = command
        else:
            self.send_has_failed = True
            self.failed_sends += 1
            self.last = self.limits.hold(self._taken)
            if self._tracker is not None:
                self._tracker.lose_track()

    def _step(self, action: Floats | None, last: Floats, eased_ticks: int, speed: float) -> tuple[Floats, int]:
        if action is None:
            return self.limits.hold_in_range(last), max(eased_ticks - 1, 0)
        eased_ticks = min(eased_ticks + 1, self._easing_ticks)
        return self.limits.command(action, last, speed * eased_ticks / self._easing_ticks), eased_ticks
