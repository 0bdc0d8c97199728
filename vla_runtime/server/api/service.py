"""A text engine as the HTTP thread sees it. Jobs cross to the engine's thread in a queue, and deltas come back."""

import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from vla_runtime.server.api.metrics import snapshot
from vla_runtime.text.engine import TextEngine
from vla_runtime.text.job import Delta, TextJob

Deliver = Callable[[TextJob, Delta], None]


class TextService:
    def __init__(self, engine: TextEngine, speculation: str | int, wake: Callable[[], None]) -> None:
        self.engine, self.speculation, self._wake = engine, speculation, wake
        self.created = int(time.time())
        self._orders: deque[tuple[TextJob, Deliver | None]] = deque()  # None cancels
        self._receivers: dict[TextJob, Deliver] = {}
        self._finished: Counter[str] = Counter()
        self.figures: dict[str, Any] = snapshot(engine, self._finished)  # replaced whole, so any thread may read it

    @property
    def busy(self) -> bool:
        return bool(self._orders or self._receivers)

    def submit(self, jobs: list[TextJob], deliver: Deliver) -> None:
        """From any thread. `deliver` is called on the engine's."""
        self._orders.extend([(job, deliver) for job in jobs])
        self._wake()

    def cancel(self, jobs: list[TextJob]) -> None:
        """From any thread."""
        self._orders.extend([(job, None) for job in jobs])
        self._wake()

    def step(self) -> None:
        """On the engine's thread."""
        while self._orders:
            job, deliver = self._orders.popleft()
            if deliver is not None:
                self._receivers[job] = deliver
                self.engine.submit(job)
                self.engine.decoder.runner.pause()
            elif self._receivers.pop(job, None) is not None:
                self.engine.cancel(job)
                self._finished["cancelled"] += 1
        deltas = self.engine.step()
        self._finished.update(delta.finish_reason for _, delta in deltas if delta.finish_reason)
        self.figures = snapshot(self.engine, self._finished)
        for job, delta in deltas:
            (self._receivers.pop(job) if delta.finish_reason else self._receivers[job])(job, delta)

    def abort(self, reason: str) -> None:
        """On the engine's thread, which will step no more."""
        self._receivers.update({job: deliver for job, deliver in list(self._orders) if deliver is not None})
        for job, deliver in self._receivers.items():
            deliver(job, Delta(text="", finish_reason="error", error=reason))
