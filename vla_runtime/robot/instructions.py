"""What a robot is told to do: a task, or a goal whose tasks a planner chooses. It runs on the control thread."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace

from vla_runtime.common.compatibility import check_task
from vla_runtime.common.events import EventLog
from vla_runtime.control.controller import Controller
from vla_runtime.control.goals import Decision
from vla_runtime.control.link import RobotLink
from vla_runtime.control.pursuit import Pursuit
from vla_runtime.control.trace import Frame
from vla_runtime.errors import InputError


class Instructions:
    def __init__(self, task: str, controller: Controller, notify: Callable[[str], object], events: EventLog) -> None:
        self.task = task  # It is empty while a goal has none, and the policy must then not be asked.
        self.pursuit: Pursuit | None = None
        self.on_planned: Callable[[str], object] = lambda _: None  # It gets each task that a planner changes to.
        self._controller = controller
        self._notify = notify
        self._events = events
        self._accepted: tuple[str, Pursuit | None] = task, None  # What returns if the policy refuses `task`.
        self._verdict: Future[str | None] | None = None  # On `task`, while the engine has not given it.
        self._unrecorded: list[Decision] = []
        self._ended_task = ""  # The one that this tick's decision has ended.

    @property
    def failure(self) -> str | None:
        pursuit = self.pursuit
        return pursuit.reason if pursuit is not None and pursuit.state == "failed" else None

    @property
    def rest(self) -> str | None:
        """Why the robot has no task, if that is nobody's fault."""
        pursuit = self.pursuit
        return pursuit.reason if pursuit is not None and pursuit.state != "failed" else None

    def set_task(self, task: str, verdict: Future[str | None], by: str) -> None:
        """It ends a goal."""
        self._heed_verdict()
        if self.pursuit is not None:
            self.pursuit.withdraw()
        self.task = task
        self.pursuit = None
        self._verdict = verdict
        self._controller.forget()
        self._events.write("task", task=task, by=by)

    def set_goal(self, pursuit: Pursuit, by: str) -> None:
        """The old task is no longer wanted, so the robot holds until the planner's first answer."""
        self.task = ""
        self.pursuit = pursuit
        self._verdict = None
        self._controller.forget()
        self._events.write("goal", goal=pursuit.goal, by=by)

    def update(self, may_decide: bool) -> None:
        """Before each tick. Unless the policy could drive now, the planner's answer would be about an old scene."""
        self._heed_verdict()
        self._ended_task = ""
        if self.pursuit is None:
            return
        if not may_decide:
            self.pursuit.withdraw()
        elif (decision := self.pursuit.decide()) is not None:
            self._follow(decision)

    def annotated(self, frame: Frame) -> Frame:
        """The decision that ends a task is recorded on one more frame of that task."""
        goal = None if self.pursuit is None else self.pursuit.goal
        task = frame.observation.task or self._ended_task
        if not task and goal is not None and frame.tick.intervention:
            task = goal  # A person who steps in for a planner is working on the goal, and must still be recorded.
        decisions = tuple(self._unrecorded)
        self._unrecorded.clear()
        return replace(frame, observation=replace(frame.observation, task=task), goal=goal, decisions=decisions)

    def _follow(self, decision: Decision) -> None:
        self._events.write("decision", **asdict(decision))
        if self._controller.pacing.recording:
            self._unrecorded.append(decision)
        if (task := decision.task or "") == self.task:
            return
        self._ended_task = self.task
        self.task = task
        self._controller.start_afresh()  # The recording goes on, so that a goal is one episode.
        if task:
            self._notify(f"New task, from the planner: {task}")
            self.on_planned(task)

    def _heed_verdict(self) -> None:
        if self._verdict is None:
            self._accepted = self.task, self.pursuit
        elif self._verdict.done():
            refusal = self._verdict.result()
            self._verdict = None
            if refusal is None:
                self._accepted = self.task, None
                return
            self._notify(f"The policy refuses the new task, so the old one stands. {refusal}")
            self.task, self.pursuit = self._accepted
            self._events.write("task", task=self.task, reason=f"The policy refused the new task. {refusal}")
            self._controller.forget()


def ask_about(link: RobotLink, task: str) -> Future[str | None]:
    """Raises InputError if the task is refused at once. Otherwise the engine's verdict may still be to come."""
    check_task(task)
    verdict = link.check_task(task)
    if verdict.done() and (refusal := verdict.result()) is not None:
        raise InputError(f"The policy refuses this task, so the old one stands. {refusal}")
    return verdict
