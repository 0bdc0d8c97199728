"""Whole-chunk latency at each depth on the same requests, exactness in closed loop, and a run on the wall clock."""

import random
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch

from vla_runtime.bench import generate_peer, host_time
from vla_runtime.common.clock import MILLISECOND_NS, VirtualClock
from vla_runtime.common.compatibility import Layout, check_robot
from vla_runtime.common.progress import OnProgress
from vla_runtime.config import EngineOptions, resolve_depth
from vla_runtime.contracts import ChunkRequest, Simulator, TokenPolicy
from vla_runtime.control.controller import Pacing
from vla_runtime.engine.loading import load_placed_policy
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import InputError
from vla_runtime.rollout.episodes import make_simulator, play
from vla_runtime.rollout.report import describe, percentiles_ms
from vla_runtime.rollout.run import run_rollout
from vla_runtime.rollout.virtual_link import VirtualLink

DELAYS_MS = (33, 200)  # an engine on the same machine, and one over a slow link: prefixes of 1 and 6 steps at 30 Hz
FLEET_SIZES = (1, 16)
WALL_FIGURES = ("episodes", "success_rate", "ticks", "starved_ticks", "tick_lateness_ms", "chunk_latency_ms")


class RecordingLink(VirtualLink):
    requests: list[ChunkRequest]

    def submit(self, request: ChunkRequest) -> None:
        self.requests.append(request)
        super().submit(request)


def measure(
    *,
    on_progress: OnProgress,
    env: str = "conveyor",
    episodes: int = 20,
    depths: tuple[int, ...] = (4, 8, 12, 24, 48),
    **engine_options: Any,
) -> dict[str, Any]:
    torch.set_num_threads(max(1, torch.get_num_threads() - 1))  # as beside a control loop
    tried = [*map(resolve_depth, sorted({0, *depths})), None]
    engine = PolicyRunner.load(EngineOptions(**engine_options))
    simulator = make_simulator(env, engine.spec)
    check_robot(engine.spec, simulator.spec)
    if not isinstance(engine.policy, TokenPolicy):
        raise InputError("This policy has no tokens, so there is no speculation to measure.")
    timed = PolicyRunner.load(EngineOptions(**engine_options))  # the virtual clock gives the other a fixed cost table
    stock = cast(TokenPolicy, load_placed_policy(EngineOptions(**engine_options)))
    headless = None
    if engine_options.get("draft") is not None:
        headless = PolicyRunner.load(replace(EngineOptions(**engine_options), draft=None))
    latency = []
    exactness = []
    steps = []
    for delay_ms in DELAYS_MS:
        requests, plain = _closed_loop(engine, simulator, 0, delay_ms, episodes)
        _, speculated = _closed_loop(engine, simulator, None, delay_ms, episodes)
        same = sum(a == b for a, b in zip(plain, speculated, strict=True))
        asked = len(requests)
        requests = _answerable(engine, Layout.of(simulator.spec), requests)
        faults = asked - len(requests)
        exactness.append({"delay_ms": delay_ms, "episodes": episodes, "identical_to_plain": same, "faults": faults})
        contenders = {"auto" if depth is None else depth: (timed, depth) for depth in tried}
        if headless is not None:  # The plain pass that the others are compared with then keeps no states for a head.
            contenders |= {0: (headless, 0), "auto, no head": (headless, None)}
        rows = _replay(contenders, stock, Layout.of(simulator.spec), requests, f"{delay_ms} ms", on_progress)
        latency += [{"delay_ms": delay_ms, **row} for row in rows]
        if delay_ms == DELAYS_MS[0]:
            steps = [host_time.measure(timed, Layout.of(simulator.spec), requests, count) for count in FLEET_SIZES]
    with tempfile.TemporaryDirectory() as out:
        wall = run_rollout(env=env, episodes=episodes, pictures=False, out=out, **engine_options)
    with tempfile.TemporaryDirectory() as out:
        plain_options: dict[str, Any] = engine_options | {"speculation": "off"}
        plain_wall = run_rollout(env=env, episodes=episodes, pictures=False, out=out, **plain_options)
    return {
        "engine": engine.path,
        "threads": torch.get_num_threads(),
        "latency": latency,
        "exactness": exactness,
        "steps": steps,
        "wall_clock": {name: wall[name] for name in (*WALL_FIGURES, "first_step_latency_ms", "tokens_per_pass")},
        "wall_clock_off": {name: plain_wall[name] for name in WALL_FIGURES},
    }


