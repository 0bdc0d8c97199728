"""Takes a robot's readings, and passes to the gate those that are well formed and came in time."""

from collections.abc import Callable

from vla_runtime.common.clock import MILLISECOND_NS, SECOND_NS, Clock, ticks_to_ns
from vla_runtime.contracts import Observation, RobotSpec
from vla_runtime.control.gate import Gate
from vla_runtime.control.tracking import Doubt, Tracker
from vla_runtime.errors import named
from vla_runtime.robot.limits import check_reading

Observe = Callable[[], Observation]
SLOW_READING_NS = 60 * MILLISECOND_NS


class Sensors:
    def __init__(self, robot: RobotSpec, clock: Clock, start_ns: int, gate: Gate, tracker: Tracker) -> None:
        """Tick 0 was due at `start_ns`."""
        self.first_pose = gate.last  # It is replaced by the first one that is believed.
        self.observed_at = 0  # The tick on which the last good reading ended.
        self.observing_ns = 0  # How long the last reading took.
        self._robot = robot
        self._clock = clock
        self._start_ns = start_ns
        self._gate = gate
        self._tracker = tracker

    def read(self, observe: Observe, now: int, chunk_steps: int) -> Observation:
        """Raises Doubt if the reading fails, or is not believed."""
        rate_hz = self._robot.rate_hz
        began_ns = self._clock.now_ns()
        failed_sends = self._gate.failed_sends
        try:
            seen = observe()
            check_reading(self._robot, seen, anchoring=not self._tracker.has_begun)
        except Exception as error:
            self._tracker.note_failed_reading()
            raise Doubt(f"The robot cannot be read ({named(error)}).") from error
        ended_ns = self._clock.now_ns()
        self.observing_ns = ended_ns - began_ns
        slowest_ns = max(SECOND_NS // 2, ticks_to_ns(2, rate_hz))  # A slower reading is old by the time that it ends.
        if self.observing_ns > min(ticks_to_ns(chunk_steps, rate_hz), slowest_ns):
            self._tracker.note_failed_reading()
            raise Doubt(f"The robot cannot be read (a reading took {self.observing_ns // MILLISECOND_NS} ms).")
        if self._gate.failed_sends != failed_sends:  # The watchdog's hold failed, so the arm may since have fallen.
            self._tracker.note_failed_reading()
            raise Doubt("The motors took no command while the robot was being read.")
        self.observed_at = max((ended_ns - self._start_ns) * rate_hz // SECOND_NS, now)
        had_begun = self._tracker.has_begun
        self._gate.read(seen.state, self.observed_at, was_slow=self.observing_ns > SLOW_READING_NS)
        if not had_begun:
            self.first_pose = self._gate.last
        return seen
