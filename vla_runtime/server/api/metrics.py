"""The figures behind /metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vla_runtime.backends.batch import BLOCK_TOKENS
from vla_runtime.speculation.stats import Stats
from vla_runtime.text.runner import TextRunner

# Name: what it says, then its labels after `model`. One that ends in _total is a counter, and the others are gauges.
FIGURES = {
    "requests_running": ("Choices that hold KV cache",),
    "requests_waiting": ("Choices that wait for a place, for memory or for their images",),
    "requests_finished_total": ("Choices that have ended", "reason"),
    "prompt_tokens_total": ("Tokens in prompts",),
    "reused_tokens_total": ("Tokens of prompts that the cache already held",),
    "generated_tokens_total": ("Tokens that the model chose",),
    "preemptions_total": ("Times that a choice gave up its cache, to be recomputed",),
    "kv_cache_used_tokens": ("Room in the KV cache that unfinished choices hold",),
    "kv_cache_budget_tokens": ("The most that the KV cache may grow to",),
    "steps_total": ("Passes of the model, by what bound them", "bound"),
    "depth_chosen_total": ("Times that a sequence went into a pass with a draft this long", "depth"),
    "drafted_tokens_total": ("Drafted tokens that were verified", "drafter", "position"),
    "accepted_tokens_total": ("Drafted tokens that were accepted", "drafter", "position"),
    "wasted_tokens_total": ("Drafted tokens that were verified and not accepted", "drafter"),
}
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The engine's thread takes one after each round, so it only copies. The reader works the figures out."""

    rounds: int
    stats: Stats
    finished: dict[str, int]
    running: int
    waiting: int
    used_blocks: int
    limit_blocks: int

    @classmethod
    def of(cls, runner: TextRunner, finished: Counter[str]) -> "Snapshot":
        tokens = runner.tokens
        running = sum(bool(sequence.table.blocks) and not sequence.finish_reason for sequence in tokens.sequences)
        return cls(
            rounds=tokens.rounds,
            stats=tokens.stats.copy(),
            finished=dict(finished),
            running=running,
            waiting=len(runner.jobs) - running,
            used_blocks=tokens.model.pool.used_blocks,
            limit_blocks=tokens.model.pool.limit_blocks,
        )

    def figures(self) -> dict[str, Any]:
        """For each figure a number, or numbers by their labels."""
        stats = self.stats
        drafted = stats.drafted
        accepted = stats.accepted
        return {
            "requests_running": self.running,
            "requests_waiting": self.waiting,
            "requests_finished_total": self.finished,
            "prompt_tokens_total": stats.prompt_tokens,
            "reused_tokens_total": stats.reused_tokens,
            "generated_tokens_total": stats.tokens,
            "preemptions_total": stats.preemptions,
            "kv_cache_used_tokens": self.used_blocks * BLOCK_TOKENS,
            "kv_cache_budget_tokens": self.limit_blocks * BLOCK_TOKENS,
            "steps_total": {bound: stats.steps[bound] for bound in ("memory", "compute")},
            "depth_chosen_total": dict(stats.depths),
            "drafted_tokens_total": {(name, at): n for name in drafted for at, n in drafted[name].items()},
            "accepted_tokens_total": {(name, at): n for name in accepted for at, n in accepted[name].items()},
            "wasted_tokens_total": {name: drafted[name].total() - accepted[name].total() for name in drafted},
        }


class Metrics(Collector):
    def __init__(self, snapshots: Callable[[], Mapping[str, Snapshot]]) -> None:
        self._snapshots, self.registry = snapshots, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.first_text_s, self.request_s = (
            Histogram(f"vla_{name}_seconds", meaning, ["model"], buckets=SECONDS, registry=self.registry)
            for name, meaning in (("first_text", "Until a request's first text"), ("request", "Until its last"))
        )

    def collect(self) -> Iterator[Metric]:
        snapshots = {model: snapshot.figures() for model, snapshot in self._snapshots().items()}
        for name, (meaning, *labels) in FIGURES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"vla_{name}", meaning, labels=["model", *labels])
            for model, figures in snapshots.items():
                for key, value in (figures[name] if labels else {(): figures[name]}).items():
                    family.add_metric([model, *map(str, key if isinstance(key, tuple) else (key,))], value)
            yield family
