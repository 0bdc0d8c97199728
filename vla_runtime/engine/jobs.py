"""The work for one chunk request. Whatever goes wrong in it becomes a fault: its robot holds, the others carry on."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.common.compatibility import check_request
from vla_runtime.contracts import ActionChunk, AnyPolicy, ChunkRequest, Floats, PolicySpec

MAX_BUDGET_NS = 60 * SECOND_NS
LEAD_TICKS = 2  # A step is sent so long before its tick. A message for each pass would cost more than a small policy.
NEXT_CHUNK_TICKS = 4  # So many of a chunk's ticks are kept for the engine to begin the next.


@dataclass(frozen=True)
class Plan:
    """What a robot has been sent for one request. It holds nothing of the policy, so it can outlast a swap."""

    request: ChunkRequest
    actions: Floats  # [steps, axes], with the rows that the prefix covers.
    chunk_steps: int

    def completed(self, following: ChunkRequest) -> ChunkRequest:
        """The robot's next request, with its prefix extended by this chunk's steps as far as they go."""
        request = self.request
        known = following.prefix
        first = following.tick - request.tick + len(known)
        fits = known.shape[1:] == request.prefix.shape[1:] == self.actions.shape[1:]
        if following.episode != request.episode or first < 0 or not fits or not len(self.actions):
            return following
        # A policy may return anything in the rows that its prefix covers.
        plan = np.concatenate([request.prefix, self.actions[len(request.prefix) :]])
        missing = max(min(following.prefix_steps, self.chunk_steps - 1) - len(known), 0)
        return replace(following, prefix=np.concatenate([known, plan[first : first + missing]]))


class Job(ABC):
    def __init__(self, policy: AnyPolicy, spec: PolicySpec, request: ChunkRequest) -> None:
        """`spec` is the policy's, completed by this robot's."""
        self.spec = spec
        self.request = request
        self.tick_ns = SECOND_NS // spec.rate_hz
        self.shape = (spec.chunk_steps, len(spec.action_names))
        self.actions: Floats = np.empty((0, self.shape[1]))  # Those verified so far, the prefix included.
        self.weight = 1.0
        self.started_ns: int | None = None
        self.deadline_ns = 0  # When its robot runs out of actions, less the link's delay.
        self.is_held = False  # It cannot start until its subtask has been written.
        self._check_task = policy.check_task
        self._arrived_ns = 0
        self._demotion_ns = 0
        self._next_step = len(request.prefix)  # The first that the robot has not got.
        self._next_due_ns = 0  # The first step is sent at once, and the later ones wait until they are needed.
        self._error: Exception | None = None

    def arrive(self, now_ns: int, demotion_ns: int) -> None:
        self._arrived_ns = now_ns
        self._demotion_ns = demotion_ns
        self._set_deadline()

    def check(self) -> None:
        self._check_task(self.request.observation.task)
        check_request(self.spec, self.request)

    @property
    def runs_out_ns(self) -> int:
        """When the next chunk must leave the engine, if the robot has this one whole."""
        return self._arrived_ns + self.shape[0] * self.tick_ns - min(max(self.request.link_ns, 0), MAX_BUDGET_NS)

    def start(self, now_ns: int) -> None:
        self.started_ns = now_ns
        try:
            self.check()
            self._begin()
        except Exception as error:
            self._error = error

    def collect(self, now_ns: int) -> ActionChunk | None:
        """The steps that were verified since the last were sent, or the fault."""
        if self._error is None:
            try:
                return self._new_steps(now_ns)
            except Exception as error:
                self._error = error
        self.actions = np.empty((0, self.shape[1]))
        fault = f"{type(self._error).__name__}: {self._error}"[:500]
        return self._chunk(now_ns, 0, self.actions, True, fault)

    @property
    def plan(self) -> "Plan":
        return Plan(self.request, self.actions, self.shape[0])

    def weigh(self, weight: float) -> None:
        """Sets what its work is worth beside the other jobs'."""
        self.weight = weight

    @abstractmethod
    def has_news(self, now_ns: int) -> bool:
        """It is asked after every work item, so it must be quick."""

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _new_steps(self, now_ns: int) -> ActionChunk | None: ...

    def _unsent_steps(self, now_ns: int, final: bool, **counts: Any) -> ActionChunk | None:
        if final and self.actions.shape != self.shape:
            raise ValueError(f"the policy's chunk has shape {self.actions.shape}, not {self.shape}")
        first = self._next_step
        fresh = self.actions[first:]
        if not final and not len(fresh):
            return None
        if not np.isfinite(fresh).all():
            raise ValueError("the policy's chunk holds NaN or infinity")
        self._next_step += len(fresh)
        self._next_due_ns = self._arrived_ns + (self._next_step - LEAD_TICKS) * self.tick_ns - self.request.link_ns
        self._set_deadline()
        return self._chunk(now_ns, first, fresh, final, None, **counts)

    def _chunk(
        self, now_ns: int, first_step: int, actions: Floats, final: bool, fault: str | None, **counts: Any
    ) -> ActionChunk:
        assert self.started_ns is not None
        return ActionChunk(
            request_id=self.request.request_id,
            first_step=first_step,
            actions=actions,
            final=final,
            fault=fault,
            queue_ns=self.started_ns - self._arrived_ns,
            engine_ns=now_ns - self.started_ns,
            **counts,
        )

    def _set_deadline(self) -> None:
        """Each step that is sent moves it on, but only so far: the robot cannot ask again until the chunk has ended."""
        request = self.request
        link_ns = min(max(request.link_ns, 0), MAX_BUDGET_NS)
        left_ns = min(max(request.budget_ns, 0), MAX_BUDGET_NS)
        if self._next_step > len(request.prefix):
            left_ns = max(left_ns, self._next_step * self.tick_ns)
        left_ns = min(left_ns, max((self.shape[0] - NEXT_CHUNK_TICKS) * self.tick_ns - link_ns, 0))
        self.deadline_ns = self._arrived_ns + left_ns - link_ns + self._demotion_ns
