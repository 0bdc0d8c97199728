"""Answers that are held to a schema, against free answers of the same length to the same prompts."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vla_runtime.bench.contest import Ask, Contestant, contest
from vla_runtime.bench.prompts import CHAT
from vla_runtime.common.progress import OnProgress
from vla_runtime.text.job import TextJob
from vla_runtime.text.model import TextModel
from vla_runtime.text.settings import Settings
from vla_runtime.text.structured.compiler import Compiled
from vla_runtime.text.structured.shape import read_shape

MODES = ("off", "auto")
RECORD = {
    "topic": {"type": "string", "maxLength": 40},
    "difficulty": {"enum": ["easy", "medium", "hard"]},
    "minutes": {"type": "integer", "minimum": 1, "maximum": 600},
    "steps": {"type": "array", "items": {"type": "string"}, "minItems": 2},
}
# Each is what the prompt asks for, and the schema. The last fixes next to no token, so it shows what masks cost.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "record": (
        f"Answer in JSON with the keys {', '.join(RECORD)}.",
        {"type": "object", "properties": RECORD, "required": list(RECORD), "additionalProperties": False},
    ),
    "any object": ("Answer in JSON.", {"type": "object"}),
    "one string": ("Answer in one paragraph.", {"type": "string"}),
}


class Constrained(Contestant):
    compiled: Compiled

    def hold_to(self, schema: dict[str, Any]) -> float:
        """Returns the seconds that compiling took."""
        self._engine.compiler.warm_up()
        started = time.perf_counter()
        shape = read_shape({"type": "json_schema", "json_schema": {"schema": schema}})
        assert shape is not None
        self.compiled = self._engine.compiler.compile(shape)
        return time.perf_counter() - started

    def _job(self, ask: Ask) -> TextJob:
        job = super()._job(ask)
        job.sequence.grammar = self.compiled.grammar()
        return job


class Free(Contestant):
    def _job(self, ask: Ask) -> TextJob:
        job = super()._job(ask)
        job.sequence.stop_tokens = ()  # It writes as many tokens as its counterpart did.
        return job


def measure(model: TextModel, prompts: int, max_tokens: int, concurrent: int, on_progress: OnProgress) -> list[Any]:
    rows = []
    for row in _rows(model, prompts, max_tokens, concurrent):
        rows.append(row)
        on_progress("cases", len(rows), len(MODES) * len(CASES))
    return rows


def _rows(model: TextModel, prompts: int, max_tokens: int, concurrent: int) -> Iterator[dict[str, Any]]:
    rehearsal = Constrained("rehearsal", model, "auto")  # It finds the lengths, and leaves the others' caches empty.
    pairs = {mode: (Constrained(mode, model, mode), Free(mode, model, mode)) for mode in MODES}
    for case, (request, schema) in CASES.items():
        texts = [f"{n + 1}. {request} {CHAT[n % len(CHAT)]}" for n in range(prompts)]
        asks = [Ask(text, Settings(max_tokens=max_tokens)) for text in texts]
        rehearsal.hold_to(schema)
        contest([rehearsal], asks, prompts)
        lengths = [len(job.token_ids) for job in rehearsal.jobs]
        asks = [replace(ask, settings=Settings(max_tokens=n)) for ask, n in zip(asks, lengths, strict=True)]
        for mode, (constrained, free) in pairs.items():
            compile_s = constrained.hold_to(schema)
            held, plain = (row["tokens_per_second"] for row in contest([constrained, free], asks, concurrent))
            yield {
                "schema": case,
                "speculation": mode,
                "constrained": held,
                "free": plain,
                "ratio": held / plain,
                "tokens": sum(lengths),
                "fixed_tokens": sum(job.sequence.grammar_tokens for job in constrained.jobs),
                "compile_ms": 1e3 * compile_s,
            }
