"""A rollout's figures, as `report.json` holds them."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from vla_runtime.common.clock import MILLISECOND_NS
from vla_runtime.control.trace import Trace
from vla_runtime.rollout.episodes import Episode, Step
from vla_runtime.rollout.goals import PLANNER_FAILED
from vla_runtime.rollout.proportions import interval

FORMAT_VERSION = 1
UNJUDGED = "ended"  # the outcome in an environment that has no notion of success


def summarise(episodes: Sequence[Episode]) -> dict[str, Any]:
    """A figure that has no data behind it is None."""
    traces = [episode.trace for episode in episodes]
    requests = [request for trace in traces for request in trace.requests]
    whole = [request for request in requests if request.last_step_ns is not None]
    ticks = [tick for trace in traces for tick in trace.ticks]
    running = [tick for trace in traces for tick in trace.ticks[trace.first_chunk_tick :]]
    starved = sum(tick.request_id is None for tick in running) - sum(map(_ticks_without_task, episodes))
    faults = [request.fault for request in requests if request.fault is not None]
    rewards = [episode.rewards for episode in episodes if episode.rewards]
    is_idle = not running and any(map(_wanted_actions, episodes))
    return {
        "episodes": len(episodes),
        **success_figures([episode.outcome for episode in episodes]),
        "outcomes": dict(Counter(episode.outcome for episode in episodes)),
        "mean_return": _mean([sum(each) for each in rewards]),
        "mean_max_reward": _mean([max(each) for each in rewards]),
        "chunk_latency_ms": percentiles_ms(r.last_step_ns - r.observed_ns for r in whole if r.last_step_ns is not None),
        "first_step_latency_ms": percentiles_ms(
            r.first_step_ns - r.observed_ns for r in whole if r.first_step_ns is not None
        ),
        "tokens_per_pass": _share(sum(r.tokens for r in whole), sum(r.passes for r in whole if r.tokens)),
        "passes_per_chunk": _mean([r.passes for r in whole if r.passes]),
        "grammar_tokens": sum(r.grammar_tokens for r in whole),
        "ticks": len(ticks),
        "starved_ticks": starved,
        # A robot that never got an action was starved throughout.
        "starved_tick_rate": _share(starved, len(running)) if running else 1.0 if is_idle else None,
        "chunk_jump": _jumps(traces),
        "limited_ticks": sum(tick.limited for tick in ticks),
        "tick_lateness_ms": percentiles_ms(tick.lateness_ns for tick in ticks),
        "chunks": len(whole),
        "stale_chunks": sum(request.steps_in_time == 0 for request in whole),
        "faults": len(faults),
        "first_fault": faults[0] if faults else None,
        "failure": _planner_failure(episodes) or _failure(faults, has_whole_chunk=bool(whole), is_idle=is_idle),
        "fingerprints": list(dict.fromkeys(r.fingerprint for r in requests if r.fingerprint is not None)),
        "actions_sha256": hashlib.sha256(np.array([tick.command for tick in ticks], dtype="<f4").tobytes()).hexdigest(),
    }


def _failure(faults: Sequence[str], has_whole_chunk: bool, is_idle: bool) -> str | None:
    """A policy that misses its goal has still worked. This is for a run in which nothing did."""
    if faults and not has_whole_chunk:
        return f"Every chunk failed. The first: {faults[0]}"
    return "No action was played: no chunk came in time." if is_idle else None


def _planner_failure(episodes: Sequence[Episode]) -> str | None:
    if episodes and all(episode.outcome == PLANNER_FAILED for episode in episodes):
        return f"The planner failed in every episode. In the first: {episodes[0].steps[-1].decision.reason}"
    return None


def _wanted_actions(episode: Episode) -> bool:
    """One whose planner gave no task at all asked for none."""
    got_no_task = bool(episode.steps) and not episode.task
    return bool(episode.trace.ticks) and not got_no_task


def _ticks_without_task(episode: Episode) -> int:
    """Those after its first action. A robot that holds for want of a task is not starved."""
    first_tick = episode.trace.first_chunk_tick
    return sum(tick >= first_tick for tick in episode.taskless_ticks)


def describe(episode: Episode) -> dict[str, Any]:
    figures = summarise([episode])
    kept = ("ticks", "starved_ticks", "faults", "tokens_per_pass", "fingerprints", "actions_sha256")
    told = {"seed": episode.seed, "task": episode.task, "outcome": episode.outcome, "return": figures["mean_return"]}
    if episode.steps:
        told["decisions"] = [_described(step) for step in episode.steps]
    if subtasks := [request.subtask for request in episode.trace.requests if request.subtask is not None]:
        told["subtasks"] = [subtask for subtask, _ in groupby(subtasks)]
    return told | {key: figures[key] for key in kept}


def _described(step: Step) -> dict[str, Any]:
    return {"tick": step.tick} | asdict(step.decision) | {"done": list(step.decision.done)}


def success_figures(outcomes: Sequence[str]) -> dict[str, Any]:
    """Some environments speak of success only when it comes, so one judged episode makes the unjudged ones failures."""
    if all(outcome == UNJUDGED for outcome in outcomes):
        return {"success_rate": None, "success_interval": None}
    successes, count = outcomes.count("success"), len(outcomes)
    return {"success_rate": successes / count, "success_interval": list(interval(successes, count))}


def headlines(report: Mapping[str, Any]) -> dict[str, str]:
    """The main figures for people, without those that the report lacks."""
    success, jump = "not judged by this environment", report.get("chunk_jump") or {}
    if report["success_rate"] is not None:
        success = "{:.0%} (95%: {:.0%} to {:.0%})".format(report["success_rate"], *report["success_interval"])
    lines = {
        "success": success,
        "outcomes": ", ".join(f"{count} {name}" for name, count in report["outcomes"].items()),
        "return": _filled("{:.4g}, best step {:.3g}", report.get("mean_return"), report.get("mean_max_reward")),
        "chunk latency": milliseconds(report["chunk_latency_ms"]),
        "first step": milliseconds(report["first_step_latency_ms"]),
        "tokens per pass": _filled("{:.1f}", report["tokens_per_pass"]),
        "passes per chunk": _filled("{:.1f}", None if report["tokens_per_pass"] else report.get("passes_per_chunk")),
        "starved ticks": _filled("{:.1%}", report["starved_tick_rate"]),
        "jump at joins": _filled("{:.3g}", jump.get("at_joins"))
        + _filled(" ({:.2f}x that within chunks)", jump.get("ratio")),
        "faults": str(report["faults"] or ""),
    }
    return {name: text for name, text in lines.items() if text}


def milliseconds(percentiles: Mapping[str, float | None]) -> str:
    return ", ".join(f"{rank} {value:.1f} ms" for rank, value in percentiles.items() if value is not None)


def percentiles_ms(durations_ns: Iterable[int]) -> dict[str, float | None]:
    values = np.array(list(durations_ns)) / MILLISECOND_NS
    return {f"p{rank}": round(float(np.percentile(values, rank)), 3) if len(values) else None for rank in (50, 99)}


def _jumps(traces: Sequence[Trace]) -> dict[str, Any]:
    """The distance from each action to the next, where the chunk changes and where not. Holds are passed over."""
    joins: list[float] = []
    within: list[float] = []
    for trace in traces:
        for earlier, later in pairwise(tick for tick in trace.ticks if tick.request_id is not None):
            sizes = within if earlier.request_id == later.request_id else joins
            sizes.append(math.dist(earlier.command, later.command))
    at_joins, within_chunks = _mean(joins), _mean(within)
    return {
        "joins": len(joins),
        "at_joins": at_joins,
        "largest_at_joins": max(joins, default=None),
        "within_chunks": within_chunks,
        "ratio": at_joins / within_chunks if at_joins is not None and within_chunks else None,
    }


def _mean(values: Sequence[float]) -> float | None:
    """JSON has no NaN, which an environment's rewards may."""
    return mean if values and math.isfinite(mean := sum(values) / len(values)) else None


def _filled(form: str, *values: float | None) -> str:
    return "" if None in values else form.format(*values)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None
