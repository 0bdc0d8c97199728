"""The controller as hardware needs it: failing sensors, pauses, gaps and new tasks. It calls no driver itself."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from statistics import median_low
from typing import Any

from vla_runtime.common.clock import MILLISECOND_NS, SECOND_NS, Clock, ticks_to_ns
from vla_runtime.common.compatibility import check_task
from vla_runtime.contracts import Floats, Observation, RobotSpec
from vla_runtime.control.controller import DELAYS_REMEMBERED, Controller, Pacing
from vla_runtime.control.delay import delay_problem
from vla_runtime.control.link import Link
from vla_runtime.control.trace import Frame
from vla_runtime.errors import EngineError, named
from vla_runtime.robot.limits import check_reading

Observe = Callable[[], Observation]
CONFIRM_AFTER_S = 5.0
EASING_S = 0.25
READ_EVERY_TICKS = 8  # while holding; half as often while running, where requests read the sensors too
RESENDING_S = 0.25  # after a send fails. Later the arm may have fallen, and its old target would be a leap


class SensorFault(Exception):
    pass


class Pilot:
    """`pause`, `resume`, `toggle`, `set_task`, `stop_and_go` and `status` may be called from any thread."""

    def __init__(
        self,
        robot: RobotSpec,
        link: Link,
        clock: Clock,
        pacing: Pacing,
        first: Observation,
        confirm_after_s: float = CONFIRM_AFTER_S,
        notify: Callable[[str], object] | None = None,
    ) -> None:
        self._robot, self._link, self._clock, self._confirm_after_s = robot, link, clock, confirm_after_s
        self._notify = notify or (lambda notice: logging.getLogger(__name__).warning("%s", notice))
        pacing = replace(pacing, easing_ticks=max(round(EASING_S * robot.rate_hz), 1))
        self.controller = Controller(robot, link, clock, pacing, first.state, 0, 0)
        self.task, self.counts = first.task, Counter[str]()
        self.paused: str | None = None  # why
        self._orders: deque[Callable[[], None]] = deque()
        self._next_tick = self._moved_at = self._observed_at = 0
        self._sensor_fault: str | None = None
        self._send_fault: tuple[int, str] | None = None  # since when, and why
        self._adrift = True  # the robot may not be where it was last sent
        self._rolling = False  # the last command that it took had a velocity
        self._failure: EngineError | None = None
        self._said: str | None = None
        self._delay_pointed_out = delay_problem(link.spec, pacing.expected_delay_ns) is not None
        self._observing_ns, self._ticks_left = 0, 0
        self.frame: Frame | None = None  # of the last command, if recording; None while paused or unreadable

    def pause(self) -> None:
        self._orders.append(lambda: self._pause("Paused."))

    def resume(self) -> None:
        self._orders.append(self._resume)

    def toggle(self) -> None:
        (self.pause if self.paused is None else self.resume)()

    def set_task(self, task: str) -> None:
        check_task(task)
        self._orders.append(lambda: self._start_over(task, self.controller.pacing))

    def stop_and_go(self) -> None:
        self._orders.append(lambda: self._start_over(self.task, replace(self.controller.pacing, execution="sync")))

    @property
    def has_orders(self) -> bool:
        return bool(self._orders)

    @property
    def trouble(self) -> str | None:
        """Why the robot holds, unless it is only waiting for a chunk."""
        unsent, fault = self._send_fault, self.controller.fault
        causes = [
            self.paused,
            self._sensor_fault,
            unsent and unsent[1],
            self._link.trouble,
            fault and f"No chunk: {fault}",
        ]
        return " ".join(filter(None, causes)) or None

    def status(self) -> dict[str, Any]:
        counts = {
            name: self.counts[name] for name in ("ticks", "commands", "moving_ticks", "starved_ticks", "limited_ticks")
        }
        return counts | {
            "task": self.task,
            "paused": self.paused is not None,
            "trouble": self.trouble,
            "execution": self.controller.pacing.execution,
            "queue_ticks": self._ticks_left,
            "latency_ms": {"observe": self._observing_ns / MILLISECOND_NS},
        }

    def wait(self) -> None:
        self._clock.sleep_until(self.controller.deadline_ns(self._next_tick))

    def command(self, observe: Observe) -> Floats | None:
        """For the next tick, once it is due; None if nothing may be sent. Before it raises, it has returned a hold."""
        if self._failure is not None:
            raise self._failure
        self.wait()
        now = self._catch_up()
        while self._orders:
            self._orders.popleft()()
        self._plan(now, observe)
        now = self._catch_up()  # a sensor may have been slow
        record = self.controller.command(now)
        if self.controller.pacing.recording:
            self.frame = self.controller.frame(now, record) if self.paused is None else None
        self._next_tick, self._ticks_left = now + 1, self.controller.timeline.ticks_left(now + 1)
        self._count(moving=record.request_id is not None, limited=record.limited)
        self.counts["commands"] += 1
        if record.request_id is not None:
            self._moved_at = now
        self._comment()
        failing_for = 0 if self._send_fault is None else now - self._send_fault[0]
        lost = self._sensor_fault is not None and failing_for > RESENDING_S * self._robot.rate_hz
        return None if lost and not self._rolling else record.command.copy()

    def sent(self, error: Exception | None) -> None:
        """What became of the last command."""
        if error is None:
            last = self.controller.last_command
            self._send_fault, self._rolling = None, bool((last != self.controller.limits.hold(last)).any())
        else:
            self._send_fault = self._send_fault or (self._next_tick, f"The motors take no command ({named(error)}).")
            self._adrift = True
            self.controller.forget()

    def note_gap(self, seconds: float) -> None:
        if self.paused is None and seconds > self._confirm_after_s:
            self._pause(f"Paused, after holding for over {self._confirm_after_s:g} s. Check the scene, then resume.")

    def _catch_up(self) -> int:
        """The tick that it is now. Those that were missed are gone, with their actions."""
        rate_hz, controller = self._robot.rate_hz, self.controller
        now = max((self._clock.now_ns() - controller.start_ns) * rate_hz // SECOND_NS, self._next_tick)
        if now - self._next_tick > self._link.spec.chunk_steps:
            controller.forget()
            self._adrift = True
        else:
            for missed in range(self._next_tick, now):
                controller.command(missed, stalled=True)
        self._count(moving=False, limited=False, ticks=now - self._next_tick)
        self._next_tick = now
        usual_s = controller.pacing.expected_delay_ns / SECOND_NS if controller.pacing.execution == "sync" else 0
        self.note_gap((now - self._moved_at) / rate_hz - usual_s)  # the wait in stop-and-go is no gap
        return now

    def _plan(self, now: int, observe: Observe) -> None:
        """The sensors are read while holding too, so that a robot that has lost power is noticed."""
        try:
            if self.paused is None and self._send_fault is None:
                self.controller.plan(now, lambda: self._observe(now, observe))
            else:
                self.controller.receive(now)
            if now - self._observed_at > (0 if self._adrift else READ_EVERY_TICKS * (2 if self.trouble is None else 1)):
                self._observe(now, observe)
        except SensorFault as fault:
            self._sensor_fault, self._adrift = self._sensor_fault or f"The robot cannot be read ({fault}).", True
            self.controller.forget()
        except EngineError as error:
            self._failure = error
            self.controller.forget()

    def _observe(self, now: int, observe: Observe) -> Observation:
        began_ns, self._observed_at = self._clock.now_ns(), now
        try:
            seen = observe()
            check_reading(self._robot, seen, anchoring=self._adrift)
        except Exception as error:
            raise SensorFault(named(error)) from error
        self._observing_ns = self._clock.now_ns() - began_ns
        if self._observing_ns > ticks_to_ns(self._link.spec.chunk_steps, self._robot.rate_hz):
            raise SensorFault(f"a reading took {self._observing_ns // MILLISECOND_NS} ms")
        if self._adrift:
            self.controller.last_command = self.controller.limits.at_rest(seen.state, self.controller.last_command)
        self._sensor_fault, self._adrift = None, False
        return replace(seen, task=self.task)

    def _pause(self, reason: str) -> None:
        self.paused = self.paused or reason
        self.controller.forget()

    def _resume(self) -> None:
        if self.paused is not None:
            self.paused, self._moved_at, self._adrift = None, self._next_tick, True

    def _start_over(self, task: str, pacing: Pacing) -> None:
        self.task, self.controller.pacing = task, pacing
        self.controller.forget()

    def _count(self, moving: bool, limited: bool, ticks: int = 1) -> None:
        counts = self.counts
        counts["starved_ticks"] += ticks * (not moving and self.paused is None and counts["moving_ticks"] > 0)
        counts.update(ticks=ticks, moving_ticks=int(moving), limited_ticks=int(limited))

    def _comment(self) -> None:
        """Stop-and-go is offered once and never chosen for the user, so the robot cannot flip between the two."""
        if (trouble := self.trouble) != self._said:
            self._notify(f"Holding. {trouble}" if trouble else "Running again.")
            self._said = trouble
        delays = self.controller.delays_ticks
        if (
            not self._delay_pointed_out
            and self.controller.pacing.execution == "async"
            and len(delays) >= DELAYS_REMEMBERED // 2
        ):
            problem = delay_problem(self._link.spec, ticks_to_ns(median_low(delays), self._robot.rate_hz))
            if problem is not None:
                self._delay_pointed_out = True
                self._notify(problem)
