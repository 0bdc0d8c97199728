"""A robot as its engine's operator sees it: what it reports, and how it carries out their orders."""

import threading
import time
from collections.abc import Callable

from vla_runtime.common.clock import uptime_ns
from vla_runtime.common.compatibility import check_task
from vla_runtime.common.events import EventLog
from vla_runtime.control.pursuit import Pursuit
from vla_runtime.errors import InputError
from vla_runtime.protocol import wire
from vla_runtime.protocol.client import RemoteLink
from vla_runtime.robot.pauses import Pause
from vla_runtime.robot.pilot import Pilot

MAX_REASON_CHARACTERS = 1000
STALLED_S = 2.0


class RemoteControl:
    """The link calls it on the I/O thread. An order is judged and carried out on the control thread, between ticks."""

    def __init__(self, link: RemoteLink, task: str, events: EventLog, pursue: Callable[[str], Pursuit]) -> None:
        """`pursue` raises InputError if a goal cannot be planned."""
        self._pursue = pursue
        self._link = link
        self._first_task = task
        self._events = events
        self._pilot: Pilot | None = None
        self._early_pause: str | None = None  # Who ordered one while the robot was starting.
        self._attaching = threading.Lock()
        self._ticks: int | None = None
        self._ticked_at = 0.0

    def attach(self, pilot: Pilot) -> None:
        """The control thread calls this before the pilot's first tick."""
        with self._attaching:
            if self._early_pause is not None:
                pilot.pause_now(Pause.OPERATOR, self._early_pause)
            self._pilot = pilot

    def report(self) -> wire.Report:
        if self._pilot is None:
            return wire.Report(state="starting", task=self._first_task, clock_ns=uptime_ns())
        status = self._pilot.status()
        if status["ticks"] != self._ticks:
            self._ticks = status["ticks"]
            self._ticked_at = time.monotonic()
        elif time.monotonic() - self._ticked_at > STALLED_S:
            status |= {"state": "holding", "trouble": "Its control loop has stopped, so it can take no order."}
        return wire.Report(
            state=status["state"],
            reason=status["trouble"] and status["trouble"][:MAX_REASON_CHARACTERS],
            task=status["task"],
            paused_at_robot=self._pilot.pauses.is_local,
            ticks=status["ticks"],
            starved_ticks=status["starved_ticks"],
            goal=status["goal"],
            goal_state=status["goal_state"],
            subtask=status["subtask"],
            clock_ns=uptime_ns(),
        )

    def take(self, order: wire.Order) -> None:
        with self._attaching:
            if self._pilot is None:
                self._answer(order)
            else:
                self._pilot.between_ticks(lambda: self._answer(order))

    def _answer(self, order: wire.Order) -> None:
        refusal = None
        try:
            self._carry_out(order)
        except InputError as error:
            refusal = str(error)
        self._events.write("order", action=order.action, task=order.task, goal=order.goal, by=order.by, refusal=refusal)
        self._link.send_receipt(order, refusal)

    def _carry_out(self, order: wire.Order) -> None:
        if self._link.name is None:
            raise InputError("The robot was started without --name, so it takes no orders.")
        if uptime_ns() >= order.expires_ns:
            raise InputError("The order came too late, so it was not carried out.")
        pilot = self._pilot
        if pilot is None and order.action == "pause":
            self._early_pause = order.by
        elif pilot is None:
            raise InputError("The robot is still starting.")
        elif order.action == "pause":
            pilot.pause_now(Pause.OPERATOR, order.by)
        elif order.action == "resume":
            pilot.resume_for_operator(order.by)
        elif order.action == "task" and order.task is not None:
            check_task(order.task)
            pilot.retask_for_operator(order.task, order.by)
        elif order.action == "goal" and order.goal is not None:
            pilot.pursue_for_operator(self._pursue(order.goal), order.by)
        else:
            raise InputError("The robot does not know this order. Update its vla-runtime.")
