"""What a step costs the host, outside the model's passes, while a number of robots all keep asking."""

import time
from itertools import cycle
from typing import Any

from vla_runtime.common.collector import frozen_heap
from vla_runtime.common.compatibility import Layout
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.errors import InputError


def measure(engine: PolicyRunner, robot: Layout, requests: list[ChunkRequest], robots: int) -> dict[str, Any]:
    """Each robot gets as many chunks as there are requests. The items that start chunks are the vision passes."""
    assert engine.tokens is not None
    tokens = engine.tokens
    sessions = [engine.open_session(requests[0].observation.task, robot) for _ in range(robots)]
    upcoming = cycle(requests)
    rounds_before = tokens.rounds
    model_before_s = tokens.model.busy_s
    chunks = 0
    vision_s = 0.0
    with frozen_heap():
        started = time.perf_counter()
        for session in sessions:
            engine.submit(session, next(upcoming))
        while chunks < robots * len(requests):
            rounds = tokens.rounds
            item_started = time.perf_counter()
            news = engine.step()
            if tokens.rounds == rounds:
                vision_s += time.perf_counter() - item_started
            for session, chunk in news:
                if chunk.fault is not None:
                    raise InputError(f"The policy's chunk failed: {chunk.fault}")
                if chunk.final:
                    chunks += 1
                    engine.submit(session, next(upcoming))
        total_s = time.perf_counter() - started
    for session in sessions:
        engine.cancel(session)
    steps = tokens.rounds - rounds_before
    model_s = tokens.model.busy_s - model_before_s
    return {
        "robots": robots,
        "chunks_per_second": chunks / total_s,
        "host_ms_per_step": 1e3 * (total_s - vision_s - model_s) / steps,
        "model_ms_per_step": 1e3 * model_s / steps,
        "start_ms_per_chunk": 1e3 * vision_s / chunks,
    }
