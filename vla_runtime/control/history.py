"""The last few ticks' observations. The robot is read at most once a tick."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from vla_runtime.contracts import Observation


class History:
    def __init__(self, earlier_ticks: int, every_tick: bool) -> None:
        self._earlier_ticks, self.every_tick = earlier_ticks, every_tick or earlier_ticks > 0
        self._seen: deque[tuple[int, Observation]] = deque(maxlen=earlier_ticks + 1)

    @property
    def newest(self) -> Observation | None:
        return self._seen[-1][1] if self._seen else None

    def look(self, now: int, observe: Callable[[], Observation]) -> Observation:
        if not self._seen or self._seen[-1][0] != now:
            seen = observe()
            if self.every_tick:  # it is kept, and a camera may reuse its buffer
                images = {name: np.array(image) for name, image in seen.images.items()}
                seen = replace(seen, images=images, state=np.array(seen.state))
            self._seen.append((now, seen))
        return self._seen[-1][1]

    def before(self, now: int) -> tuple[Observation, ...]:
        """After `look`. A tick that was not seen, as at the start, takes the next that was."""
        wanted = range(now - self._earlier_ticks, now)
        return tuple(next(seen for at, seen in self._seen if at >= tick) for tick in wanted)

    def clear(self) -> None:
        self._seen.clear()
