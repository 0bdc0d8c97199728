"""The task planner on the virtual clock: the real model answers at once, and its answer is hidden until it is due."""

from collections.abc import Mapping

from vla_runtime.common.clock import Clock
from vla_runtime.config import Batching, Placement
from vla_runtime.contracts import Image
from vla_runtime.control.goals import Answer, Question
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import DecodeError, InputError
from vla_runtime.models.costs import CostModel
from vla_runtime.models.model import FIXED_COSTS
from vla_runtime.protocol import wire
from vla_runtime.protocol.frames import to_planner_jpeg
from vla_runtime.server.task_planner.model import TaskPlanner
from vla_runtime.text.model import TextModel
from vla_runtime.text.runner import TextRunner


class VirtualPlanner:
    def __init__(self, model: str, placement: Placement, policy: PolicyRunner, clock: Clock, delay_ns: int) -> None:
        self._planner = TaskPlanner(
            model, TextRunner(TextModel.load(model, placement=placement), Batching(max_batch=1))
        )
        self._policy = policy
        self._clock = clock
        self._delay_ns = delay_ns
        self._answer: Answer | None = None
        self._due_ns = 0

    def ask(self, question: Question, images: Mapping[str, Image]) -> None:
        planner = self._planner
        # With this machine's timings the drafts, and so the rounding in each pass, would differ from run to run.
        planner.runner.tokens.plan_with(CostModel(FIXED_COSTS, learns=False))
        shown = list(images.values())[: wire.MAX_PLANNER_PICTURES if planner.sees else 0]
        asked = question, [to_planner_jpeg(image) for image in shown]
        try:
            (self._answer,) = planner.answer_now([asked], self._policy.known_tasks, self._policy.policy)
        except (InputError, DecodeError) as error:
            self._answer = planner.failure(error)
        self._due_ns = self._clock.now_ns() + self._delay_ns

    def answer(self) -> Answer | None:
        return self._answer if self._clock.now_ns() >= self._due_ns else None
