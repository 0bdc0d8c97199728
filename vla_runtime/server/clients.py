"""What the server knows of each robot. The loop's thread writes it, and the operator's may read it."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from vla_runtime.common.clock import MILLISECOND_NS, SECOND_NS
from vla_runtime.common.events import EventLog
from vla_runtime.contracts import ActionChunk, ChunkRequest, Image
from vla_runtime.protocol import wire

if TYPE_CHECKING:
    from vla_runtime.engine.policy import Session

SILENT_S = 1.5  # A robot sends something twice a second at least.
IDLE_S = 2.0  # A robot that sends no reports counts as running for so long after a chunk's time is over.
CLOCK_READINGS = 25  # They span some ten seconds, in which two clocks drift by a millisecond at most.
MAX_CLOCK_NS = 2**62


@dataclass(frozen=True, eq=False)
class Sight:
    """A robot's latest frames. Those of a view are small JPEGs already."""

    at: float
    pictures: Mapping[str, Image | bytes]


@dataclass(eq=False, kw_only=True)
class Client:
    number: int
    hello: wire.Hello
    welcome: wire.Welcome
    session: "Session"
    peer: bytes  # It is a routing id, which changes when the robot reconnects.
    address: str | None  # A gateway's robots have none.
    heard_at: float
    task: str
    events: EventLog
    newest_id: int | None = None
    report: wire.Report | None = None
    request: ChunkRequest | None = None  # The last.
    asked_at: float = 0.0
    sight: Sight | None = None
    latency_ns: int | None = None  # From an observation to its chunk's first step.
    fault: str | None = None  # The last chunk's.
    subtask: str | None = None  # Likewise. A robot's report is more exact, if it sends one.
    _is_answered: bool = False
    _clock_offsets_ns: deque[int] = field(default_factory=lambda: deque(maxlen=CLOCK_READINGS))

    @property
    def label(self) -> str:
        """No name can begin with #."""
        return self.hello.name or f"#{self.number}"

    def log(self, event: str, **fields: Any) -> None:
        self.events.write(event, robot=self.label, **fields)

    def on_own_clock(self, deadline_s: float) -> int | None:
        """A reading of the robot's clock that comes no later than the deadline on ours. None before its first report.

        A report is read after it was written, so each offset errs on the early side, and the largest errs least.
        """
        offsets_ns = self._clock_offsets_ns.copy()
        return int(deadline_s * SECOND_NS) + max(offsets_ns) if offsets_ns else None

    def note_report(self, report: wire.Report, now: float) -> None:
        if not 0 <= report.clock_ns < MAX_CLOCK_NS:
            raise wire.WireError("A report's clock_ns must be from 0 to 2^62.")
        last = self.report
        if last is not None and report.clock_ns < last.clock_ns:  # A receipt has overtaken it.
            return
        self.report = report
        self._clock_offsets_ns.append(report.clock_ns - int(now * SECOND_NS))
        self._note_task(report.task)
        if report.state != "starting" and (last is None or (report.state, report.reason) != (last.state, last.reason)):
            self.log("state" if report.reason is None else "hold", state=report.state, reason=report.reason)

    def note_request(self, request: ChunkRequest, now: float) -> None:
        self.request = request
        self.asked_at = now
        self.sight = Sight(now, request.observation.images)
        self._is_answered = False
        if self.report is None and self.hello.has_task:
            self._note_task(request.observation.task)

    def note_chunk(self, chunk: ActionChunk) -> None:
        if chunk.fault is not None and chunk.fault != self.fault:
            self.log("fault", reason=chunk.fault, checkpoint=self.welcome.fingerprint)
        if chunk.final:
            self.fault = chunk.fault
            self.subtask = chunk.subtask
        if not self._is_answered and chunk.fault is None and self.request is not None:
            self._is_answered = True
            self.latency_ns = max(self.request.link_ns, 0) + chunk.queue_ns + chunk.engine_ns

    def describe(self, read_at: float) -> dict[str, Any]:
        """`read_at` is when the server last read its socket: silence since then is no robot's."""
        report = self.report
        state, reason = self._state(read_at)
        return {
            "id": self.label,
            "name": self.hello.name,
            "address": self.address,
            "state": state,
            "reason": reason,
            "paused_at_robot": report is not None and report.paused_at_robot,
            "task": self.task,
            "subtask": self.subtask if report is None else report.subtask,
            "goal": report and report.goal,
            "goal_state": report and report.goal_state,
            "takes_goals": bool(self.welcome.planners) and self.hello.name is not None,
            "policy": self.welcome.name,
            "checkpoint": self.welcome.fingerprint,
            "latency_ms": None if self.latency_ns is None else round(self.latency_ns / MILLISECOND_NS, 1),
            "ticks": None if report is None else report.ticks,
            "starved_ticks": None if report is None else report.starved_ticks,
            "silence_s": round(max(read_at - self.heard_at, 0.0), 2),
        }

    def _state(self, read_at: float) -> tuple[str, str | None]:
        if read_at - self.heard_at > SILENT_S:
            return "silent", "The engine no longer hears it."
        if (report := self.report) is not None:
            return report.state, report.reason
        if self.fault is not None:
            return "holding", f"No chunk: {self.fault}"
        spec = self.welcome.policy
        return "running" if read_at - self.asked_at < spec.chunk_steps / spec.rate_hz + IDLE_S else "idle", None

    def _note_task(self, task: str) -> None:
        if task != self.task:
            self.task = task
            if task:  # A robot with a goal has none at times.
                self.log("task", task=task)
