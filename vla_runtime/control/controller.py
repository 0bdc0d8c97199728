"""Gives each tick its command: asks for chunks in time, places what comes, and applies the limits. It never waits."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Literal

import numpy as np

from vla_runtime.common.clock import Clock, ticks_covering, ticks_to_ns
from vla_runtime.common.compatibility import replan_ticks
from vla_runtime.contracts import ChunkRequest, Floats, Observation, RobotSpec
from vla_runtime.control.history import History
from vla_runtime.control.link import Arrival, Link
from vla_runtime.control.safety import Limits
from vla_runtime.control.timeline import Timeline
from vla_runtime.control.trace import Frame, RequestRecord, TickRecord

MARGIN_TICKS = 2  # ask this much earlier than the measured delay demands
DELAYS_REMEMBERED = 6
PATIENCE_DELAYS = 3  # a request is given up after this many usual delays, or one second if that is longer
MAX_PATIENCE_DOUBLINGS = 3  # while requests go unanswered, so that an engine that has become slow is still heard


@dataclass(frozen=True, kw_only=True)
class Pacing:
    execution: Literal["async", "sync"] = "async"
    prefix: bool = True  # async only: send the committed actions, so that the chunk continues them
    expected_delay_ns: int = 0  # until the controller has measured its own
    easing_ticks: int = 1  # after holding, the step limits grow back over this many
    recording: bool = False  # the robot is read on every tick, not only for requests


class Controller:
    """One request is in flight at most. Tick 0 is due when it is made."""

    def __init__(
        self,
        robot: RobotSpec,
        link: Link,
        clock: Clock,
        pacing: Pacing,
        state: Floats,
        episode: int,
        first_request_id: int,
    ) -> None:
        self._link, self._clock, self.pacing = link, clock, pacing
        self._episode, self._next_request_id = episode, first_request_id
        self._rate_hz, self._chunk_steps = robot.rate_hz, link.spec.chunk_steps
        self.limits, self.timeline = Limits(robot), Timeline()
        self.last_command, self._eased_ticks = self.limits.at_rest(state), 0
        expected_ticks = ticks_covering(pacing.expected_delay_ns, self._rate_hz)
        self.delays_ticks = deque([expected_ticks], maxlen=DELAYS_REMEMBERED)  # to the first step
        self._whole_delays_ticks = deque(self.delays_ticks, maxlen=DELAYS_REMEMBERED)
        self._in_flight: RequestRecord | None = None
        self.history = History(link.spec.history_ticks, pacing.recording)
        self._placed: deque[tuple[RequestRecord, int]] = deque(maxlen=self._chunk_steps)  # and the tick of step 0
        self._gathered: list[Floats] = []  # the pieces of the chunk in flight
        self._asked_at = self._unanswered = self._faults_in_a_row = self._link_ns = self._slipped_ticks = 0
        self.fault: str | None = None  # the newest chunk's
        self.start_ns = clock.now_ns()

    def deadline_ns(self, tick: int) -> int:
        return self.start_ns + ticks_to_ns(tick, self._rate_hz)

    def is_over(self, tick: int) -> bool:
        return self._clock.now_ns() >= self.deadline_ns(tick + 1)

    def plan(self, now: int, observe: Callable[[], Observation]) -> RequestRecord | None:
        """Takes in what has come. If a request is due, observes, sends it and returns its record."""
        began_ns = self._clock.now_ns()
        if self.history.every_tick:
            self.history.look(now, observe)
        self.receive(now)
        if self._in_flight is not None and self._link.trouble is not None:
            self._drop_request()
        if self._in_flight is not None and now - self._asked_at > self._patience_ticks() << self._unanswered:
            self._unanswered = min(self._unanswered + 1, MAX_PATIENCE_DOUBLINGS)
            self._drop_request()
        if not self._request_is_due(now):
            return None
        record = self._request(now, self.history.look(now, observe), began_ns)
        self.receive(now)  # a link with no delay answers at once
        return record

    def receive(self, now: int) -> None:
        for arrival in self._link.poll():
            if self._in_flight is not None and arrival.piece.request_id == self._in_flight.request_id:
                self._accept(self._in_flight, arrival, now)

    def command(self, now: int, stalled: bool = False) -> TickRecord:
        """After a stall the tick's action is dropped: catching up would send actions in a burst."""
        request_id, action = self.timeline.take(now)
        if stalled:
            request_id, action = None, None
        self._slipped_ticks += action is None and not stalled and self.pacing.execution == "sync"
        self.last_command, self._eased_ticks = self._limited(action, self.last_command, self._eased_ticks)
        return TickRecord(
            command=self.last_command,
            request_id=request_id,
            limited=action is not None and not np.array_equal(self.last_command, action),
            lateness_ns=max(self._clock.now_ns() - self.deadline_ns(now), 0),
        )

    def frame(self, now: int, tick: TickRecord) -> Frame | None:
        """For the command that was just given. None if the robot has not been read."""
        if (seen := self.history.newest) is None:
            return None
        step, latency_ns = -1, 0
        for record, first_tick in self._placed:
            if record.request_id == tick.request_id and record.first_step_ns is not None:
                step, latency_ns = now - first_tick, record.first_step_ns - record.observed_ns
        plan = np.array(self.timeline.ahead(now)).reshape(-1, len(tick.command))
        return Frame(
            episode=self._episode,
            number=now,
            observation=seen,
            tick=tick,
            chunk_step=step,
            latency_ns=latency_ns,
            plan=plan,
        )

    def forget(self) -> None:
        """Nothing that was planned or asked for so far will be used."""
        self.timeline.clear()
        self.history.clear()
        self._drop_request()
        self._episode, self._faults_in_a_row, self._eased_ticks, self.fault = self._episode + 1, 0, 0, None

    def _limited(self, action: Floats | None, last: Floats, eased_ticks: int) -> tuple[Floats, int]:
        if action is None:
            return self.limits.hold(last), max(eased_ticks - 1, 0)
        eased_ticks = min(eased_ticks + 1, self.pacing.easing_ticks)
        return self.limits.command(action, last, eased_ticks / self.pacing.easing_ticks), eased_ticks

    def _patience_ticks(self) -> int:
        return max(self._rate_hz, PATIENCE_DELAYS * median_low(self._whole_delays_ticks))

    def _drop_request(self) -> None:
        self._in_flight, self._gathered = None, []

    def _request_is_due(self, now: int) -> bool:
        ticks_left, overdue = self.timeline.ticks_left(now), now - self._asked_at >= replan_ticks(self._link.spec)
        if self._in_flight is not None or self._link.trouble is not None or (self._faults_in_a_row > 1 and not overdue):
            return False
        if ticks_left == 0 or self.pacing.execution == "sync":
            return ticks_left == 0
        return overdue or ticks_left <= max(self.delays_ticks) + MARGIN_TICKS

    def _request(self, now: int, observation: Observation, began_ns: int) -> RequestRecord:
        request = ChunkRequest(
            request_id=self._next_request_id,
            episode=self._episode,
            tick=now,
            observation=observation,
            prefix=self._committed(now),
            history=self.history.before(now),
            slipped_ticks=self._slipped_ticks,
            budget_ns=ticks_to_ns(self.timeline.ticks_left(now), self._rate_hz),
            link_ns=self._link_ns,
        )
        self._next_request_id, self._asked_at = self._next_request_id + 1, now
        self._in_flight = record = RequestRecord(
            request_id=request.request_id,
            tick=now,
            prefix_steps=len(request.prefix),
            observed_ns=began_ns - self.start_ns,
        )
        self._link.submit(request)
        return record

    def _committed(self, now: int) -> Floats:
        """The commands that will have gone out before an answer can come, holds included."""
        wanted = self.pacing.execution == "async" and self.pacing.prefix
        # The usual delay: by the longest, one slow reply would force needless holds into several chunks.
        steps = min(median_high(self.delays_ticks), self._chunk_steps - 1) if wanted else 0
        commands, command, eased_ticks = np.empty((steps, len(self.last_command))), self.last_command, self._eased_ticks
        for step in range(steps):
            command, eased_ticks = self._limited(self.timeline.peek(now + step), command, eased_ticks)
            commands[step] = command
        return commands

    def _accept(self, record: RequestRecord, arrival: Arrival, now: int) -> None:
        piece, at_ns = arrival.piece, arrival.at_ns - self.start_ns
        next_step = record.prefix_steps + sum(map(len, self._gathered))
        if (fault := piece.fault or self._flaw(record, arrival)) is not None:
            record.fault, self.fault, self._faults_in_a_row = fault, fault, self._faults_in_a_row + 1
            self.timeline.clear()
            return self._drop_request()
        if piece.first_step != next_step:  # a repeat is ignored. After a lost piece, we ask again
            return self._drop_request() if piece.first_step > next_step else None
        if record.first_step_ns is None:
            record.first_step_ns, self._unanswered = at_ns, 0
            self._link_ns = max(at_ns - record.observed_ns - piece.queue_ns - piece.engine_ns, 0)
            self.delays_ticks.append(min(now - record.tick, self._chunk_steps))
            self._placed.append((record, record.tick))
        if self.pacing.execution == "async":
            first_tick = record.tick + piece.first_step
            record.steps_in_time += self.timeline.place(record.request_id, first_tick, piece.actions, now)
        self._gathered.append(piece.actions)
        if piece.final:
            # The robot has stood still, so the chunk starts now, unless its observation is unusually old.
            if self.pacing.execution == "sync" and now - record.tick <= self._patience_ticks():
                actions = np.concatenate(self._gathered)[: self._link.spec.replan_steps]
                record.steps_in_time = self.timeline.place(record.request_id, now, actions, now)
                self._placed[-1] = record, now
            self._whole_delays_ticks.append(now - record.tick)
            record.last_step_ns, self._faults_in_a_row, self.fault = at_ns, 0, None
            record.tokens, record.grammar_tokens, record.passes = piece.tokens, piece.grammar_tokens, piece.passes
            self._drop_request()

    def _flaw(self, record: RequestRecord, arrival: Arrival) -> str | None:
        """The robot side trusts no engine."""
        actions, first_step = arrival.piece.actions, arrival.piece.first_step
        if actions.shape[1:] != self.last_command.shape or not np.isfinite(actions).all():
            return "the chunk has the wrong width, or holds NaN or infinity"
        if not record.prefix_steps <= first_step <= self._chunk_steps - len(actions):
            return "the chunk's steps are out of range"
        return None
