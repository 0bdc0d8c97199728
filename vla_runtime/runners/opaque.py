"""A policy that is one call: several robots' chunks at once, as many as the most urgent has time for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.contracts import BatchPolicy, ChunkRequest, Floats, Policy
from vla_runtime.models.costs import CostModel, PassSize
from vla_runtime.runners.base import Runner, WorkItem


@dataclass(eq=False, kw_only=True)
class Call:
    request: ChunkRequest
    memory: Any
    deadline_ns: int
    weight: float = 1.0  # The heavier go first.
    depth: int | None = 0  # How many denoising steps are drafted. With None, the planner chooses.
    is_cancelled: bool = False
    started_ns: int | None = None
    passes: int = 0  # Of a denoising network.
    result: Floats | Exception | None = None


class OpaqueRunner(Runner[None]):
    def __init__(self, policy: Policy | BatchPolicy, max_batch: int, clock: Callable[[], int]) -> None:
        self._policy = policy
        self._clock = clock
        self._batches = isinstance(policy, BatchPolicy)
        self.max_batch: int = min(max_batch, getattr(policy, "max_batch", max_batch)) if self._batches else 1
        self._waiting: list[Call] = []
        self._costs: CostModel | None = None  # Its rows are robots. There is none until a call has been timed.
        self._timed_sizes: set[int] = set()

    def add(self, call: Call) -> None:
        self._waiting.append(call)

    def cancel(self, call: Call) -> None:
        call.is_cancelled = True
        if call in self._waiting:
            self._waiting.remove(call)

    @property
    def next_item_s(self) -> float:
        return self._expected_ns(min(max(len(self._waiting), 1), self.max_batch)) / SECOND_NS

    def propose(self, now_ns: int) -> WorkItem | None:
        return WorkItem(self, self.next_item_s) if self._waiting else None

    def launch(self, work: WorkItem) -> bool:
        chosen = self._take(self._waiting)
        if chosen and not self._call(chosen) and len(chosen) > 1:
            for call in chosen:  # One robot's bad request must not stop the others.
                self._call([call])
        return False

    def _take(self, calls: list[Call]) -> list[Call]:
        """Chooses the next batch among these waiting calls."""
        now_ns = self._clock()
        urgent = sorted(calls, key=lambda call: -call.weight)[: self.max_batch]
        chosen = urgent[: self._size([call.deadline_ns - now_ns for call in urgent])]
        for call in chosen:
            call.started_ns = now_ns
            self._waiting.remove(call)
        return chosen

    def _size(self, left_ns: list[int]) -> int:
        """The largest batch that makes nobody late who would be in time alone, unless that only makes others late."""
        most = len(left_ns)
        spare_ns = min((ns for ns in left_ns if ns >= self._expected_ns(1)), default=None)
        if spare_ns is None:
            return most
        size = next(size for size in range(most, 0, -1) if self._expected_ns(size) <= spare_ns)
        rest_done_ns = self._expected_ns(size) + self._expected_ns(most - size)
        late_if_split = sum(ns < self._expected_ns(size) for ns in left_ns[:size])
        late_if_split += sum(ns < rest_done_ns for ns in left_ns[size:])
        return size if late_if_split < sum(ns < self._expected_ns(most) for ns in left_ns) else most

    def _expected_ns(self, size: int) -> float:
        return 0.0 if self._costs is None or not size else self._costs.seconds_for_rows(size) * SECOND_NS

    def _call(self, calls: list[Call]) -> bool:
        began_ns = self._clock()
        requests = [call.request for call in calls]
        try:
            if self._batches:
                chunks = cast(BatchPolicy, self._policy).predict_batch(requests, [call.memory for call in calls])
            else:
                chunks = [cast(Policy, self._policy).predict(requests[0].observation, requests[0].prefix)]
            results = [np.array(chunk, dtype=np.float64) for _, chunk in zip(calls, chunks, strict=True)]
        except Exception as error:
            if len(calls) == 1:
                calls[0].result = error
            return False
        for call, result in zip(calls, results, strict=True):
            call.result = result
        self._learn(len(calls), max(self._clock() - began_ns, 1) / SECOND_NS)
        return True

    def _learn(self, size: int, seconds: float) -> None:
        """Nothing can be timed at load, so the curve is laid anew through each size that is met for the first time.

        The same happens when a call takes under half of what was expected, since the first call is often a cold one.
        """
        costs = self._costs
        if costs is not None and size in self._timed_sizes and seconds > costs.seconds_for_rows(size) / 2:
            if costs.is_due(size):
                costs.observe(PassSize(size, sequences=0), seconds)
            return
        known = {} if costs is None else {timed: costs.seconds_for_rows(timed) for timed in self._timed_sizes}
        known[size] = seconds
        self._timed_sizes.add(size)
        largest = max(known)
        known[2 * largest] = 2 * known[largest]  # Beyond what has been timed, a batch is taken to gain nothing.
        self._costs = CostModel(known)
