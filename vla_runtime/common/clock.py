"""The two clocks. Time is integer nanoseconds, and ticks are integers."""

import sys
import time
from typing import Protocol

SECOND_NS = 1_000_000_000
MILLISECOND_NS = 1_000_000


class Clock(Protocol):
    def now_ns(self) -> int: ...

    def sleep_until(self, deadline_ns: int) -> None: ...


class WallClock:
    def now_ns(self) -> int:
        return time.monotonic_ns()

    def sleep_until(self, deadline_ns: int) -> None:
        time.sleep(max(deadline_ns - self.now_ns(), 0) / SECOND_NS)


class VirtualClock:
    """Stands still while anything computes."""

    def __init__(self) -> None:
        self._now_ns = 0

    def now_ns(self) -> int:
        return self._now_ns

    def sleep_until(self, deadline_ns: int) -> None:
        self._now_ns = max(self._now_ns, deadline_ns)


def uptime_ns() -> int:
    """On Linux it also counts the time that the machine slept, so a deadline passes while a laptop's lid is shut."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.monotonic_ns()


def ticks_to_ns(ticks: int, rate_hz: int) -> int:
    return ticks * SECOND_NS // rate_hz


def ticks_covering(duration_ns: int, rate_hz: int) -> int:
    return -(-duration_ns * rate_hz // SECOND_NS)
