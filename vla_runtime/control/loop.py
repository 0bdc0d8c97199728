"""The control loop: one command every tick, whatever the engine is doing."""

from collections import deque
from dataclasses import dataclass
from statistics import median_high
from typing import Literal

import numpy as np

from vla_runtime.contracts import ChunkRequest, Floats, Robot
from vla_runtime.control.clock import Clock, ticks_covering, ticks_to_ns
from vla_runtime.control.link import Arrival, Link
from vla_runtime.control.safety import Limits
from vla_runtime.control.timeline import Timeline
from vla_runtime.control.trace import RequestRecord, TickRecord, Trace

REPLAN_TICKS = 8
MARGIN_TICKS = 2  # ask this much earlier than the measured delay demands
DELAYS_REMEMBERED = 6


@dataclass(frozen=True, kw_only=True)
class Pacing:
    execution: Literal["async", "sync"] = "async"
    prefix: bool = True  # async only: send the committed actions, so that the chunk continues them
    expected_delay_ns: int = 0  # until the loop has measured its own


class ControlLoop:
    """Runs one episode, with one request in flight at most. Call `tick` while the robot should run, then `stop`."""

    def __init__(
        self, robot: Robot, link: Link, clock: Clock, pacing: Pacing, episode: int, first_request_id: int
    ) -> None:
        self._robot, self._link, self._clock, self._pacing = robot, link, clock, pacing
        self._episode, self._first_request_id = episode, first_request_id
        self._rate_hz, self._chunk_steps = robot.spec.rate_hz, link.spec.chunk_steps
        self._limits, self._timeline = Limits(robot.spec), Timeline()
        self._last_command = self._limits.at_rest(robot.observe().state)
        self._delays_ticks = deque([ticks_covering(pacing.expected_delay_ns, self._rate_hz)], maxlen=DELAYS_REMEMBERED)
        self._in_flight: RequestRecord | None = None
        self._gathered: list[Floats] = []  # the pieces of the chunk in flight
        self.trace = Trace()
        self._start_ns = clock.now_ns()

    def tick(self) -> None:
        now = len(self.trace.ticks)
        deadline_ns = self._start_ns + ticks_to_ns(now, self._rate_hz)
        self._clock.sleep_until(deadline_ns)
        if self._clock.now_ns() >= self._start_ns + ticks_to_ns(now + 1, self._rate_hz):
            # The process stalled past this tick. Catching up with its actions would send them in a burst.
            self._timeline.take(now)
        else:
            self._receive(now)
            if self._request_is_due(now):
                self._request(now)
                self._receive(now)  # a link with no delay answers at once
        self._act(now, deadline_ns)

    def stop(self) -> None:
        """Tells the robot to hold. A velocity would otherwise stay in force."""
        self._robot.send_action(self._limits.hold(self._last_command))

    def _act(self, now: int, deadline_ns: int) -> None:
        request_id, action = self._timeline.take(now)
        command = self._last_command = self._limits.command(action, self._last_command)
        limited = action is not None and not np.array_equal(command, action)
        lateness_ns = max(self._clock.now_ns() - deadline_ns, 0)
        self._robot.send_action(command.copy())
        self.trace.ticks.append(
            TickRecord(command=command, request_id=request_id, limited=limited, lateness_ns=lateness_ns)
        )

    def _request_is_due(self, now: int) -> bool:
        if self._in_flight is not None:
            return False
        ticks_left = self._timeline.ticks_left(now)
        if ticks_left == 0 or self._pacing.execution == "sync":
            return ticks_left == 0
        return (
            now - self.trace.requests[-1].tick >= REPLAN_TICKS or ticks_left <= max(self._delays_ticks) + MARGIN_TICKS
        )

    def _request(self, now: int) -> None:
        observed_ns = self._clock.now_ns() - self._start_ns
        request = ChunkRequest(
            request_id=self._first_request_id + len(self.trace.requests),
            episode=self._episode,
            tick=now,
            observation=self._robot.observe(),
            prefix=self._committed(now),
            budget_ns=ticks_to_ns(self._timeline.ticks_left(now), self._rate_hz),
        )
        self._in_flight = RequestRecord(
            request_id=request.request_id, tick=now, prefix_steps=len(request.prefix), observed_ns=observed_ns
        )
        self.trace.requests.append(self._in_flight)
        self._link.submit(request)

    def _committed(self, now: int) -> Floats:
        """The commands that will have gone out before an answer can come, holds included."""
        wanted = self._pacing.execution == "async" and self._pacing.prefix
        # The usual delay: by the longest, one slow reply would force needless holds into several chunks.
        steps = min(median_high(self._delays_ticks), self._chunk_steps - 1) if wanted else 0
        commands, command = np.empty((steps, len(self._last_command))), self._last_command
        for step in range(steps):
            command = commands[step] = self._limits.command(self._timeline.peek(now + step), command)
        return commands

    def _receive(self, now: int) -> None:
        for arrival in self._link.poll():
            if self._in_flight is not None and arrival.piece.request_id == self._in_flight.request_id:
                self._accept(self._in_flight, arrival, now)

    def _accept(self, record: RequestRecord, arrival: Arrival, now: int) -> None:
        piece, at_ns = arrival.piece, arrival.at_ns - self._start_ns
        record.fault = piece.fault or self._flaw(record, arrival)
        if record.fault is not None:
            self._timeline.clear()
            self._in_flight, self._gathered = None, []
            return
        if record.first_step_ns is None:
            record.first_step_ns = at_ns
            self._delays_ticks.append(now - record.tick)
        if self._pacing.execution == "async":
            record.steps_in_time += self._timeline.place(
                record.request_id, record.tick + piece.first_step, piece.actions, now
            )
        self._gathered.append(piece.actions)
        if piece.final:
            if self._pacing.execution == "sync":  # the robot has stood still, so the chunk starts now
                actions = np.concatenate(self._gathered)[:REPLAN_TICKS]
                record.steps_in_time = self._timeline.place(record.request_id, now, actions, now)
            record.last_step_ns = at_ns
            record.tokens, record.grammar_tokens, record.passes = piece.tokens, piece.grammar_tokens, piece.passes
            self._in_flight, self._gathered = None, []

    def _flaw(self, record: RequestRecord, arrival: Arrival) -> str | None:
        """The robot side trusts no engine."""
        actions, next_step = arrival.piece.actions, record.prefix_steps + sum(map(len, self._gathered))
        if actions.shape[1:] != self._last_command.shape or not np.isfinite(actions).all():
            return "the chunk has the wrong width, or holds NaN or infinity"
        if arrival.piece.first_step != next_step or next_step + len(actions) > self._chunk_steps:
            return "the chunk's steps are out of order"
        return None
