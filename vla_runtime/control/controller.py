"""Gives each tick its command: asks for chunks in time, places what comes, and passes it through the gate.

It never waits. One request is in flight, unless the delay is over half a chunk. Requests then overlap, and the engine
completes each one's prefix from the chunks that are still on their way.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median_high, median_low
from typing import Literal

import numpy as np

from vla_runtime.common.clock import Clock, ticks_covering, ticks_to_ns
from vla_runtime.common.compatibility import replan_ticks
from vla_runtime.contracts import ActionChunk, ChunkRequest, Floats, Observation
from vla_runtime.control.delay import MAX_IN_FLIGHT, overlap_ticks
from vla_runtime.control.gate import Gate
from vla_runtime.control.history import History
from vla_runtime.control.link import Arrival, Link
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
    recording: bool = False  # the robot is read on every tick, not only for requests


@dataclass(kw_only=True, eq=False)
class Pending:
    """A request in flight, and its chunk as far as it has come."""

    record: RequestRecord
    known_steps: int  # The robot sent so much of the prefix, and the engine adds the rest.
    waits: bool  # Its prefix left out the holds, so its chunk starts where the robot stands.
    origin: int  # The tick of step 0. It moves on if the chunk waits for the robot.
    judged_until: int  # The holds before this tick have been allowed for.
    next_step: int  # The first that has not been placed.
    steps: list[Floats | None]  # By their number. The prefix's are None.


class Controller:
    """Tick 0 is due when it is made."""

    def __init__(
        self, gate: Gate, link: Link, clock: Clock, pacing: Pacing, episode: int, first_request_id: int
    ) -> None:
        self.gate = gate
        self.pacing = pacing
        self.timeline = Timeline()
        self.history = History(link.spec.history_ticks, pacing.recording)
        self.fault: str | None = None  # The newest chunk's.
        self.faults_in_a_row = 0
        self.subtask: str | None = None  # That of the last chunk that moved the robot.
        self._link = link
        self._clock = clock
        self._episode = episode  # The engine carries nothing over from one to the next.
        self._recorded_episode = episode
        self._next_request_id = first_request_id
        self._rate_hz = link.spec.rate_hz
        self._chunk_steps = link.spec.chunk_steps
        expected_ticks = ticks_covering(pacing.expected_delay_ns, self._rate_hz)
        self.delays_ticks = deque([expected_ticks], maxlen=DELAYS_REMEMBERED)  # To the first step.
        self._whole_delays_ticks = deque(self.delays_ticks, maxlen=DELAYS_REMEMBERED)
        self._in_flight: list[Pending] = []  # The oldest is first.
        self._placed: deque[Pending] = deque(maxlen=self._chunk_steps)
        self._held_ticks: deque[int] = deque(maxlen=self._chunk_steps)
        self._policy_skips_holds = False  # Its chunks have been seen to go on as if the robot had not stood still.
        self._asked_at = 0
        self._unanswered = 0
        self._link_ns = 0
        self._slipped_ticks = 0
        self.start_ns = clock.now_ns()

    def deadline_ns(self, tick: int) -> int:
        return self.start_ns + ticks_to_ns(tick, self._rate_hz)

    def lateness_ns(self, tick: int) -> int:
        return max(self._clock.now_ns() - self.deadline_ns(tick), 0)

    def is_over(self, tick: int) -> bool:
        return self._clock.now_ns() >= self.deadline_ns(tick + 1)

    def plan(self, now: int, observe: Callable[[], Observation]) -> RequestRecord | None:
        """Takes in what has come. If a request is due, observes, sends it and returns its record."""
        began_ns = self._clock.now_ns()
        if self.history.every_tick:
            self.history.look(now, observe)
        self.receive(now)
        if self._link.trouble is not None:
            self._in_flight.clear()
        if self._in_flight and now - self._in_flight[0].record.tick > self._patience_ticks() << self._unanswered:
            self._unanswered = min(self._unanswered + 1, MAX_PATIENCE_DOUBLINGS)
            self._in_flight.clear()
        if not self._request_is_due(now):
            return None
        record = self._request(now, self.history.look(now, observe), began_ns)
        self.receive(now)  # a link with no delay answers at once
        return record

    def receive(self, now: int) -> None:
        for arrival in self._link.poll():
            for index, pending in enumerate(self._in_flight):
                if pending.record.request_id == arrival.piece.request_id:
                    del self._in_flight[:index]  # The engine answers in order, so the older replies were lost.
                    self._accept(pending, arrival, now)
                    break

    def command(self, now: int, stalled: bool = False) -> TickRecord:
        """After a stall the tick's action is dropped: catching up would send actions in a burst."""
        request_id, action = self.timeline.take(now)
        if stalled or not self.gate.may_move(now):
            request_id = action = None
        if action is None:
            self._held_ticks.append(now)
            if self.pacing.execution == "sync" and not stalled:
                self._slipped_ticks += 1
        else:
            records = (pending.record for pending in reversed(self._placed))
            self.subtask = next((record.subtask for record in records if record.request_id == request_id), None)
        command = self.gate.hold() if stalled else self.gate.command(action, now)
        return TickRecord(
            command=command,
            request_id=request_id,
            limited=action is not None and not np.array_equal(command, action),
            lateness_ns=self.lateness_ns(now),
        )

    def frame(self, now: int, tick: TickRecord) -> Frame | None:
        """For the command that was just given. None if the robot has not been read."""
        if (seen := self.history.newest) is None:
            return None
        step = -1
        latency_ns = 0
        fingerprint = None
        for pending in self._placed:
            record = pending.record
            if record.request_id == tick.request_id and record.first_step_ns is not None:
                step = now - pending.origin
                latency_ns = record.first_step_ns - record.observed_ns
                fingerprint = record.fingerprint
        plan = np.array(self.timeline.ahead(now)).reshape(-1, len(tick.command))
        return Frame(
            episode=self._recorded_episode,
            number=now,
            observation=seen,
            tick=tick,
            chunk_step=step,
            latency_ns=latency_ns,
            plan=plan,
            fingerprint=fingerprint,
            subtask=self.subtask,
        )

    def drop_plan(self) -> None:
        self.timeline.clear()
        self._in_flight.clear()

    def drop_begun(self) -> None:
        """A chunk of which nothing has come yet is kept, since it will be judged against the holds."""
        self.timeline.clear()
        self._in_flight = [pending for pending in self._in_flight if pending.record.first_step_ns is None]

    def forget(self) -> None:
        """Starts afresh, and so does the recording."""
        self.start_afresh()
        self._recorded_episode += 1

    def start_afresh(self) -> None:
        """Nothing that was planned, asked for or seen so far will be used."""
        self.drop_plan()
        self.history.clear()
        self.gate.start_gently()
        self.fault = None
        self.faults_in_a_row = 0
        self.subtask = None
        self._episode += 1

    def _patience_ticks(self) -> int:
        return max(self._rate_hz, PATIENCE_DELAYS * median_low(self._whole_delays_ticks))

    def _request_is_due(self, now: int) -> bool:
        ticks_left = self.timeline.ticks_left(now)
        is_overdue = now - self._asked_at >= replan_ticks(self._link.spec)
        if self._link.trouble is not None or (self.faults_in_a_row > 1 and not is_overdue):
            return False
        if self.pacing.execution == "sync":
            return not self._in_flight and ticks_left == 0
        if self._in_flight:
            if self._in_flight[-1].waits or len(self._in_flight) >= MAX_IN_FLIGHT:
                return False
            every = overlap_ticks(self._link, median_high(self.delays_ticks))
            return every is not None and now - self._asked_at >= every
        return is_overdue or ticks_left <= max(self.delays_ticks) + MARGIN_TICKS

    def _request(self, now: int, observation: Observation, began_ns: int) -> RequestRecord:
        """The prefix is the commands that will have gone out before an answer can come, holds included."""
        steps = 0
        if self.pacing.execution == "async" and self.pacing.prefix:
            # The usual delay: by the longest, one slow reply would force needless holds into several chunks.
            steps = min(median_high(self.delays_ticks), self._chunk_steps - 1)
        ticks_left = self.timeline.ticks_left(now)
        waits = self._policy_skips_holds and not self._in_flight and ticks_left < steps
        if waits:
            steps = ticks_left
        known_steps = steps
        for pending in self._in_flight:
            known_steps = min(known_steps, max(pending.origin + pending.next_step - now, 0))
            ticks_left = max(ticks_left, pending.origin + self._chunk_steps - now)
        request = ChunkRequest(
            request_id=self._next_request_id,
            episode=self._episode,
            tick=now,
            observation=observation,
            prefix=self._upcoming(now, known_steps),
            prefix_steps=steps if known_steps < steps else 0,
            history=self.history.before(now),
            slipped_ticks=self._slipped_ticks,
            budget_ns=ticks_to_ns(ticks_left, self._rate_hz),
            link_ns=self._link_ns,
        )
        record = RequestRecord(
            request_id=request.request_id, tick=now, prefix_steps=steps, observed_ns=began_ns - self.start_ns
        )
        self._in_flight.append(
            Pending(
                record=record,
                known_steps=known_steps,
                waits=waits,
                origin=now,
                judged_until=now,
                next_step=steps,
                steps=[],
            )
        )
        self._next_request_id += 1
        self._asked_at = now
        self._link.submit(request)
        return record

    def _upcoming(self, now: int, steps: int) -> Floats:
        return self.gate.preview(self.timeline.peek(now + step) for step in range(steps))

    def _accept(self, pending: Pending, arrival: Arrival, now: int) -> None:
        piece = arrival.piece
        record = pending.record
        record.fingerprint = piece.fingerprint
        record.subtask = piece.subtask or record.subtask
        at_ns = arrival.at_ns - self.start_ns
        if (fault := piece.fault or self._flaw(pending, piece)) is not None:
            record.fault = self.fault = fault
            self.faults_in_a_row += 1
            self.drop_plan()
            return
        if record.first_step_ns is None and piece.first_step <= record.prefix_steps:
            # The engine may not have had enough to complete the whole prefix.
            pending.steps = [None] * piece.first_step
            pending.next_step = piece.first_step
            record.first_step_ns = at_ns
            self._unanswered = 0
            self._link_ns = max(at_ns - record.observed_ns - piece.queue_ns - piece.engine_ns, 0)
            self.delays_ticks.append(min(now - record.tick, self._chunk_steps))
            self._placed.append(pending)
        if piece.first_step != len(pending.steps):  # A repeat is ignored. After a lost piece, we ask again.
            if piece.first_step > len(pending.steps):
                self._in_flight.remove(pending)
            return
        pending.steps += list(piece.actions)
        if piece.final:
            self._in_flight.remove(pending)
        if self.pacing.execution == "async":
            self._place(pending, now)
        # In stop-and-go the chunk starts now, unless its observation is unusually old.
        elif piece.final and now - record.tick <= self._patience_ticks():
            pending.origin = now
            actions = np.array(pending.steps[: self._link.spec.replan_steps])
            record.steps_in_time = self.timeline.place(record.request_id, now, actions, now)
        if piece.final:
            self._whole_delays_ticks.append(now - record.tick)
            self.fault = None
            self.faults_in_a_row = 0
            record.last_step_ns = at_ns
            record.tokens = piece.tokens
            record.grammar_tokens = piece.grammar_tokens
            record.passes = piece.passes

    def _place(self, pending: Pending, now: int) -> None:
        """Steps whose tick has passed are dropped, as long as the robot moved meanwhile or would not notice."""
        step = max(now - pending.origin, pending.next_step)
        if step >= len(pending.steps):
            return
        tick = pending.origin + step
        holds = sum(held >= pending.judged_until for held in self._held_ticks)
        holds += sum(self.timeline.peek(coming) is None for coming in range(now, tick))
        if holds and (pending.waits or self._leaps(pending.steps[step], tick, now)):
            # The chunk waits for the robot. Those that were to continue it no longer fit.
            slip = min(holds, step - pending.next_step)
            step -= slip
            self._in_flight = [other for other in self._in_flight if other is pending]
            if holds > slip and not pending.waits and self._leaps(pending.steps[step], tick, now):
                # The steps that it needs were in the prefix, so it asks again without the holds.
                self._policy_skips_holds = True
                self._in_flight.clear()
                return
            pending.origin += slip
            self._slipped_ticks += slip
        record = pending.record
        record.steps_in_time += self.timeline.place(record.request_id, tick, np.array(pending.steps[step:]), now)
        pending.next_step = len(pending.steps)
        pending.judged_until = pending.origin + pending.next_step

    def _leaps(self, action: Floats | None, tick: int, now: int) -> bool:
        """Whether this action, played at `tick`, would be over a step from the command before it."""
        assert action is not None
        return self.gate.limits.leaps(action, self._upcoming(now, tick - now)[-1] if tick > now else self.gate.last)

    def _flaw(self, pending: Pending, piece: ActionChunk) -> str | None:
        """The robot side trusts no engine."""
        if (flaw := self.gate.limits.flaw(piece.actions)) is not None:
            return flaw
        if not pending.known_steps <= piece.first_step <= self._chunk_steps - len(piece.actions):
            return "the chunk's steps are out of range"
        return None
