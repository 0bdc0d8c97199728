"""Turns a robot's question into a job for a text model, and the job's text into an answer."""

from collections.abc import Sequence
from dataclasses import replace

from vla_runtime.common.compatibility import check_task
from vla_runtime.common.tasks import read_tasks
from vla_runtime.contracts import AnyPolicy
from vla_runtime.control.goals import MAX_GOAL_TASKS, Answer, Question, check_goal
from vla_runtime.errors import InputError, one_line
from vla_runtime.server.task_planner import later_steps, prompt
from vla_runtime.text.job import Delta, TextJob
from vla_runtime.text.pictures import Picture
from vla_runtime.text.runner import TextRunner
from vla_runtime.text.settings import Settings
from vla_runtime.text.structured.shape import read_shape


def check_chats(name: str, runner: TextRunner) -> None:
    if not runner.prompter.chats:
        raise InputError(f"{name} has no chat template, so it cannot plan a goal. Choose an instruction-tuned model.")


class TaskPlanner:
    def __init__(self, name: str, runner: TextRunner, speculation: str | int = "auto") -> None:
        check_chats(name, runner)
        self.name = name
        self.runner = runner
        self.sees = runner.prompter.sees
        # The HTTP routes use the runner's own prompter and compiler, on their threads.
        self._prompter = runner.prompter.copy()
        self._compiler = runner.compiler.copy()
        self._speculation = speculation

    def prepare(self, question: Question, known_tasks: Sequence[str], jpegs: Sequence[bytes]) -> TextJob:
        """It changes nothing in the runner, so another thread may call it. The user's list wins over the policy's."""
        check_goal(question.goal)
        if len(question.done) > MAX_GOAL_TASKS:
            raise InputError(f"A goal has {MAX_GOAL_TASKS} tasks at most.")
        question = replace(question, tasks=read_tasks(question.tasks) if question.tasks else tuple(known_tasks))
        pictures = [Picture.read(jpeg, tiled=False) for jpeg in jpegs] if self.sees else []
        if question.done:
            turns = later_steps.turns(question, pictures)
            shape = read_shape(response_format=later_steps.response_format(question))
        else:
            turns = prompt.turns(question, pictures)
            # A model that cannot see has no way to know that a goal is met before anything has been done.
            shape = read_shape(response_format=prompt.response_format(question.tasks, may_be_met=bool(pictures)))
        assert shape is not None
        settings = Settings(max_tokens=prompt.most_tokens(question), speculation=self._speculation, seed=0)
        chat = self._prompter.chat(turns)
        return self.runner.prepare(chat, settings, self._compiler.compile(shape))

    def read(self, question: Question, deltas: Sequence[Delta], policy: AnyPolicy) -> Answer:
        """`deltas` are those of a job that has ended. It asks the policy, so it is for the engine's thread."""
        last = deltas[-1]
        if last.finish_reason != "stop":
            return self.failure(last.error or "Its answer was cut short")
        try:
            text = "".join(delta.text for delta in deltas)
            answer = replace(prompt.parse(text, len(question.done)), planner=self.name)
        except InputError as error:
            return self.failure(error)
        if answer.task is not None:
            try:
                check_task(answer.task)
                policy.check_task(answer.task)
            except Exception as error:  # A policy's own check may raise anything.
                return self.failure(f"The policy refuses its task {answer.task[:100]!r}. {error}")
        return answer

    def failure(self, cause: object) -> Answer:
        return Answer.failure(f"{one_line(cause)}.", self.name)

    def answer_now(
        self, asked: Sequence[tuple[Question, Sequence[bytes]]], known_tasks: Sequence[str], policy: AnyPolicy
    ) -> list[Answer]:
        """Answers questions, each with its JPEGs, in one batch. It is for a runner that no engine steps."""
        jobs = [self.prepare(question, known_tasks, jpegs) for question, jpegs in asked]
        deltas: dict[TextJob, list[Delta]] = {job: [] for job in jobs}
        # The first goes alone, so that the others find their common prefix in the cache.
        for batch in (jobs[:1], jobs[1:]):
            for job in batch:
                self.runner.submit(job)
            while self.runner.jobs:
                for job, delta in self.runner.step():
                    deltas[job].append(delta)
        return [self.read(question, deltas[job], policy) for (question, _), job in zip(asked, jobs, strict=True)]
