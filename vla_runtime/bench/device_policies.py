"""Times LeRobot's five common policies on random weights, from request to reply, beside LeRobot's own call.

Each contender has a process to itself, one after another, since three copies of pi0.5 do not fit most GPUs.

`ms` runs from the requests to the last reply, and `plain_ms` is the same with speculation off. `host_ms` leaves out the
graphs' replays, and `waits` counts the waits for the device. `lerobot_ms` and `compiled_ms` are LeRobot's own batched
call, and `speed_up` is the first over ours. pi0 and pi0.5 need over 23 GB here, and have run only with --shape tiny.
"""

import logging
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from vla_runtime.backends.choose import resolve_placement
from vla_runtime.backends.cuda import backend as cuda_backend
from vla_runtime.bench.calls import random_request, serve
from vla_runtime.bench.device_counts import CountingDevice
from vla_runtime.common.checkpoints import FAMILIES
from vla_runtime.common.compatibility import with_stand_ins
from vla_runtime.common.overrides import overridden
from vla_runtime.common.progress import OnProgress
from vla_runtime.common.workers import worker_pool
from vla_runtime.config import EngineOptions, Placement
from vla_runtime.contracts import ChunkRequest, PolicySpec
from vla_runtime.engine.loading import load_placed_policy
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.engine.warm_up import TASK
from vla_runtime.errors import named

POLICIES = ("act", "diffusion", "smolvla", "pi0", "pi05")
ROBOTS = (1, 8, 32)
WARM_ROUNDS = 3  # torch.compile compiles in its first call, and records its graphs in the next two.
ROUNDS = 20
PATIENCE_S = 10.0  # No further round begins after this long, so a slow contender gets fewer.
MEGABYTE = 2**20

Row = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Trial:
    kind: str
    tiny: bool
    folder: Path
    placement: Placement
    robots: Sequence[int]

    @property
    def family(self) -> Any:
        return entry_points(group=FAMILIES)["lerobot"].load()

    def sample(self) -> Any:
        return self.family.sample(self.kind, self.tiny)

    def requests(self, spec: PolicySpec, count: int) -> list[ChunkRequest]:
        random = np.random.default_rng(0)
        return [random_request(self.framed(spec), random, 0) for _ in range(count)]

    def framed(self, spec: PolicySpec) -> PolicySpec:
        return replace(with_stand_ins(spec), cameras=dict.fromkeys(spec.cameras, self.sample().frame))


def measure(
    kinds: Sequence[str],
    robots: Sequence[int],
    tiny: bool,
    compiles: bool,
    placement: Placement,
    on_progress: OnProgress,
) -> dict[str, list[Row]]:
    chunks = []
    loading = []
    for done, kind in enumerate(kinds, 1):
        with TemporaryDirectory() as folder:
            trial = Trial(kind=kind, tiny=tiny, folder=Path(folder), placement=placement, robots=robots)
            in_own_process(save, trial)
            load, rows = in_own_process(time_engine, trial)
            plain_ms = in_own_process(time_lerobot, trial, False)
            compiled_ms = in_own_process(time_lerobot, trial, True) if compiles else {}
        loading.append({"policy": kind} | load)
        for count, row in rows.items():
            theirs = {"lerobot_ms": plain_ms.get(count), "compiled_ms": compiled_ms.get(count)}
            speed_up = plain_ms[count] / row["ms"] if count in plain_ms else None
            chunks.append({"policy": kind, "robots": count} | row | theirs | {"speed_up": speed_up})
        on_progress("policies", done, len(kinds))
    return {"policy_chunks": chunks, "policy_loading": loading}


def in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    with worker_pool(1) as pool:
        return pool.submit(function, *arguments).result()


def save(trial: Trial) -> None:
    sample = trial.sample()
    with sample.sized():
        sample.save(trial.folder, str(resolve_placement(trial.placement)[0]))


def time_engine(trial: Trial) -> tuple[Row, dict[int, Row]]:
    """What loading took, and the figures for each number of robots."""
    device, _ = resolve_placement(trial.placement)
    options = EngineOptions(policy=str(trial.folder), **asdict(trial.placement))
    counter = CountingDevice(device)
    with trial.sample().sized(), overridden(cuda_backend, "device_for", lambda _: counter):
        resident_mb = _memory_mb("VmRSS")
        started = time.perf_counter()
        engine = PolicyRunner(load_placed_policy(options), max_batch=max(trial.robots))
        load_s = time.perf_counter() - started
    peak_mb = _memory_mb("VmHWM")
    load = {
        "path": engine.path,
        "load_s": load_s,
        "weights_mb": sum(file.stat().st_size for file in trial.folder.glob("model*.safetensors")) / MEGABYTE,
        "host_peak_mb": peak_mb and resident_mb and peak_mb - resident_mb,
    }
    return load, {count: _time_chunks(engine, trial, count, counter) for count in trial.robots}


def _time_chunks(engine: PolicyRunner, trial: Trial, count: int, counter: CountingDevice) -> Row:
    requests = trial.requests(engine.spec, count)
    sessions = [engine.open_session(TASK) for _ in requests]
    for session in sessions:
        session.spec = trial.framed(engine.spec)
    passes: list[int] = []
    ms = plain_ms = _median_ms(lambda: passes.extend(chunk.passes for chunk in serve(engine, sessions, requests)))
    for session in sessions:
        session.depth = 0
    if getattr(engine.policy, "tolerance", 0):
        plain_ms = _median_ms(lambda: serve(engine, sessions, requests))
    host_ms = waits = None
    if counter.has_graphs:
        with counter.skipping_replays():
            host_ms = _median_ms(lambda: serve(engine, sessions, requests))
            waits = counter.count(lambda: serve(engine, sessions, requests))["waits"]
    return {"ms": ms, "passes": mean(passes), "plain_ms": plain_ms, "host_ms": host_ms, "waits": waits}


def time_lerobot(trial: Trial, compiled: bool) -> dict[int, float]:
    """The milliseconds for each number of robots that it can serve as one batch."""
    device, dtype = resolve_placement(trial.placement)
    if compiled and not trial.family.compiles(trial.folder):
        return {}
    with trial.sample().sized():
        call = trial.family.direct_call(trial.folder, str(device), dtype, compiled=compiled)
    spec = trial.family.describe(trial.folder).spec
    ms = {}
    for count in trial.robots:
        requests = trial.requests(spec, count)
        try:
            ms[count] = _median_ms(lambda: call(requests), WARM_ROUNDS if compiled else 1)  # noqa: B023
        except Exception as error:  # Its memory or its compiler may fail, and the other figures still stand.
            if not (compiled or isinstance(error, torch.OutOfMemoryError)):
                raise
            logging.getLogger(__name__).warning("LeRobot's %s failed for %d: %s", trial.kind, count, named(error))
    return ms


def _median_ms(call: Callable[[], object], warm_rounds: int = 1) -> float:
    """Each call ends with its chunks on the host, so a GPU has finished."""
    for _ in range(warm_rounds):
        call()
    seconds: list[float] = []
    while len(seconds) < ROUNDS and sum(seconds) < PATIENCE_S:
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    return 1000 * median(seconds)


def _memory_mb(name: str) -> float | None:
    """Only Linux has these. The portable `ru_maxrss` would start at the parent's peak."""
    status = Path("/proc/self/status")
    found = re.search(rf"{name}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return int(found[1]) / 1024 if found else None
