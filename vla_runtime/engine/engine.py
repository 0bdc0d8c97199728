"""Runs the work of all models in a process, on one thread, so that nothing competes for the cores or the GPU."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.engine.scheduler import Scheduler
from vla_runtime.runners.base import Runner, WorkItem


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

    def replace(self, old: Runner[Any], new: Runner[Any]) -> None:
        self._runners[self._runners.index(old)] = new

    def step(self, while_device_works: Callable[[], object] | None = None) -> Runner[Any] | None:
        """Runs one work item, and returns the runner whose it was. With None, there was nothing to do."""
        now_ns = self._clock()
        proposals = [item for runner in self._runners if (item := runner.propose(now_ns)) is not None]
        if (work := self._scheduler.pick(proposals, now_ns)) is None:
            return None
        part: WorkItem | None = work
        while part is not None:
            if part.runner.launch(part) and while_device_works is not None:
                while_device_works()
            part.runner.finish()
            seconds = (self._clock() - now_ns) / SECOND_NS
            part = self._next_part(work, seconds)
        self._scheduler.charge(work, seconds)
        return work.runner

    def _next_part(self, work: WorkItem, spent_s: float) -> WorkItem | None:
        """A runner stops at the end of a pass. If passes are short, it takes several to give text what it is owed."""
        if (left_s := self._scheduler.owed_s(work) - spent_s) <= 0:
            return None
        part = work.runner.propose(self._clock())
        if part is None or part.deadline_ns is not None or part.seconds > left_s:
            return None
        part.budget_s = left_s
        return part
