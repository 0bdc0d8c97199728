"""What the engine adds to a policy without tokens: one robot against a direct call, and several in one batch."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np
import torch

from vla_runtime.backends.choose import resolve_placement
from vla_runtime.common import checkpoints
from vla_runtime.common.compatibility import with_stand_ins
from vla_runtime.common.progress import OnProgress
from vla_runtime.config import MAX_ROBOTS, EngineOptions
from vla_runtime.contracts import ActionChunk, ChunkRequest, Observation, PolicySpec
from vla_runtime.engine.policy import PolicyRunner, Session
from vla_runtime.engine.warm_up import TASK
from vla_runtime.errors import InputError

WARM_ROUNDS = 2
MAX_ROUNDS = 100_000


def measure(*, on_progress: OnProgress, robots: int = 8, rounds: int = 50, **engine_options: Any) -> dict[str, Any]:
    """Each ratio is the median over rounds that time both sides in turn, from the same uint8 frames."""
    if not (0 < robots <= MAX_ROBOTS and 0 < rounds <= MAX_ROUNDS):
        raise InputError(f"Give 1 to {MAX_ROBOTS} robots and 1 to {MAX_ROUNDS} rounds, not {robots} and {rounds}.")
    options = EngineOptions(**engine_options, max_batch=robots)
    engine = PolicyRunner.load(options)
    call_directly = _direct_call(options)
    spec, random = with_stand_ins(engine.spec), np.random.default_rng(0)
    sessions = [engine.open_session(TASK) for _ in range(robots)]

    def directly(requests: list[ChunkRequest]) -> None:
        for request in requests:
            call_directly([request])

    def served(requests: list[ChunkRequest]) -> None:
        serve(engine, sessions, requests)

    rows = []
    for count in sorted({1, robots}):
        pairs_ns = []
        for index in range(WARM_ROUNDS + rounds):
            requests = [random_request(spec, random, index) for _ in range(count)]
            order = (directly, served) if index % 2 else (served, directly)  # the second finds warmer caches
            took_ns = {side: _timed_ns(side, requests) for side in order}
            pairs_ns.append((took_ns[directly], took_ns[served]))
            on_progress(f"{count} at once", index + 1, WARM_ROUNDS + rounds)
        direct_ns, engine_ns = np.array(pairs_ns[WARM_ROUNDS:]).T
        low, ratio, high = np.percentile(engine_ns / direct_ns, (25, 50, 75)).tolist()
        times = {"direct_ms": float(median(direct_ns)) / 1e6, "engine_ms": float(median(engine_ns)) / 1e6}
        rows.append({"robots": count, **times, "ratio": ratio, "ratio_p25": low, "ratio_p75": high})
    return {"engine": engine.path, "threads": torch.get_num_threads(), "rounds": rounds, "calls": rows}


def serve(engine: PolicyRunner, sessions: list[Session], requests: list[ChunkRequest]) -> list[ActionChunk]:
    """The first sessions ask together, one request each."""
    for session, request in zip(sessions, requests, strict=False):
        engine.submit(session, request)
    chunks = []
    while engine.busy:
        for _, chunk in engine.step():
            if chunk.fault is not None:
                raise InputError(f"The policy's chunk failed: {chunk.fault}")
            chunks.append(chunk)
    return chunks


def _direct_call(options: EngineOptions) -> Any:
    if checkpoints.is_checkpoint(options.policy):
        folder = checkpoints.locate(options.policy).folder
        if load := getattr(checkpoints.family_of(folder), "direct_call", None):
            device, dtype = resolve_placement(options)
            return load(folder, str(device), dtype, **options.policy_options)
    raise InputError("This policy has no direct call to compare with. Name an ACT, Diffusion or flow checkpoint.")


def _timed_ns(side: Callable[[list[ChunkRequest]], None], requests: list[ChunkRequest]) -> int:
    began_ns = time.perf_counter_ns()
    side(requests)  # both sides end with the chunk on the CPU, so a GPU has finished
    return time.perf_counter_ns() - began_ns


def random_request(spec: PolicySpec, random: np.random.Generator, index: int) -> ChunkRequest:
    images = {name: random.integers(0, 256, (*shape, 3), np.uint8) for name, shape in spec.cameras.items()}
    state = random.standard_normal(len(spec.state_names), np.float32)
    observation = Observation(images=images, state=state, task=TASK)
    return ChunkRequest(
        request_id=index,
        episode=0,
        tick=index * spec.replan_steps,
        observation=observation,
        prefix=np.empty((0, len(spec.action_names))),
        history=(observation,) * spec.history_ticks,
    )
