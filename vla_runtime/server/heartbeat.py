"""Tells other threads whether the engine's loop still turns."""

import time
from collections.abc import Callable

DEFAULT_LIMIT_S = 10.0
MARGIN = 3  # A batch that fails is run again robot by robot, in the same step.


class Heartbeat:
    """The loop only notes the time of each step, busy or idle. Whoever asks does the rest, on its own thread."""

    def __init__(self, stuck_after_s: float | None, slowest_step_s: Callable[[], float]) -> None:
        """Without `stuck_after_s`, the limit allows for models that are known to be slow."""
        self._stuck_after_s = stuck_after_s
        self._slowest_step_s = slowest_step_s
        self._beaten_at = time.monotonic()

    def beat(self) -> None:
        self._beaten_at = time.monotonic()

    def trouble(self) -> str | None:
        """Says that the loop is stuck, if it is."""
        silence_s = time.monotonic() - self._beaten_at
        limit_s = self._stuck_after_s or max(DEFAULT_LIMIT_S, MARGIN * self._slowest_step_s())
        if silence_s <= limit_s:
            return None
        return (
            f"The engine is stuck: a policy or a model has not returned for {silence_s:.1f} s, and the limit is "
            f"{limit_s:.1f} s. Restart the server, or raise --stuck-after-s if one step may take so long."
        )
