"""What a robot asks the model that plans its goal, and what that model answers.

The command line calls this model the planner. Here it is the task planner, since speculation has a planner too.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from vla_runtime.common.compatibility import MAX_TASK_CHARACTERS
from vla_runtime.common.encoding import is_utf8
from vla_runtime.common.tasks import TaskSource, read_tasks
from vla_runtime.contracts import Image
from vla_runtime.errors import InputError

TASK_S = 10.0
PLANNER_TIMEOUT_S = 60.0
MAX_SECONDS = 3600
MAX_GOAL_TASKS = 50  # A planner that never says that the goal is met must not keep an arm moving for ever.
MAX_REASON_CHARACTERS = 1000
Verdict = Literal["task", "met", "impossible", "failed"]


@dataclass(frozen=True, kw_only=True)
class GoalOptions:
    """How a robot's goals are planned."""

    planner: str | None = None  # None stands for the engine's only text model.
    tasks: tuple[str, ...] = ()  # With none, the engine offers those that it knows for the policy.
    task_s: float = TASK_S  # A task counts as done when the policy has moved the robot for so long.
    planner_timeout_s: float = PLANNER_TIMEOUT_S

    def __post_init__(self) -> None:
        if self.planner is not None and not (isinstance(self.planner, str) and 0 < len(self.planner) <= 4096):
            raise InputError(f"planner must be a model's name, not {self.planner!r}.")
        for name in ("task_s", "planner_timeout_s"):
            seconds = getattr(self, name)
            if not isinstance(seconds, int | float) or math.isnan(seconds) or not 0 < seconds <= MAX_SECONDS:
                raise InputError(f"{name} must be above 0 and at most {MAX_SECONDS}, not {seconds!r}.")

    @classmethod
    def given(
        cls, planner: str | None, tasks: TaskSource | None, task_s: float, planner_timeout_s: float
    ) -> "GoalOptions":
        listed = () if tasks is None else read_tasks(tasks)
        return cls(planner=planner, tasks=listed, task_s=task_s, planner_timeout_s=planner_timeout_s)


@dataclass(frozen=True, kw_only=True)
class Question:
    goal: str
    done: tuple[str, ...] = ()  # The tasks so far, oldest first.
    tasks: tuple[str, ...] = ()  # To choose among.
    planner: str | None = None
    budget_ns: int  # After this the robot no longer takes an answer.


@dataclass(frozen=True, kw_only=True)
class Answer:
    verdict: Verdict
    task: str | None = None
    reason: str | None = None  # What the model took the goal to mean, or why it failed.
    planner: str | None = None

    @classmethod
    def failure(cls, reason: str, planner: str | None = None) -> "Answer":
        return cls(verdict="failed", reason=reason[:MAX_REASON_CHARACTERS], planner=planner)


@dataclass(frozen=True, kw_only=True)
class Decision(Answer):
    """An answer that a robot has acted on, or the lack of one. The event log and the recording hold these."""

    goal: str
    done: tuple[str, ...]
    waited_ms: float


class StaleQuestion(Exception):
    """The link has reconnected or the policy has been swapped since it was asked, so it must be asked again."""


class TaskPlannerLink(Protocol):
    """Neither call waits. A question replaces the one before it, whose answer is then never given."""

    def ask(self, question: Question, images: Mapping[str, Image]) -> None: ...

    def answer(self) -> Answer | None:
        """To the last question, if it has come. It may raise StaleQuestion."""


def check_goal(goal: str) -> None:
    if not isinstance(goal, str) or not 0 < len(goal.strip()) <= len(goal) <= MAX_TASK_CHARACTERS:
        raise InputError(f"The goal must have 1 to {MAX_TASK_CHARACTERS} characters.")
    if not is_utf8(goal):
        raise InputError("The goal is not valid UTF-8. Check your terminal's encoding.")


def choose_planner(wanted: str | None, served: Mapping[str, object]) -> str:
    """Gives the name of the served model that is to plan."""
    if wanted is None and len(served) == 1:
        return next(iter(served))
    if wanted is not None and wanted in served:
        return wanted
    if not served:
        raise InputError("The engine serves no chat model to plan a goal. Start it with `vla serve --model MODEL`.")
    problem = "The robot needs a --planner" if wanted is None else f"The planner {wanted[:200]!r} is not served"
    raise InputError(f"{problem}. The engine's chat models are: {', '.join(served)}.")
