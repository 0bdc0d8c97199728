"""One goal, from its first question to its end: which task the policy has, and when the task planner is asked."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Literal

from vla_runtime.common.clock import MILLISECOND_NS, SECOND_NS, Clock
from vla_runtime.common.compatibility import check_task
from vla_runtime.contracts import Image
from vla_runtime.control.goals import (
    MAX_GOAL_TASKS,
    MAX_REASON_CHARACTERS,
    Answer,
    Decision,
    GoalOptions,
    Question,
    StaleQuestion,
    TaskPlannerLink,
)
from vla_runtime.errors import InputError

RETRY_NS = 2 * SECOND_NS
State = Literal["planning", "working", "met", "impossible", "failed"]


class Pursuit:
    """It never waits. While `task` is None the robot must hold, and `reason` says why."""

    def __init__(self, goal: str, options: GoalOptions, link: TaskPlannerLink, clock: Clock, rate_hz: int) -> None:
        self.goal = goal
        self.task: str | None = None
        self.state: State = "planning"
        self.done: list[str] = []
        self._options = options
        self._link = link
        self._clock = clock
        self._task_ticks = max(round(options.task_s * rate_hz), 1)
        self._timeout_ns = round(options.planner_timeout_s * SECOND_NS)
        self._timeout_ticks = max(round(options.planner_timeout_s * rate_hz), 1)
        self._moved_ticks = 0  # Since the last decision.
        self._due_ns: int | None = clock.now_ns()  # When to ask. It is None while no answer is needed.
        self._asked_ns: int | None = None  # It is set while a question is open.
        self._last_reason = ""

    @property
    def is_over(self) -> bool:
        """Whether the planner will not be asked again."""
        return self.task is None and self._due_ns is None

    @property
    def reason(self) -> str | None:
        reasons = {
            "planning": "Waiting for the planner's next task.",
            "met": "The planner says that the goal is met.",
            "impossible": f"The planner says that the goal cannot be met. {self._last_reason}".strip(),
            "failed": f"The planner failed. {self._last_reason}",
        }
        return reasons.get(self.state)

    def ask_if_due(self, look: Callable[[], Mapping[str, Image]]) -> None:
        now_ns = self._clock.now_ns()
        if self._asked_ns is not None or self._due_ns is None or now_ns < self._due_ns:
            return
        options = self._options
        question = Question(
            goal=self.goal,
            done=tuple(self.done),
            tasks=options.tasks,
            planner=options.planner,
            budget_ns=self._timeout_ns,
        )
        self._link.ask(question, look())
        self._asked_ns = now_ns

    def decide(self) -> Decision | None:
        """Acts on the answer to the open question, if it has come or is overdue."""
        if self._asked_ns is None:
            return None
        waited_ns = self._clock.now_ns() - self._asked_ns
        if (answer := self._answer_after(waited_ns)) is None:
            return None
        self._apply(answer)
        waited_ms = round(waited_ns / MILLISECOND_NS, 1)
        return Decision(**asdict(answer), goal=self.goal, done=tuple(self.done), waited_ms=waited_ms)

    def withdraw(self) -> None:
        """The scene may change, as in a pause, so an open question is dropped and will be put afresh."""
        self._asked_ns = None

    def try_again(self) -> None:
        """Someone has resumed the robot, and thereby agreed to wait for the planner that failed."""
        if self.state == "failed" and not self.is_over:
            self.state = "planning"

    def note_action(self) -> None:
        """The policy has moved the robot for a tick. Once the task's time is up, it goes on until the answer comes."""
        self._moved_ticks += 1
        if self.task is not None and self._moved_ticks == self._task_ticks:
            self.done.append(self.task)
            self._due_ns = self._clock.now_ns()

    def finish_task(self) -> None:
        """A simulator has seen the task succeed, so there is nothing to go on with."""
        assert self.task is not None
        self.done.append(self.task)
        self.task = None
        self.state = "planning"
        self._due_ns = self._clock.now_ns()

    def _answer_after(self, waited_ns: int) -> Answer | None:
        # A question that is put afresh gets new time, but a flickering camera or link must not prolong a task for ever.
        is_overrun = self._moved_ticks >= self._task_ticks + self._timeout_ticks
        if waited_ns >= self._timeout_ns or is_overrun:
            late = f"It gave no answer in {self._options.planner_timeout_s:g} s (--planner-timeout-s)."
            return Answer.failure(late, self._options.planner)
        try:
            answer = self._link.answer()
        except StaleQuestion:
            self.withdraw()
            return None
        return None if answer is None else self._checked(answer)

    def _checked(self, answer: Answer) -> Answer:
        """The robot side trusts no engine."""
        reason = answer.reason and answer.reason[:MAX_REASON_CHARACTERS]
        if answer.verdict != "task":
            return Answer(verdict=answer.verdict, reason=reason, planner=answer.planner)
        try:
            check_task(answer.task or "")
        except InputError as error:
            return Answer.failure(str(error), answer.planner)
        if self._options.tasks and answer.task not in self._options.tasks:
            return Answer.failure(f"Its task is not on the list: {answer.task}", answer.planner)
        if len(self.done) >= MAX_GOAL_TASKS:
            return Answer.failure(f"The goal is not met after {MAX_GOAL_TASKS} tasks, the limit.", answer.planner)
        return Answer(verdict="task", task=answer.task, reason=reason, planner=answer.planner)

    def _apply(self, answer: Answer) -> None:
        self.task = answer.task
        self.state = "working" if answer.verdict == "task" else answer.verdict
        self._last_reason = answer.reason or ""
        self._moved_ticks = 0
        self._asked_ns = None
        may_pass = answer.verdict == "failed" and len(self.done) < MAX_GOAL_TASKS
        self._due_ns = self._clock.now_ns() + RETRY_NS if may_pass else None
