"""The controller as hardware needs it: failing sensors, pauses, gaps, tasks, take-overs, homing. It calls no driver."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np

from vla_runtime.common.clock import MILLISECOND_NS, SECOND_NS, Clock
from vla_runtime.common.encoding import printable
from vla_runtime.common.events import EventLog
from vla_runtime.contracts import Floats, Observation, RobotSpec
from vla_runtime.control.controller import Controller, Pacing
from vla_runtime.control.gate import Gate
from vla_runtime.control.link import RobotLink
from vla_runtime.control.pursuit import Pursuit
from vla_runtime.control.safety import Limits
from vla_runtime.control.trace import Frame, TickRecord
from vla_runtime.control.tracking import Doubt, Tracker, Unsettled
from vla_runtime.errors import EngineError, InputError, named
from vla_runtime.robot.commentary import Commentary
from vla_runtime.robot.instructions import Instructions, ask_about
from vla_runtime.robot.leader import Leader
from vla_runtime.robot.pauses import Pause, Pauses
from vla_runtime.robot.sensors import Observe, Sensors
from vla_runtime.robot.takeover import TakeOver

CONFIRM_AFTER_S = 5.0
EASING_S = 0.25
HOMING_SPEED = 0.25  # Of the step limits.
AT_ROBOT = "the robot"  # In the event log, it stands for whoever is at its keys or wrote its loop.
OTHER_POLICY = "Paused: the engine now has other weights or options than before. Resume to agree to them."


class Pilot:
    """Any thread may call `pause`, `resume`, `toggle`, `hand_over`, `set_task`, `pursue`, `stop_and_go`,
    `between_ticks` and `status`.
    """

    def __init__(
        self,
        robot: RobotSpec,
        link: RobotLink,
        clock: Clock,
        pacing: Pacing,
        first: Observation,
        confirm_after_s: float = CONFIRM_AFTER_S,
        notify: Callable[[str], object] | None = None,
        driver: RobotSpec | None = None,
        events: EventLog | None = None,
    ) -> None:
        """With `driver`, which is its spec before any config, the caller sends only what is not None, and calls `sent`.

        Without, the loop is the user's: it brings a reading on every tick, and sends whatever it is given.
        """
        self.counts = Counter[str]()
        self.pauses = Pauses()
        self.events = events or EventLog()
        self.frame: Frame | None = None  # Of the last command, if recording and the robot can be read.
        self.leader: Leader | None = None  # With one, a person can take over.
        self._take_over: TakeOver | None = None  # It stands while the person has the arm, through pauses too.
        self._robot = robot
        self._link = link
        self._clock = clock
        self._confirm_after_s = confirm_after_s
        self._notify = notify or (lambda notice: logging.getLogger(__name__).warning("%s", printable(notice)))
        self._is_own_loop = driver is None
        limits = Limits(robot, driver or robot)
        self._tracker = Tracker(limits, robot.rate_hz, first.state, can_withhold=driver is not None)
        self._easing_ticks = max(round(EASING_S * robot.rate_hz), 1)
        self.gate = Gate(limits, first.state, self._tracker, self._easing_ticks)
        self.controller = Controller(self.gate, link, clock, pacing, 0, 0)
        self._sensors = Sensors(robot, clock, self.controller.start_ns, self.gate, self._tracker)
        self._commentary = Commentary(link, self.controller, self._notify, self.events)
        self.instructions = Instructions(first.task, self.controller, self._notify, self.events)
        self._orders: deque[Callable[[], None]] = deque()
        self._remote_orders: deque[Callable[[], None]] = deque()
        self._fingerprint = link.first_fingerprint
        self._homing_to: Floats | None = None
        self._next_tick = 0
        self._moved_at = 0
        self._ticks_left = 0
        self._was_action = False  # The last command was no hold.
        self._sensor_fault: str | None = None
        self._send_fault: str | None = None
        self._hardware_failed = False  # Since the robot last moved or was resumed.
        self._hardware_well_at = 0
        self._failure: EngineError | None = None

    def pause(self) -> None:
        self._orders.append(lambda: self.pause_now(Pause.LOCAL))

    def resume(self) -> None:
        self._orders.append(self._resume)

    def toggle(self) -> None:
        """Whoever presses the key just after an operator's pause meant to stop the robot, so that is what it does."""
        (self.pause if self.paused is None or self.pauses.is_operators else self.resume)()

    def hand_over(self) -> None:
        """From the policy to the person, or back. Nothing else gives the arm back, and this lifts no pause."""
        self._orders.append(self._hand_over)

    def between_ticks(self, call: Callable[[], None]) -> None:
        """Runs `call` on the control thread, after whatever was asked for at the robot."""
        self._remote_orders.append(call)

    def pause_now(self, cause: Pause, by: str | None = None) -> None:
        """This and the three methods below are for the control thread."""
        # The user's loop must be given a command at once, and the arm may have been moved since its last call.
        if self._is_own_loop and self.paused is None:
            self._tracker.trust_next_reading()
        self.counts["pauses"] += 1
        reasons = {Pause.OPERATOR: f"Paused by {by}.", Pause.START: "Started paused."}
        self._pause(cause, reasons.get(cause, "Paused."))
        self.events.write("pause", by=by or AT_ROBOT)

    def resume_for_operator(self, by: str) -> None:
        if self.pauses.is_local:
            raise InputError(f"It was paused at the robot, and can be resumed only there. {self.paused}")
        if self.paused is not None and self.robot_fault is not None:
            raise InputError(f"It stays paused while its hardware is at fault. {self.robot_fault}")
        self._resume(by)

    def retask_for_operator(self, task: str, by: str) -> None:
        """The engine has already checked it against the policy."""
        self._refuse_if_homing()
        verdict = Future[str | None]()
        verdict.set_result(None)
        self.instructions.set_task(task, verdict, by)
        self._notify(f"New task, from {by}: {task}")

    def pursue_for_operator(self, pursuit: Pursuit, by: str) -> None:
        self._refuse_if_homing()
        self.instructions.set_goal(pursuit, by)
        self._notify(f"New goal, from {by}: {pursuit.goal}")

    def set_task(self, task: str) -> None:
        """Raises InputError if the policy refuses it. If the refusal comes late, the old task returns with a notice."""
        self.follow(task, ask_about(self._link, task))

    def follow(self, task: str, verdict: Future[str | None]) -> None:
        self._orders.append(lambda: self.instructions.set_task(task, verdict, AT_ROBOT))

    def pursue(self, pursuit: Pursuit) -> None:
        self._orders.append(lambda: self.instructions.set_goal(pursuit, AT_ROBOT))

    def stop_and_go(self) -> None:
        self._orders.append(self._change_to_sync)

    def go_home(self) -> None:
        """Straight back to where the run began, slowly. Any order and any fault of the robot stops that."""
        if self._take_over is not None:
            self._hand_over()
        self.controller.forget()
        self._homing_to = self.gate.limits.toward(self._sensors.first_pose, self.gate.hold())

    @property
    def task(self) -> str:
        return self.instructions.task

    @property
    def paused(self) -> str | None:
        """Why, if it is."""
        return self.pauses.reason

    @property
    def state(self) -> str:
        if self.paused is not None:
            return "paused"
        if self.is_homing:
            return "homing"
        if self.trouble is not None:
            return "holding"
        return "running" if self._take_over is None else "teleoperated"

    @property
    def is_homing(self) -> bool:
        return self._homing_to is not None

    @property
    def robot_fault(self) -> str | None:
        return " ".join(filter(None, (self._sensor_fault, self._send_fault))) or None

    @property
    def trouble(self) -> str | None:
        """Why the robot holds, unless it is only waiting for a chunk."""
        rest = self.instructions.rest if self._policy_drives else None
        return " ".join(filter(None, (self.paused, self._fault, rest))) or None

    @property
    def may_go_home(self) -> bool:
        return self.paused is None and self._fault is None

    @property
    def _fault(self) -> str | None:
        if self.is_homing:
            return self.robot_fault
        if (take_over := self._take_over) is not None:  # The person needs no engine.
            return " ".join(filter(None, (self.robot_fault, take_over.fault))) or None
        chunk_fault = self.controller.fault and f"No chunk: {self.controller.fault}"
        faults = self.robot_fault, self._link.trouble, chunk_fault, self.instructions.failure
        return " ".join(filter(None, faults)) or None

    def failure(self, was_attended: bool) -> str | None:
        """Why the run counts as failed, if it ends now. An operator who ends it has seen any fault that stands."""
        pursuit = self.instructions.pursuit
        if pursuit is not None and pursuit.task is None and not was_attended:
            if pursuit.state == "met":
                return self.robot_fault and f"The run ended in a hold. {self.trouble}"
            if pursuit.state != "planning" or not self.counts["played_ticks"]:
                return f"The run ended in a hold. {self.trouble}"
        if not self.counts["played_ticks"]:
            if self._commentary.last_fault is not None:
                return f"No action was played. {self._commentary.last_fault}"
            if not was_attended and not self.counts["pauses"]:
                return "No action was played: no chunk came in time."
        if self._take_over is not None:
            stands = self.pauses.is_fault or self._fault is not None
        else:
            has_trouble = self.robot_fault is not None or self._link.trouble is not None
            stands = self.pauses.is_fault or has_trouble or self.controller.faults_in_a_row > 1
        return f"The run ended in a hold. {self.trouble}" if stands and not was_attended else None

    def status(self) -> dict[str, Any]:
        names = ("ticks", "commands", "moving_ticks", "starved_ticks", "limited_ticks", "teleoperated_ticks")
        counts = {name: self.counts[name] for name in names}
        pursuit = self.instructions.pursuit
        return counts | {
            "task": self.task,
            "subtask": self.controller.subtask,
            "goal": pursuit and pursuit.goal,
            "goal_state": pursuit and pursuit.state,
            "tasks_done": [] if pursuit is None else list(pursuit.done),
            "state": self.state,
            "checkpoint": self._fingerprint,
            "paused": self.paused is not None,
            "trouble": self.trouble,
            "execution": self.controller.pacing.execution,
            "queue_ticks": self._ticks_left,
            "latency_ms": {"observe": self._sensors.observing_ns / MILLISECOND_NS},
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
            self._homing_to = None
            self._orders.popleft()()
        while self._remote_orders:
            self._remote_orders.popleft()()
        self.instructions.update(may_decide=self._policy_drives and self._is_well)
        self._plan(now, observe)
        self._check_policy()
        now = self._catch_up()  # a sensor may have been slow
        record = self._step(now)
        self._tracker.note_command(record.command, now)
        if self.controller.pacing.recording:
            frame = self.controller.frame(now, record)
            self.frame = frame and self.instructions.annotated(frame)
        self._next_tick = now + 1
        self._ticks_left = self.controller.timeline.ticks_left(now + 1)
        self._was_action = record.request_id is not None or record.intervention
        self._count(moving=record.request_id is not None, limited=record.limited)
        self.counts["teleoperated_ticks"] += record.intervention
        self.counts["commands"] += 1
        if self._was_action:
            self._moved_at = now
            self._hardware_failed = False
        self._note_goal(now, moved=record.request_id is not None)
        self._note_hardware(now)
        self._commentary.note_tick(self.trouble, self._fault)
        if self._is_own_loop:
            self.gate.sent(record.command, was_taken=True)
            self.sent(None)
        return record.command.copy() if self.gate.may_send else None

    def sent(self, error: Exception | None) -> None:
        """What became of the last command. Whoever sent it has told the gate."""
        if error is None:
            self._send_fault = None
            self.counts["played_ticks"] += self._was_action
        else:
            self._send_fault = self._send_fault or f"The motors take no command ({named(error)})."
            self._stop()

    def note_gap(self, seconds: float) -> None:
        if self.paused is None and not self.is_homing and seconds > self._confirm_after_s:
            cause = "" if self.controller.fault is None else f" The last chunk failed: {self.controller.fault}"
            advice = "Check the scene, then resume."
            reason = f"Paused, after holding for over {self._confirm_after_s:g} s. {advice}{cause}"
            self._pause(Pause.HARDWARE if self._hardware_failed else Pause.GAP, reason)

    def _note_goal(self, now: int, moved: bool) -> None:
        """To wait for a planner that is not late is no gap. Nor is a goal's end, which only a new order can follow."""
        if moved and self.instructions.pursuit is not None:
            self.instructions.pursuit.note_action()
        if self.instructions.rest is not None and self._is_well:
            self._moved_at = now

    def _note_hardware(self, now: int) -> None:
        """An emergency stop that is pressed during another's pause must still keep the operator from resuming."""
        if self.robot_fault is None:
            self._hardware_well_at = now
            return
        self._hardware_failed = True
        is_long = (now - self._hardware_well_at) / self._robot.rate_hz > self._confirm_after_s
        if is_long and self.paused is not None and not self.pauses.is_local:
            self.pauses.add(Pause.HARDWARE, f"Its sensors or motors were out for over {self._confirm_after_s:g} s.")

    def _catch_up(self) -> int:
        """The tick that it is now. Those that were missed are gone, with their actions."""
        controller = self.controller
        rate_hz = self._robot.rate_hz
        now = max((self._clock.now_ns() - controller.start_ns) * rate_hz // SECOND_NS, self._next_tick)
        missed = now - self._next_tick
        if missed > self._link.spec.chunk_steps:
            controller.forget()
        else:
            for tick in range(self._next_tick, now):
                controller.command(tick, stalled=True)
        if missed > self._easing_ticks:
            controller.drop_begun()  # The plan has gone on without the arm.
            if now - self._sensors.observed_at > missed // 2:  # It was no slow reading, so nobody was watching the arm.
                controller.drop_plan()
                self._tracker.lose_track()
        if missed:
            self._count(moving=False, limited=False, ticks=missed)
        self._next_tick = now
        usual_s = controller.pacing.expected_delay_ns / SECOND_NS if controller.pacing.execution == "sync" else 0
        self.note_gap((now - self._moved_at) / rate_hz - usual_s)  # the wait in stop-and-go is no gap
        if self._is_own_loop and self.paused is not None and missed > self._easing_ticks:
            self._tracker.trust_next_reading()
        return now

    def _plan(self, now: int, observe: Observe) -> None:
        """The sensors are read while holding too, so that a robot that has lost power is noticed."""
        controller = self.controller
        seen: list[Observation] = []

        def read() -> Observation:
            if not seen:
                reading = self._sensors.read(observe, now, self._link.spec.chunk_steps)
                self._sensor_fault = None
                seen.append(replace(reading, task=self.task))
            return seen[0]

        if self._send_fault is not None or (self._is_own_loop and self.paused is not None):
            self._tracker.lose_track()  # In the user's own loop, a pause may free the arm.
        try:
            if self._reading_is_due(now):
                read()
            # A slow reading stops the arm, so requests wait for one that is due anyway, and the chunks get played.
            may_ask = bool(seen) or self._sensors.observing_ns < EASING_S * SECOND_NS
            may_ask &= self._send_fault is None and self._policy_drives
            if may_ask and self._link.trouble is None and self.instructions.pursuit is not None:
                self.instructions.pursuit.ask_if_due(lambda: read().images)
            if may_ask and self.task:
                controller.plan(now, read)
            else:
                if controller.pacing.recording:
                    controller.history.look(now, read)
                controller.receive(now)
        except Doubt as doubt:
            # At the start, the readings need a moment to agree.
            is_usual = isinstance(doubt, Unsettled) and not self._tracker.has_begun and now < self._robot.rate_hz
            if not is_usual:
                self._sensor_fault = self._sensor_fault or str(doubt)
            self._stop()
        except EngineError as error:
            if self._take_over is not None:
                return  # The link raises it again once the person has given the arm back.
            self._failure = error
            self._stop()
            self.gate.is_closed = True

    def _reading_is_due(self, now: int) -> bool:
        return self._is_own_loop or self.is_homing or not self._tracker.is_fresh(now + 1)

    @property
    def _policy_drives(self) -> bool:
        return self.paused is None and not self.is_homing and self._take_over is None

    @property
    def _is_well(self) -> bool:
        return self.robot_fault is None and self._link.trouble is None

    def _refuse_if_homing(self) -> None:
        if self.is_homing:
            raise InputError("The robot is going home, at the end of its run.")

    def _step(self, now: int) -> TickRecord:
        if self._take_over is not None:
            return self._take_over.command(now, self.controller.lateness_ns(now))
        return self._homing_step(now) if self.is_homing else self.controller.command(now)

    def _homing_step(self, now: int) -> TickRecord:
        command = self.gate.command(self._homing_to, now, HOMING_SPEED)
        if self._homing_to is not None and np.array_equal(command, self._homing_to):
            self._homing_to = None
        self._moved_at = now
        return TickRecord(command=command, request_id=None, limited=False, lateness_ns=0)

    def _hand_over(self) -> None:
        if self.leader is None:
            self._notify("There is no teleoperator to take over with. Start the robot with --teleop.")
            return
        to_person = self._take_over is None
        self._take_over = TakeOver(self.leader, self._robot, self.gate, self._easing_ticks) if to_person else None
        self.controller.start_afresh()
        self._moved_at = self._next_tick
        self._commentary.note_hand_over(to_person, is_paused=self.paused is not None)

    def _stop(self) -> None:
        self._homing_to = None
        self.controller.forget()

    def _pause(self, cause: Pause, reason: str) -> None:
        self.pauses.add(cause, reason)
        self.gate.is_closed = True
        self._stop()
        self.instructions.update(may_decide=False)

    def _resume(self, by: str = AT_ROBOT) -> None:
        if self.paused is not None:
            self.pauses.clear()
            self.gate.is_closed = False
            self._hardware_failed = False
            self._moved_at = self._next_tick
            self._tracker.note_resume(motors_were_out=self.gate.send_has_failed)
            self.events.write("resume", by=by)
            if self.instructions.pursuit is not None:
                self.instructions.pursuit.try_again()

    def _check_policy(self) -> None:
        """It follows the tick's replies, so no chunk of another policy is played first."""
        fingerprint = self._link.fingerprint
        if fingerprint == self._fingerprint or self.is_homing or self._take_over is not None:
            return
        if self._fingerprint in self._link.replaced:
            self._notify(f"An operator has swapped the policy. Its checkpoint is now {str(fingerprint)[:12]}.")
        else:
            self._pause(Pause.POLICY, OTHER_POLICY)
        self._fingerprint = fingerprint

    def _change_to_sync(self) -> None:
        self.controller.pacing = replace(self.controller.pacing, execution="sync")
        self.controller.forget()

    def _count(self, moving: bool, limited: bool, ticks: int = 1) -> None:
        counts = self.counts
        counts["ticks"] += ticks
        counts["moving_ticks"] += moving
        counts["limited_ticks"] += limited
        if not moving and self._policy_drives and self.task and counts["moving_ticks"]:
            counts["starved_ticks"] += ticks
