"""The figures behind /metrics."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from vla_runtime.decode.blocks import BLOCK_TOKENS
from vla_runtime.text.engine import TextEngine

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


def snapshot(engine: TextEngine, finished: Counter[str]) -> dict[str, Any]:
    """For each figure a number, or numbers by their labels."""
    stats, pool = engine.decoder.stats, engine.decoder.pool
    running = sum(bool(sequence.table.blocks) for sequence in engine.decoder.sequences)
    return {
        "requests_running": running,
        "requests_waiting": len(engine.jobs) - running,
        "requests_finished_total": dict(finished),
        "prompt_tokens_total": stats.prompt_tokens,
        "reused_tokens_total": stats.reused_tokens,
        "generated_tokens_total": stats.tokens,
        "preemptions_total": stats.preemptions,
        "kv_cache_used_tokens": pool.used_blocks * BLOCK_TOKENS,
        "kv_cache_budget_tokens": pool.limit_blocks * BLOCK_TOKENS,
        "steps_total": {bound: stats.steps[bound] for bound in ("memory", "compute")},
        "depth_chosen_total": dict(stats.depths),
        "drafted_tokens_total": {(name, at): n for name, own in stats.drafted.items() for at, n in own.items()},
        "accepted_tokens_total": {(name, at): n for name, own in stats.accepted.items() for at, n in own.items()},
        "wasted_tokens_total": {
            name: own.total() - stats.accepted[name].total() for name, own in stats.drafted.items()
        },
    }


class Metrics(Collector):
    def __init__(self, snapshots: Callable[[], Mapping[str, dict[str, Any]]]) -> None:
        self._snapshots, self.registry = snapshots, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.first_text_s, self.request_s = (
            Histogram(f"vla_{name}_seconds", meaning, ["model"], buckets=SECONDS, registry=self.registry)
            for name, meaning in (("first_text", "Until a request's first text"), ("request", "Until its last"))
        )

    def collect(self) -> Iterator[Metric]:
        snapshots = self._snapshots()
        for name, (meaning, *labels) in FIGURES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"vla_{name}", meaning, labels=["model", *labels])
            for model, figures in snapshots.items():
                for key, value in (figures[name] if labels else {(): figures[name]}).items():
                    family.add_metric([model, *map(str, key if isinstance(key, tuple) else (key,))], value)
            yield family
