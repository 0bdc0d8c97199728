"""How often a planner picks the right tasks for a goal in everyday words, and how often the arm does the first."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from vla_runtime.bench.everyday_goals import GOALS, SEQUENCES
from vla_runtime.common.clock import VirtualClock
from vla_runtime.common.compatibility import Layout
from vla_runtime.common.progress import OnProgress
from vla_runtime.config import Batching, EngineOptions, Placement
from vla_runtime.contracts import Image, Simulator
from vla_runtime.control.controller import Pacing
from vla_runtime.control.goals import Answer, GoalOptions, Question
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.engine.warm_up import example_task
from vla_runtime.errors import InputError
from vla_runtime.protocol.frames import to_planner_jpeg
from vla_runtime.rollout.episodes import make_simulator
from vla_runtime.rollout.goals import Goal, pursue
from vla_runtime.rollout.proportions import interval
from vla_runtime.rollout.virtual_link import VirtualLink
from vla_runtime.server.task_planner.model import TaskPlanner
from vla_runtime.text.model import TextModel
from vla_runtime.text.runner import TextRunner

DEFAULT_PLANNER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FIRST_SEED = 20_000
TASK = "put the {} block in the {} bin"
# The first of each task's goals comes first, so that a short run covers every task.
CASES = [(goal, task) for goals in zip(*GOALS.values(), strict=True) for goal, task in zip(goals, GOALS, strict=True)]


class Answered:
    """Gives an episode the answer that the model gave to its question. Those are put in one batch, to save time."""

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def ask(self, question: Question, images: Mapping[str, Image]) -> None:
        assert not question.done, "An episode of the conveyor ends before its first task's time is up."

    def answer(self) -> Answer:
        return self._answer


def measure(
    *, on_progress: OnProgress, planner: str = DEFAULT_PLANNER, goals: int = len(CASES), **placement: Any
) -> dict[str, Any]:
    """Each goal's labelled task sets the scene and judges the arm. The placement is the planner's alone."""
    if not 1 <= goals <= len(CASES):
        raise InputError(f"goals must be from 1 to {len(CASES)}, not {goals}.")
    cases = CASES[:goals]
    policy = PolicyRunner.load(EngineOptions())
    simulator = make_simulator("conveyor")
    model = TextModel.load(planner, placement=Placement(**placement))
    task_planner = TaskPlanner(planner, TextRunner(model, Batching(max_batch=goals)), speculation="off")
    asked = [_asked(simulator, seed, goal, (), task) for seed, (goal, task) in enumerate(cases, FIRST_SEED)]
    on_progress("goals", 0, goals)
    answers = task_planner.answer_now(asked, policy.known_tasks, policy.policy)

    clock = VirtualClock()
    link = VirtualLink(policy, example_task(policy), clock, 0, Layout.of(simulator.spec))
    rows: list[dict[str, Any]] = []
    for seed, ((goal, task), answer) in enumerate(zip(cases, answers, strict=True), FIRST_SEED):
        pursued = Goal(text=goal, options=GoalOptions())
        (episode,) = pursue(simulator, link, Answered(answer), clock, Pacing(), [seed], pursued, task)
        chosen = answer.task or answer.verdict
        rows.append(
            {"goal": goal, "chosen": chosen, "right": chosen == task, "outcome": episode.outcome, "why": answer.reason}
        )
        on_progress("goals", len(rows), goals)
    right = sum(row["right"] for row in rows)
    sequences = _try_sequences(task_planner, policy, simulator, list(SEQUENCES)[: goals // 4])
    return {
        "by_goal": rows,
        "by_sequence": sequences,
        "planner": planner,
        "dtype": str(model.network.backend.dtype).removeprefix("torch."),
        "sees": task_planner.sees,
        "labels": "model-labelled",
        "goals": goals,
        "right_tasks": right,
        "right_rate": right / goals,
        "right_interval": list(interval(right, goals)),
        "successes": sum(row["outcome"] == "success" for row in rows),
        "sequences": len(sequences),
        "right_sequences": sum(row["right"] for row in sequences),
    }


def _try_sequences(
    planner: TaskPlanner, policy: PolicyRunner, simulator: Simulator, goals: list[str]
) -> list[dict[str, Any]]:
    """No arm moves. Each question takes the labelled tasks before it as done, so that all can go in one batch."""
    plans = {goal: [TASK.format(*step.split()) for step in SEQUENCES[goal]] for goal in goals}
    asked = [
        _asked(simulator, FIRST_SEED, goal, tuple(plan[:done]), plan[min(done, len(plan) - 1)])
        for goal, plan in plans.items()
        for done in range(len(plan) + 1)
    ]
    answers = iter(planner.answer_now(asked, policy.known_tasks, policy.policy))
    rows = []
    for goal, plan in plans.items():
        chosen = [answer.task or answer.verdict for answer in islice(answers, len(plan) + 1)]
        rows.append({"goal": goal, "chosen": chosen, "right": chosen == [*plan, "met"]})
    return rows


def _asked(
    simulator: Simulator, seed: int, goal: str, done: tuple[str, ...], staged_task: str
) -> tuple[Question, list[bytes]]:
    simulator.reset(seed, staged_task)
    jpegs = [to_planner_jpeg(image) for image in simulator.observe().images.values()]
    return Question(goal=goal, done=done, budget_ns=0), jpegs
