"""Chunks of a policy without tokens: several robots' in one call, as many as the most urgent has time for."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vla_runtime.contracts import ActionChunk, BatchPolicy, ChunkRequest, Floats, Policy, PolicySpec
from vla_runtime.engine.jobs import Job

TIMINGS_KEPT = 0.7  # of a batch size's past time, at each new timing


class CallJob(Job):
    def __init__(self, policy: Policy | BatchPolicy, spec: PolicySpec, request: ChunkRequest, last: Job | None) -> None:
        super().__init__(policy, spec, request)
        self._policy = policy
        self.memory: Any = None
        if isinstance(last, CallJob) and last.request.episode == request.episode:
            self.memory = last.memory

    @property
    def sound(self) -> bool:
        return self._error is None

    def finish(self, result: Floats | Exception) -> None:
        if isinstance(result, Exception):
            self._error = result
        else:
            self.actions = result

    def weigh(self, weight: float) -> None:
        pass

    def cancel(self) -> None:
        pass

    def _begin(self) -> None:
        if self.memory is None and hasattr(self._policy, "new_memory"):
            self.memory = self._policy.new_memory()

    def _new_steps(self) -> ActionChunk | None:
        return self._piece(final=True)


class Caller:
    def __init__(self, policy: Policy | BatchPolicy, max_batch: int, clock: Callable[[], int]) -> None:
        self._policy, self._clock, self.batches = policy, clock, isinstance(policy, BatchPolicy)
        self.max_batch = min(max_batch, getattr(policy, "max_batch", max_batch)) if self.batches else 1
        self._took_ns: dict[int, float] = {}  # by batch size

    def run(self, jobs: Sequence[CallJob]) -> None:
        """One call, for the first of `jobs`, which are in the order of urgency."""
        now_ns = self._clock()
        chosen = jobs[: self._size([job.dry_at_ns - now_ns for job in jobs[: self.max_batch]])]
        for job in chosen:
            job.start(now_ns)
        if (sound := [job for job in chosen if job.sound]) and not self._call(sound) and len(sound) > 1:
            for job in sound:  # one robot's bad request must not stop the others
                self._call([job])

    def _size(self, left_ns: list[int]) -> int:
        """The largest batch that makes nobody late who would be in time alone, unless that only makes others late."""
        alone_ns, most = self._expected_ns(1), len(left_ns)
        spare_ns = min((ns for ns in left_ns if ns >= alone_ns), default=None)
        if spare_ns is None:
            return most
        size = next(size for size in range(most, 0, -1) if self._expected_ns(size) <= spare_ns)
        rest_done_ns = self._expected_ns(size) + self._expected_ns(most - size)
        late_if_split = sum(ns < self._expected_ns(size) for ns in left_ns[:size])
        late_if_split += sum(ns < rest_done_ns for ns in left_ns[size:])
        return size if late_if_split < sum(ns < self._expected_ns(most) for ns in left_ns) else most

    def _expected_ns(self, size: int) -> float:
        """Between the sizes that have been timed, a straight line; beyond them, in proportion."""
        if not self._took_ns or not size:
            return 0.0
        sizes = sorted(self._took_ns)
        return float(np.interp(size, sizes, [self._took_ns[own] for own in sizes])) * max(size / sizes[-1], 1)

    def _call(self, jobs: list[CallJob]) -> bool:
        began_ns, policy, requests = self._clock(), self._policy, [job.request for job in jobs]
        try:
            if self.batches:
                chunks = policy.predict_batch(requests, [job.memory for job in jobs])  # type: ignore[union-attr]
            else:
                chunks = [policy.predict(requests[0].observation, requests[0].prefix)]  # type: ignore[union-attr]
            results = [np.array(chunk, dtype=np.float64) for _, chunk in zip(jobs, chunks, strict=True)]
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].finish(error)
            return False
        for job, result in zip(jobs, results, strict=True):
            job.finish(result)
        took_ns = self._clock() - began_ns
        before_ns = min(self._took_ns.get(len(jobs), took_ns), 2 * took_ns)  # a cold first call is soon forgotten
        self._took_ns[len(jobs)] = TIMINGS_KEPT * before_ns + (1 - TIMINGS_KEPT) * took_ns
        return True
