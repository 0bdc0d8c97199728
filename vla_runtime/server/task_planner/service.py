"""Robots' open questions, on the engine's thread. Their jobs are text like any other, so they run in robots' slack."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from vla_runtime.common.clock import SECOND_NS
from vla_runtime.control.goals import MAX_SECONDS, Answer
from vla_runtime.engine.fleet import Served
from vla_runtime.protocol import wire
from vla_runtime.server.api.service import TextService
from vla_runtime.server.clients import Client
from vla_runtime.server.task_planner.model import TaskPlanner
from vla_runtime.text.job import Delta, TextJob


@dataclass(eq=False, kw_only=True)
class Consultation:
    consult: wire.Consult
    planner: TaskPlanner
    served: Served  # A swap changes its runner, so the task is judged by the policy that would get it.
    deadline_s: float
    preparing: Future[TextJob]
    job: TextJob | None = None
    deltas: list[Delta] = field(default_factory=list)


class PlannerService:
    def __init__(self, texts: Mapping[str, TextService], wake: Callable[[], None]) -> None:
        self._texts = texts
        self._wake = wake
        self._planners = {
            name: TaskPlanner(name, text.runner, text.speculation)
            for name, text in texts.items()
            if text.runner.prompter.chats
        }
        self.models = {name: planner.sees for name, planner in self._planners.items()}
        self._open: dict[Client, Consultation] = {}  # A robot has one question at a time.
        # Tokenising, reading JPEGs and compiling the answer's grammar must not delay a chunk.
        self._thread = ThreadPoolExecutor(1, "vla-questions")

    def take(
        self, client: Client, consult: wire.Consult, model: str, jpegs: Sequence[bytes], served: Served, now_s: float
    ) -> None:
        self._drop(client)
        question = consult.question
        planner = self._planners[model]
        preparing = self._thread.submit(planner.prepare, question, served.runner.known_tasks, jpegs)
        preparing.add_done_callback(lambda _: self._wake())
        deadline_s = now_s + min(question.budget_ns / SECOND_NS, MAX_SECONDS)
        self._open[client] = Consultation(
            consult=consult, planner=planner, served=served, deadline_s=deadline_s, preparing=preparing
        )

    def answers(
        self, is_connected: Callable[[Client], bool], now_s: float
    ) -> Iterator[tuple[Client, wire.Consult, Answer]]:
        """Moves each question on. One whose robot no longer waits for it takes no more of the model's time."""
        for client, consultation in list(self._open.items()):
            if now_s > consultation.deadline_s or not is_connected(client):
                self._drop(client)
            elif (answer := self._advance(consultation)) is not None:
                del self._open[client]
                yield client, consultation.consult, answer

    def _advance(self, consultation: Consultation) -> Answer | None:
        planner = consultation.planner
        deltas = consultation.deltas
        if consultation.job is None and consultation.preparing.done():
            if (error := consultation.preparing.exception()) is not None:
                return planner.failure(error)
            consultation.job = consultation.preparing.result()
            self._texts[planner.name].submit([consultation.job], lambda _, delta: deltas.append(delta))
        if deltas and deltas[-1].finish_reason is not None:
            return planner.read(consultation.consult.question, deltas, consultation.served.runner.policy)
        return None

    def _drop(self, client: Client) -> None:
        if (consultation := self._open.pop(client, None)) is None:
            return
        consultation.preparing.cancel()
        if consultation.job is not None:
            self._texts[consultation.planner.name].cancel([consultation.job])
