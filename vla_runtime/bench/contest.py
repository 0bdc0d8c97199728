"""Engines that serve the same requests in turns of a fraction of a second, so that noise falls on all alike."""

import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from vla_runtime.backends.batch import Segment
from vla_runtime.backends.choices import Choices, Sampled
from vla_runtime.common.collector import frozen_heap
from vla_runtime.config import Batching
from vla_runtime.models.model import Model, Progress
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.drafters.lookup import LookupDrafter
from vla_runtime.speculation.sequence import Sequence
from vla_runtime.text.job import TextJob
from vla_runtime.text.model import TextModel
from vla_runtime.text.prompts import Turn
from vla_runtime.text.runner import TextRunner
from vla_runtime.text.settings import Settings

TURN_S = 0.1
MEMORY_SHARE = 0.125  # Of what is still free. On a GPU each contestant takes its whole cache at once.


@dataclass(frozen=True)
class Ask:
    text: str
    settings: Settings


class WrongLookup(LookupDrafter):
    def propose(self, sequence: Sequence, depth: int) -> Draft:
        draft = super().propose(sequence, depth)
        return replace(draft, tokens=[token + 1 for token in draft.tokens])


class WrongModel(Model):
    """As dear and as confident as the real draft model, and always one token off."""

    def run(
        self, segments: list[Segment], choices: Choices, sliced: bool = False
    ) -> Generator[Progress, None, Sampled]:
        sampled = yield from super().run(segments, choices, sliced)
        sampled.tokens = [(token + 1) % self.vocabulary for token in sampled.tokens]
        return sampled


class Contestant:
    """One engine for the whole benchmark, as a server would be. Its clock runs only during its own turns."""

    def __init__(self, name: str, model: TextModel, speculation: str | int, useless: bool = False) -> None:
        self.name = name
        self._speculation = speculation
        self._useless = useless
        self._engine = TextRunner(model, Batching(), MEMORY_SHARE)
        if useless and (drafter := self._engine.tokens.speculator.model) is not None:
            drafter.model.__class__ = WrongModel
        self._paused_at = time.perf_counter()
        self._paused_s = 0.0

    def begin(self, asks: list[Ask], concurrent: int) -> None:
        """A client sends its next request when its last one ends."""
        self.jobs = [self._job(ask) for ask in asks]
        self._waiting, self._concurrent, self.seconds = deque(self.jobs), concurrent, 0.0
        self._lasted_s: dict[TextJob, float] = {}
        self._engine.tokens.stats.clear()

    @property
    def progress(self) -> float:
        """In tokens; a prompt's count too."""
        sequences = (job.sequence for job in self.jobs)
        return sum(s.length if s.finish_reason else s.table.length for s in sequences)

    @property
    def done(self) -> bool:
        return not self._waiting and not self._engine.jobs

    def take_turn(self) -> None:
        self._paused_s += time.perf_counter() - self._paused_at
        started = self._now()
        while not self.done and self._now() < started + TURN_S:
            while self._waiting and len(self._engine.jobs) < self._concurrent:
                self._lasted_s[self._waiting[0]] = -self._now()
                self._engine.submit(self._waiting.popleft())
            for job, delta in self._engine.step():
                if delta.finish_reason is not None:
                    self._lasted_s[job] += self._now()
        self.seconds += self._now() - started
        self._paused_at = time.perf_counter()

    def figures(self) -> dict[str, Any]:
        stats = self._engine.tokens.stats.summary()
        steps = stats["compute_bound_steps"] + stats["memory_bound_steps"]
        return {
            "mode": self.name,
            "tokens_per_second": sum(len(job.token_ids) for job in self.jobs) / self.seconds,
            "each_request": fmean(len(job.token_ids) / self._lasted_s[job] for job in self.jobs),
            "mean_depth": stats["mean_depth"],
            "wasted_tokens": stats["wasted_tokens"],
            "accepted": {name: drafter["accepted"] for name, drafter in stats["drafters"].items()},
            "compute_bound": stats["compute_bound_steps"] / steps,
        }

    def _job(self, ask: Ask) -> TextJob:
        prompter = self._engine.prompter
        prompt = prompter.chat([Turn("user", [ask.text])]) if prompter.chats else prompter.raw(ask.text)
        job = self._engine.prepare(prompt, replace(ask.settings, speculation=self._speculation))
        if self._useless:
            job.sequence.drafter = WrongLookup()
        return job

    def _now(self) -> float:
        return time.perf_counter() - self._paused_s


def contest(contestants: list[Contestant], asks: list[Ask], concurrent: int) -> list[dict[str, Any]]:
    """Whoever is furthest behind goes next. Outputs are compared with the first contestant's."""
    for contestant in contestants:
        contestant.begin(asks, concurrent)
    with frozen_heap():
        while going := [contestant for contestant in contestants if not contestant.done]:
            min(going, key=lambda contestant: contestant.progress).take_turn()
    rows = []
    for contestant in contestants:
        same = sum(a.token_ids == b.token_ids for a, b in zip(contestant.jobs, contestants[0].jobs, strict=True))
        rows.append({"concurrent": concurrent, **contestant.figures(), "same_tokens": same / len(asks)})
    return rows
