"""Runs the work of all models in a process, on one thread, so that nothing competes for the cores or the GPU."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.engine.scheduler import Scheduler
from vla_runtime.runners.base import Runner


class Engine:
    def __init__(
        self,
        policies: Sequence[Runner[Any]],
        texts: Sequence[Runner[Any]] = (),
        text_share: float = 0.0,
        clock: Callable[[], int] = time.monotonic_ns,
    ) -> None:
        self._runners = [*policies, *texts]
        self._scheduler = Scheduler(text_share, has_robots=bool(policies))
        self._clock = clock

    def step(self, while_device_works: Callable[[], object] | None = None) -> Runner[Any] | None:
        """Runs one work item, and returns the runner whose it was. With None, there was nothing to do."""
        now_ns = self._clock()
        proposals = [item for runner in self._runners if (item := runner.propose(now_ns)) is not None]
        if (work := self._scheduler.pick(proposals, now_ns)) is None:
            return None
        if work.runner.launch(work) and while_device_works is not None:
            while_device_works()
        work.runner.finish()
        self._scheduler.charge(work, (self._clock() - now_ns) / SECOND_NS)
        return work.runner
