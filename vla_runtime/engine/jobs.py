"""The work for one chunk request. Whatever goes wrong in it becomes a fault: its robot holds, the others carry on."""

from abc import ABC, abstractmethod

import numpy as np

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.common.compatibility import check_request
from vla_runtime.contracts import ActionChunk, AnyPolicy, ChunkRequest, Floats, PolicySpec

MAX_BUDGET_NS = 60 * SECOND_NS
LEAD_TICKS = 2  # a step is sent this long before its tick. A message for each pass would cost more than a small policy
NEXT_CHUNK_TICKS = 4  # of a chunk, kept for the engine to begin the next


class Job(ABC):
    def __init__(self, policy: AnyPolicy, spec: PolicySpec, request: ChunkRequest) -> None:
        """`spec` is the policy's, completed by this robot's."""
        self.spec = spec
        self.request, self._check_task = request, policy.check_task
        self.arrived_ns = self.demoted_ns = 0  # set by the engine
        self.started_ns: int | None = None
        self.shape = spec.chunk_steps, len(spec.action_names)
        self.actions: Floats = np.empty((0, self.shape[1]))  # verified so far, the prefix included
        self._next_step = len(request.prefix)  # the first that the robot has not got
        self._error: Exception | None = None

    @property
    def dry_at_ns(self) -> int:
        """When its robot runs out of actions, less the link's delay.

        Each step that is sent moves this on, but only so far: the robot cannot ask again until the chunk has ended.
        """
        request, tick_ns = self.request, SECOND_NS // self.spec.rate_hz
        link_ns, left_ns = (min(max(ns, 0), MAX_BUDGET_NS) for ns in (request.link_ns, request.budget_ns))
        if self._next_step > len(request.prefix):
            left_ns = max(left_ns, self._next_step * tick_ns)
        left_ns = min(left_ns, max((self.shape[0] - NEXT_CHUNK_TICKS) * tick_ns - link_ns, 0))
        return self.arrived_ns + left_ns - link_ns + self.demoted_ns

    def start(self, now_ns: int) -> None:
        self.started_ns = now_ns
        try:
            self._check_task(self.request.observation.task)
            check_request(self.spec, self.request)
            self._begin()
        except Exception as error:
            self._error = error

    def collect(self, now_ns: int) -> ActionChunk | None:
        """The steps verified since the last piece. Between the first and the last, they wait until they are needed."""
        if self._error is None:
            needed_ns = (self._next_step - LEAD_TICKS) * SECOND_NS // self.spec.rate_hz - self.request.link_ns
            if self._next_step > len(self.request.prefix) and now_ns - self.arrived_ns < needed_ns and self._running():
                return None
            try:
                return self._new_steps()
            except Exception as error:
                self._error = error
        self.actions = np.empty((0, self.shape[1]))
        fault = f"{type(self._error).__name__}: {self._error}"[:500]
        return ActionChunk(request_id=self.request.request_id, first_step=0, actions=self.actions, fault=fault)

    @abstractmethod
    def weigh(self, weight: float) -> None:
        """What its tokens are worth beside the other jobs'."""

    @abstractmethod
    def cancel(self) -> None: ...

    def _running(self) -> bool:
        return False

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _new_steps(self) -> ActionChunk | None: ...

    def _piece(self, final: bool) -> ActionChunk | None:
        if final and self.actions.shape != self.shape:
            raise ValueError(f"the policy's chunk has shape {self.actions.shape}, not {self.shape}")
        first, fresh = self._next_step, self.actions[self._next_step :]
        if not np.isfinite(fresh).all():
            raise ValueError("the policy's chunk holds NaN or infinity")
        if not final and not len(fresh):
            return None
        self._next_step += len(fresh)
        return ActionChunk(request_id=self.request.request_id, first_step=first, actions=fresh, final=final)
