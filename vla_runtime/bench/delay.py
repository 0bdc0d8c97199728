"""Success against delay for each way of executing chunks, on the virtual clock."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from vla_runtime.common.clock import MILLISECOND_NS, VirtualClock
from vla_runtime.common.compatibility import Layout, check_robot
from vla_runtime.common.progress import OnProgress
from vla_runtime.common.workers import worker_pool
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import ChunkRequest, Observation, Simulator
from vla_runtime.control.controller import Pacing
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import InputError
from vla_runtime.rollout.episodes import Episode, make_simulator, play
from vla_runtime.rollout.report import summarise
from vla_runtime.rollout.run import MAX_LATENCY_MS
from vla_runtime.rollout.virtual_link import VirtualLink

MODES = {"async with prefix": Pacing(), "async": Pacing(prefix=False), "sync": Pacing(execution="sync")}
SPOILT_INPUTS = ("image blanked", "instruction swapped")
FIRST_SEED = 10_000
SEEDS_PER_TASK = 25


@dataclass(frozen=True)
class Point:
    mode: str
    delay_ms: int
    spoilt: str | None = None


class SpoilingLink(VirtualLink):
    """Changes what the policy is shown, while the simulator still judges the true task."""

    spoilt: str | None = None
    other_task = ""

    def submit(self, request: ChunkRequest) -> None:
        history = tuple(map(self._shown, request.history))
        super().submit(replace(request, observation=self._shown(request.observation), history=history))

    def _shown(self, seen: Observation) -> Observation:
        if self.spoilt == "image blanked":
            return replace(seen, images={name: np.zeros_like(image) for name, image in seen.images.items()})
        return replace(seen, task=self.other_task) if self.spoilt == "instruction swapped" else seen


def measure(
    *,
    on_progress: OnProgress,
    env: str = "conveyor",
    episodes: int = 200,
    delays_ms: tuple[int, ...] = (0, 100, 200, 300, 400),
    **engine_options: Any,
) -> dict[str, Any]:
    if not all(0 <= delay <= MAX_LATENCY_MS for delay in delays_ms):
        raise InputError(f"delays-ms must be from 0 to {MAX_LATENCY_MS}.")
    points = [Point(mode, delay) for mode in MODES for delay in sorted(set(delays_ms))]
    points += [Point("async with prefix", 0, spoilt) for spoilt in SPOILT_INPUTS]
    seeds = range(FIRST_SEED, FIRST_SEED + episodes)
    tasks = [(point, seeds[i : i + SEEDS_PER_TASK]) for point in points for i in range(0, episodes, SEEDS_PER_TASK)]
    totals: dict[Point, Counter[str]] = {point: Counter() for point in points}
    with worker_pool() as pool:
        results = pool.map(partial(_play, EngineOptions(**engine_options), env), tasks)
        for done, ((point, _), counts) in enumerate(zip(tasks, results, strict=True), 1):
            totals[point].update(counts)
            on_progress("episode groups", done, len(tasks))
    rates = {point: counts["successes"] / episodes for point, counts in totals.items()}
    return {
        "seeds": f"{seeds[0]} to {seeds[-1]}",
        "points": [
            {
                "mode": point.mode,
                "delay_ms": point.delay_ms,
                "success_rate": rates[point],
                "starved_tick_rate": counts["starved"] / max(counts["running"], 1),
                "limited_tick_rate": counts["limited"] / max(counts["running"], 1),
            }
            for point, counts in totals.items()
            if point.spoilt is None
        ],
        "spoilt_inputs": [{"input": point.spoilt, "success_rate": rates[point]} for point in points if point.spoilt],
    }


@cache
def _of_this_worker(options: EngineOptions, env: str) -> tuple[PolicyRunner, Simulator]:
    engine = PolicyRunner.load(options)
    simulator = make_simulator(env, engine.spec)
    check_robot(engine.spec, simulator.spec)
    return engine, simulator


def _play(options: EngineOptions, env: str, task: tuple[Point, range]) -> dict[str, int]:
    torch.set_num_threads(1)
    point, seeds = task
    (engine, simulator), clock = _of_this_worker(options, env), VirtualClock()
    pacing = replace(MODES[point.mode], expected_delay_ns=point.delay_ms * MILLISECOND_NS)
    played: list[Episode] = []
    for seed in seeds:
        simulator.reset(seed + FIRST_SEED)  # the swapped instruction is another episode's
        link = SpoilingLink(
            engine, simulator.observe().task, clock, pacing.expected_delay_ns, Layout.of(simulator.spec)
        )
        link.spoilt, link.other_task = point.spoilt, simulator.observe().task
        played += play(simulator, link, clock, pacing, [seed])
    figures = summarise(played)
    return {
        "successes": figures["outcomes"].get("success", 0),
        "starved": figures["starved_ticks"],
        "limited": figures["limited_ticks"],
        "running": sum(len(episode.trace.ticks) - episode.trace.first_chunk_tick for episode in played),
    }


def plot(figures: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(6.5, 3.6), layout="constrained")
    axes = figure.subplots()
    for mode, style in zip(MODES, ("o-", "s--", "^:"), strict=True):
        points = [point for point in figures["points"] if point["mode"] == mode]
        axes.plot([p["delay_ms"] for p in points], [100 * p["success_rate"] for p in points], style, label=mode)
    axes.set(xlabel="delay (ms)", ylabel="success (%)", ylim=(-3, 103), title=f"Seeds {figures['seeds']}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)
