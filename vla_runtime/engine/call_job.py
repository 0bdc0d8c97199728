"""A chunk that a policy without tokens computes whole: in one call, or by denoising."""

from dataclasses import replace
from typing import Any

from vla_runtime.contracts import ActionChunk, BatchPolicy, ChunkRequest, Policy, PolicySpec
from vla_runtime.engine.jobs import Job
from vla_runtime.runners.opaque import Call, OpaqueRunner


class CallJob(Job):
    def __init__(
        self,
        policy: Policy | BatchPolicy,
        spec: PolicySpec,
        request: ChunkRequest,
        last: Job | None,
        runner: OpaqueRunner,
        depth: int | None,
    ) -> None:
        super().__init__(policy, spec, request)
        self._policy = policy
        self._runner = runner
        self._depth = depth
        self._call: Call | None = None
        self.subtask: str | Exception | None = None  # The policy is given this in place of the task.
        self.memory: Any = None
        if isinstance(last, CallJob) and last.request.episode == request.episode:
            self.memory = last.memory

    def weigh(self, weight: float) -> None:
        self.weight = weight
        if self._call is not None:
            self._call.weight = weight

    def has_news(self, now_ns: int) -> bool:
        return self._error is not None or (self._call is not None and self._call.result is not None)

    def cancel(self) -> None:
        if self._call is not None:
            self._runner.cancel(self._call)

    def _begin(self) -> None:
        if isinstance(self.subtask, Exception):
            raise self.subtask
        request = self.request
        if self.subtask is not None:
            history = tuple(replace(earlier, task=self.subtask) for earlier in request.history)
            request = replace(request, observation=replace(request.observation, task=self.subtask), history=history)
        if self.memory is None and hasattr(self._policy, "new_memory"):
            self.memory = self._policy.new_memory()
        self._call = Call(
            request=request,
            memory=self.memory,
            deadline_ns=self.deadline_ns,
            weight=self.weight,
            depth=self._depth,
        )
        self._runner.add(self._call)

    def _new_steps(self, now_ns: int) -> ActionChunk | None:
        assert self._call is not None and self._call.result is not None
        self.started_ns = self._call.started_ns  # Until its call began, it was only waiting.
        if isinstance(self._call.result, Exception):
            raise self._call.result
        self.actions = self._call.result
        return self._unsent_steps(now_ns, final=True, passes=self._call.passes, subtask=self.subtask)
