"""A rollout's figures, as `report.json` holds them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vla_runtime.control.clock import MILLISECOND_NS
from vla_runtime.rollout.episodes import Episode

FORMAT_VERSION = 1


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """A figure that has no data behind it is None."""
    traces = [episode.trace for episode in episodes]
    requests = [request for trace in traces for request in trace.requests]
    whole = [request for request in requests if request.last_step_ns is not None]
    ticks = [tick for trace in traces for tick in trace.ticks]
    running = [tick for trace in traces for tick in trace.ticks[trace.first_chunk_tick :]]
    starved = sum(tick.request_id is None for tick in running)
    faults = [request.fault for request in requests if request.fault is not None]
    return {
        "episodes": len(episodes),
        "success_rate": _share(sum(episode.outcome == "success" for episode in episodes), len(episodes)),
        "outcomes": dict(Counter(episode.outcome for episode in episodes)),
        "chunk_latency_ms": percentiles_ms(r.last_step_ns - r.observed_ns for r in whole if r.last_step_ns is not None),
        "first_step_latency_ms": percentiles_ms(
            r.first_step_ns - r.observed_ns for r in whole if r.first_step_ns is not None
        ),
        "tokens_per_pass": _share(sum(r.tokens for r in whole), sum(r.passes for r in whole)),
        "grammar_tokens": sum(r.grammar_tokens for r in whole),
        "ticks": len(ticks),
        "starved_ticks": starved,
        # A robot that never got an action was starved throughout.
        "starved_tick_rate": _share(starved, len(running)) if running else _share(len(ticks), len(ticks)),
        "limited_ticks": sum(tick.limited for tick in ticks),
        "tick_lateness_ms": percentiles_ms(tick.lateness_ns for tick in ticks),
        "chunks": len(whole),
        "stale_chunks": sum(request.steps_in_time == 0 for request in whole),
        "faults": len(faults),
        "first_fault": faults[0] if faults else None,
        "actions_sha256": hashlib.sha256(np.array([tick.command for tick in ticks], dtype="<f4").tobytes()).hexdigest(),
    }


def describe(episode: Episode) -> dict[str, Any]:
    figures = summarise([episode])
    kept = ("ticks", "starved_ticks", "faults", "tokens_per_pass", "actions_sha256")
    return {"seed": episode.seed, "task": episode.task, "outcome": episode.outcome} | {
        key: figures[key] for key in kept
    }


def percentiles_ms(durations_ns: Iterable[int]) -> dict[str, float | None]:
    values = np.array(list(durations_ns)) / MILLISECOND_NS
    return {f"p{rank}": round(float(np.percentile(values, rank)), 3) if len(values) else None for rank in (50, 99)}


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
