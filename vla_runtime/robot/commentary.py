"""Tells the operator and the event log when a robot holds, runs again or changes hands, and when its delay is long."""

from collections.abc import Callable
from statistics import median_low

from vla_runtime.common.clock import ticks_to_ns
from vla_runtime.common.events import EventLog
from vla_runtime.control.controller import DELAYS_REMEMBERED, Controller
from vla_runtime.control.delay import delay_problem
from vla_runtime.control.link import RobotLink


class Commentary:
    def __init__(
        self, link: RobotLink, controller: Controller, notify: Callable[[str], object], events: EventLog
    ) -> None:
        self.last_fault: str | None = None
        self._link = link
        self._controller = controller
        self._notify = notify
        self._events = events
        self._said: str | None = None
        self._delay_pointed_out = delay_problem(link, controller.pacing.expected_delay_ns) is not None

    def note_tick(self, trouble: str | None, fault: str | None) -> None:
        """`trouble` is why the robot holds, and `fault` is the part of that which is no pause."""
        if trouble != self._said:
            self._notify(f"Holding. {trouble}" if trouble else "Running again.")
            if trouble is None:
                self._events.write("running")
            else:
                self._events.write("hold" if fault is None else "fault", reason=trouble)
            self._said = trouble
            self.last_fault = fault or self.last_fault
        self._check_delay()

    def note_hand_over(self, to_person: bool, is_paused: bool) -> None:
        self._events.write("takeover" if to_person else "handback")
        notice = (
            "You have the arm. It stays until you move the leader." if to_person else "You have given the arm back."
        )
        self._notify(f"{notice} The robot is still paused." if is_paused else notice)

    def _check_delay(self) -> None:
        """Stop-and-go is offered once and never chosen for the user, so the robot cannot flip between the two."""
        delays = self._controller.delays_ticks
        is_async = self._controller.pacing.execution == "async"
        if not self._delay_pointed_out and is_async and len(delays) >= DELAYS_REMEMBERED // 2:
            problem = delay_problem(self._link, ticks_to_ns(median_low(delays), self._link.spec.rate_hz))
            if problem is not None:
                self._delay_pointed_out = True
                self._notify(problem)