def _closed_loop(
    engine: PolicyRunner, simulator: Simulator, depth: int | None, delay_ms: int, episodes: int
) -> tuple[list[ChunkRequest], list[str]]:
    """The requests that the loop made, and a hash of each episode's executed actions."""
    clock, pacing = VirtualClock(), Pacing(expected_delay_ns=delay_ms * MILLISECOND_NS)
    simulator.reset(0)
    link = RecordingLink(engine, simulator.observe().task, clock, pacing.expected_delay_ns, Layout.of(simulator.spec))
    link.requests, link.session.depth = [], depth
    hashes = [describe(episode)["actions_sha256"] for episode in play(simulator, link, clock, pacing, range(episodes))]
    return link.requests, hashes


def _answerable(engine: PolicyRunner, robot: Layout, requests: list[ChunkRequest]) -> list[ChunkRequest]:
    """A policy that writes FAST codes now and then spells no chunk, even in plain decoding. Those are not timed."""
    session = engine.open_session(requests[0].observation.task, robot)
    session.depth = 0
    faults = [engine.run(session, request)[-1].fault for request in requests]
    if all(faults):
        raise InputError(f"The policy's chunks all failed: {faults[0]}")
    return [request for request, fault in zip(requests, faults, strict=True) if fault is None]


def _replay(
    contenders: dict[int | str, tuple[PolicyRunner, int | None]],
    stock: TokenPolicy,
    robot: Layout,
    requests: list[ChunkRequest],
    stage: str,
    on_progress: OnProgress,
) -> list[dict[str, Any]]:
    """Each request is timed at every depth in turn, so that the machine's noise falls on all alike."""
    depths = list(contenders)
    task = requests[0].observation.task
    sessions = {depth: engine.open_session(task, robot) for depth, (engine, _) in contenders.items()}
    times_ns, tokens, passes = defaultdict(list), dict.fromkeys(depths, 0), dict.fromkeys(depths, 0)
    compared, stock_ns, same = generate_peer.can_generate(stock, requests[0]), list[int](), 0
    if compared:
        generate_peer.generate(stock, requests[0])  # to warm it up
    for index, request in enumerate(requests):
        # The order is shuffled, since a contender that follows its own engine finds the weights in the cache.
        for depth in random.Random(index).sample(depths, len(depths)):
            engine, sessions[depth].depth = contenders[depth]
            started_ns = time.perf_counter_ns()
            *_, last = pieces = engine.run(sessions[depth], request)
            times_ns[depth].append(time.perf_counter_ns() - started_ns)
            if last.fault is not None:
                raise InputError(f"The policy's chunk failed: {last.fault}")
            tokens[depth] += last.tokens
            passes[depth] += last.passes
        if compared:
            started_ns = time.perf_counter_ns()
            actions = generate_peer.generate(stock, request)[len(request.prefix) :]
            stock_ns.append(time.perf_counter_ns() - started_ns)
            same += np.array_equal(actions, np.concatenate([piece.actions for piece in pieces]))
        on_progress(f"chunks at {stage}", index + 1, len(requests))
    return [
        {
            "depth": depth,
            "chunks": len(requests),
            "tokens_per_pass": tokens[depth] / passes[depth],
            **{f"{rank}_ms": value for rank, value in percentiles_ms(times_ns[depth]).items()},
            "speed_up": sum(times_ns[0]) / sum(times_ns[depth]),
            "over_transformers": sum(stock_ns) / sum(times_ns[depth]) if compared else None,
            "chunks_equal_to_transformers": same if compared else None,
        }
        for depth in depths
    ]
