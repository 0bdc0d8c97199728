"""The fleet benchmark's parts, and its plot."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import psutil

from vla_runtime.bench.fleet import modelled, operating, overhead
from vla_runtime.bench.fleet.chat import Kind, chat
from vla_runtime.bench.replay import Recording, gather, start_robots, wake
from vla_runtime.bench.served import served
from vla_runtime.common.clock import MILLISECOND_NS, VirtualClock
from vla_runtime.common.compatibility import Layout, check_robot
from vla_runtime.common.progress import OnProgress
from vla_runtime.common.workers import worker_pool
from vla_runtime.config import MAX_ROBOTS, EngineOptions
from vla_runtime.control.controller import Pacing
from vla_runtime.control.loop import ControlLoop
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import InputError
from vla_runtime.rollout.episodes import make_simulator
from vla_runtime.rollout.virtual_link import VirtualLink
from vla_runtime.text.model import DEFAULT_VISION_MODEL

OURS, BASELINE = "speculation and batching", "both off"
COUNTS = (2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 22, 24, 28, 32, 40, 48, 64)
GOOD, HOPELESS = 0.01, 0.2  # shares of ticks starved
ROBOTS_BESIDE_TEXT, ENDURING_ROBOTS, MODELLED_ROBOTS = 4, 8, 100
COST_MODELS = tuple(modelled.DeviceCosts(4, row_ms) for row_ms in (0.018, 0.022, 0.026, 0.03))
RECORDED_EPISODES, RECORDED_DELAY_NS = 6, 100 * MILLISECOND_NS


def measure(
    *,
    on_progress: OnProgress,
    parts: Sequence[str] = ("capacity", "text", "modelled", "overhead", "client"),
    env: str = "conveyor",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    robots: Sequence[int] | None = None,
    seconds: float = 15,
    minutes: float = 20,
    **engine_options: Any,
) -> dict[str, Any]:
    if not (0.1 <= seconds <= 3600 and 0 < minutes <= 10_000 and all(1 <= n <= MAX_ROBOTS for n in robots or ())):
        raise InputError(f"seconds must be from 0.1 to 3600, minutes up to 10000, and robots from 1 to {MAX_ROBOTS}.")
    options, figures = EngineOptions(**engine_options), dict[str, Any]()
    recording = record(PolicyRunner.load(options), env)
    serving = engine_options | {"policy": options.policy, "max_robots": MAX_ROBOTS}
    serving |= {"bind": "127.0.0.1:0", "http": "127.0.0.1:0"}
    if "capacity" in parts:
        figures |= _capacity(recording, serving, sorted(set(robots or COUNTS)), seconds, on_progress)
    texts: list[tuple[str, str, tuple[Kind, ...]]] = [
        ("text", model, ("chat", "long prompts", "16 sampled")),
        ("images", DEFAULT_VISION_MODEL, ("images",)),
    ]
    for part, ref, kinds in texts:
        if part in parts:
            rows = _beside_text(recording, serving | {"model": ref}, kinds, 2 * seconds)
            figures["beside_text"] = [*figures.get("beside_text", ()), *rows]
            on_progress(part, 1, 1)
    if "modelled" in parts:
        figures["modelled"] = _modelled(recording, options, seconds / 3, on_progress)
    if "overhead" in parts:
        figures["overhead"] = overhead.round_trips(seconds)
    if "client" in parts:
        figures["client"] = overhead.client_import()
    if "page" in parts or "swap" in parts:
        with (
            served(**serving, operator_key=operating.OPERATOR_KEY) as server,
            _robot_processes(operating.ROBOTS) as (pool, _),
        ):
            if "page" in parts:
                figures["page"] = operating.page_cost(pool, recording, server, seconds)
            if "swap" in parts:
                figures["swap"] = operating.swaps(pool, recording, server, options.policy, 4 * seconds)
    if "endurance" in parts:
        figures |= _endurance(recording, serving | {"model": model}, 60 * minutes, on_progress)
    return figures


def record(engine: PolicyRunner, env: str) -> Recording:
    simulator, clock, ticks = make_simulator(env, engine.spec), VirtualClock(), []
    check_robot(engine.spec, simulator.spec)
    simulator.reset(0)
    link = VirtualLink(engine, task := simulator.observe().task, clock, RECORDED_DELAY_NS, Layout.of(simulator.spec))
    for seed in range(RECORDED_EPISODES):
        simulator.reset(seed, task)
        loop = ControlLoop(simulator, link, clock, Pacing(expected_delay_ns=RECORDED_DELAY_NS), seed, 10**6 * seed)
        while simulator.outcome() is None:
            ticks.append(simulator.observe())
            loop.tick()
    return Recording(simulator.spec, task, ticks)


@contextmanager
def _robot_processes(count: int) -> Iterator[tuple[Executor, set[int]]]:
    """All are started before any is timed."""
    with worker_pool(count) as pool:
        pids: set[int] = set()
        while len(pids) < count:
            pids.update(pool.map(wake, [0.3] * count))
        yield pool, pids


def _capacity(
    recording: Recording, serving: dict[str, Any], counts: list[int], seconds: float, on_progress: OnProgress
) -> dict[str, Any]:
    """The two engines take turns, each until its robots starve hopelessly."""
    rows: list[dict[str, Any]] = []
    with served(**serving) as ours, served(**serving, speculation="off", max_batch=1) as baseline:
        going = {OURS: ours, BASELINE: baseline}
        for done, count in enumerate(counts, 1):
            if going:
                with _robot_processes(count) as (pool, _):
                    for mode, server in list(going.items()):
                        rows.append(
                            {"mode": mode, **gather(start_robots(pool, recording, server["bind"], count, seconds)[0])}
                        )
                        if rows[-1]["starved_tick_rate"] > HOPELESS:
                            del going[mode]
            on_progress("fleet sizes", done, len(counts))
    good = {
        mode: [row["robots"] for row in rows if row["mode"] == mode and row["starved_tick_rate"] < GOOD]
        for mode in (OURS, BASELINE)
    }
    # In doubt, against us: ours counts up to its first failure, and the baseline up to its last success.
    carried = {
        OURS: max(takewhile(good[OURS].__contains__, counts), default=0),
        BASELINE: max(good[BASELINE], default=0),
    }
    ratio = carried[OURS] / carried[BASELINE] if carried[BASELINE] else None
    return {"points": rows, "most_robots_under_1_percent": carried, "over_both_off": ratio}


def _beside_text(
    recording: Recording, serving: dict[str, Any], kinds: tuple[Kind, ...], seconds: float
) -> list[dict[str, Any]]:
    rows = []
    with served(**serving) as server, _robot_processes(ROBOTS_BESIDE_TEXT) as (pool, _):
        for kind in kinds:
            alone = chat(server, kind, 0, seconds / 3)
            robots, begin_at = start_robots(pool, recording, server["bind"], ROBOTS_BESIDE_TEXT, seconds)
            text = chat(server, kind, begin_at, seconds)
            rows.append({"text": kind, **gather(robots), **text})
            rows[-1] |= {f"{name}_alone": alone[name] for name in ("tokens_per_second", "first_text_s")}
    return rows


def _modelled(
    recording: Recording, options: EngineOptions, seconds: float, on_progress: OnProgress
) -> list[dict[str, Any]]:
    rows = []
    for done, costs in enumerate(COST_MODELS, 1):
        urgent, in_order = PolicyRunner.load(options), PolicyRunner.load(options)
        if urgent.tokens is None:
            raise InputError("The modelled fleet needs a policy with tokens. Leave it out of --parts.")
        in_order.weights = modelled.first_come_first_served  # type: ignore[method-assign]
        shares = [modelled.starved_share(one, recording, MODELLED_ROBOTS, costs, seconds) for one in (urgent, in_order)]
        rows.append(
            {"robots": MODELLED_ROBOTS, **vars(costs), "starved_by_urgency": shares[0], "starved_in_order": shares[1]}
        )
        on_progress("modelled fleets", done, len(COST_MODELS))
    return rows


def _endurance(
    recording: Recording, serving: dict[str, Any], seconds: float, on_progress: OnProgress
) -> dict[str, Any]:
    samples = []
    with served(**serving) as server, _robot_processes(ENDURING_ROBOTS) as (pool, pids), ThreadPoolExecutor(1) as user:
        robots, begin_at = start_robots(pool, recording, server["bind"], ENDURING_ROBOTS, seconds)
        text = user.submit(chat, server, "chat", begin_at, seconds)
        for done in range(1, 11):
            time.sleep(max(begin_at + seconds * done / 10 - time.monotonic(), 0))
            engine_mb, *robots_mb = (psutil.Process(pid).memory_info().rss / 1e6 for pid in (server["pid"], *pids))
            samples.append({"minutes": seconds * done / 600, "engine_mb": engine_mb, "robot_mb": max(robots_mb)})
            on_progress("endurance", done, 10)
        return {"memory": samples, "endurance": gather(robots) | text.result()}


def plot(figures: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    if "points" not in figures:
        return
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for mode in (OURS, BASELINE):
        points = [(row["robots"], 100 * row["starved_tick_rate"]) for row in figures["points"] if row["mode"] == mode]
        axes.plot(*zip(*points, strict=True), "-o", label=mode)
    axes.axhline(100 * GOOD, color="grey", linestyle=":", label="1%")
    axes.set(xlabel="Robots", ylabel="Starved ticks, %", xlim=0, title="One engine, with admission control off")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend()
    figure.savefig(path, dpi=100)
