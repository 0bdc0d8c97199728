"""Checks and times a back end on one device, on random weights of real models' shapes. It downloads nothing."""

import time
from collections.abc import Sequence
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch

from vla_runtime.backends.base import Backend
from vla_runtime.backends.choose import INT8, make_backend, resolve_placement
from vla_runtime.bench import device_policies
from vla_runtime.bench import device_timing as timing
from vla_runtime.bench.bandwidth import decoding_limit
from vla_runtime.bench.device_checks import DeviceChecks
from vla_runtime.bench.device_heads import time_heads
from vla_runtime.bench.device_models import Workload, random_model, workload_for
from vla_runtime.common import extras
from vla_runtime.common.progress import OnProgress
from vla_runtime.config import Placement
from vla_runtime.errors import EngineError, InputError
from vla_runtime.models import budget
from vla_runtime.models.denoiser import MAX_ROWS
from vla_runtime.models.loading import from_module
from vla_runtime.models.model import Model

SPREAD = 0.02
FLOAT32_TOLERANCE = 2e-4  # For the logits' distance from the torch back end's, as a share of their length.
SMALLER = "Choose a smaller --shape."


def measure(
    *,
    on_progress: OnProgress,
    shape: str = "135m",
    policies: Sequence[str] | None = None,
    robots: Sequence[int] = device_policies.ROBOTS,
    compiles: bool = True,
    **options: Any,
) -> dict[str, Any]:
    """The options are those of `Placement`. By default, policies are timed only on a GPU, and if LeRobot is there."""
    placement = Placement(**options)
    if not all(0 < count <= MAX_ROWS for count in robots):
        raise InputError(f"Give 1 to {MAX_ROWS} robots, not {' and '.join(map(str, robots))}.")
    if policies is None:
        is_gpu = resolve_placement(placement)[0].type == "cuda"
        policies = device_policies.POLICIES if is_gpu and find_spec("lerobot") and placement.dtype != INT8 else ()
    if policies:
        extras.require("lerobot")
    # The policies go first, while this process holds none of the device's memory.
    timed = device_policies.measure(policies, robots, shape == "tiny", compiles, placement, on_progress)
    return _measure_text(shape, placement, on_progress) | (timed if policies else {})


def _measure_text(shape: str, placement: Placement, on_progress: OnProgress) -> dict[str, Any]:
    device, dtype = resolve_placement(placement)
    backend = make_backend(placement.wanted_backend, device, dtype, "int8" if placement.dtype == INT8 else None)
    workload = workload_for(backend)
    exactness, step_counts = _check(backend, workload)
    on_progress("checks", 1, 1)

    with budget.memory_for(f"the {shape} shape", device, SMALLER):
        theirs = _time_transformers(shape, backend, workload)
        on_progress("transformers", 1, 1)
        blocks = timing.blocks_for_passes(workload)
        model, load_s = _load(shape, backend, workload, max(blocks, timing.blocks_for_decoding(workload)))
        _require_backend(model, backend)
        decoding = [_time_decoding(model, requests, workload, theirs[requests]) for requests in workload.requests]
        on_progress("decoding", 1, 1)
        models = [model]
        if backend.name != "torch":
            models.append(_load(shape, make_backend("torch", device, dtype), workload, blocks)[0])
        passes = []
        for done, size in enumerate(workload.passes, 1):
            passes.append(timing.time_pass(models, size, workload.timings))
            on_progress("passes", done, len(workload.passes))
        heads = time_heads(model.network, workload) if workload.times_heads else []
        limit = decoding_limit(model.network)
    return {
        "shape": shape,
        "backend": model.backend,
        "path": model.path,
        "portable_path": models[-1].path,
        "load_s": load_s,
        "exactness": exactness,
        "step_counts": step_counts,
        "decoding": decoding,
        "passes": passes,
        "heads": heads,
        "limit": limit,
    }


def _check(backend: Backend, workload: Workload) -> tuple[list[dict[str, Any]], list[dict[str, int]]]:
    """Exactness in float32 and in the chosen dtype, and the counts for a step in the chosen dtype."""
    exactness: list[dict[str, Any]] = []
    for dtype in dict.fromkeys((torch.float32, backend.dtype)):
        unrounded = make_backend(backend.name, backend.device, dtype)
        checks = DeviceChecks(unrounded, workload)
        _require_backend(checks.model, unrounded)
        step_counts = checks.step_counts()
        waits = max(row["waits"] for row in step_counts) if step_counts else None
        exactness.append(checks.exactness() | {"host_waits_in_a_step": waits})
    exact = exactness[0]
    tokens_agree = exact["plain_equals_transformers"] == exact["speculated_equals_plain"] == 1
    if not (tokens_agree and exact["difference_from_torch"] <= FLOAT32_TOLERANCE):
        raise EngineError(f"Decoding is not exact on this device: {exact}. Try --portable, and tell us.")
    return exactness, step_counts


def _require_backend(model: Model, backend: Backend) -> None:
    """A server goes on with torch's, but here that would be measured in the place of what was asked for."""
    if model.backend != backend.name:
        raise EngineError(
            f"The {backend.name} back end did not pass its check at load, for the reason in the warning above. "
            "Try --portable, and tell us."
        )


def _load(shape: str, backend: Backend, workload: Workload, blocks: int) -> tuple[Model, float]:
    """Also gives the seconds from the weights to a model that serves: for checks, compiling and recording."""
    # Published weights are bfloat16, which the cpu back end reads at half the cost.
    module = random_model(shape, SPREAD, workload.context_tokens, backend.device, torch.bfloat16)
    started = time.perf_counter()
    model = Model(from_module(module, backend), blocks, blocks, memory_option="--shape")
    return model, time.perf_counter() - started


def _time_transformers(shape: str, backend: Backend, workload: Workload) -> dict[int, float]:
    """The median seconds for a step, by the number of requests."""
    module = random_model(shape, SPREAD, workload.context_tokens, backend.device, backend.dtype)
    return {count: median(timing.transformers_steps_s(module, count, workload)) for count in workload.requests}


def _time_decoding(model: Model, requests: int, workload: Workload, transformers_s: float) -> dict[str, float]:
    seconds = timing.our_steps_s(model, requests, workload)
    return {
        "requests": requests,
        "prompt_tokens": workload.prompt_tokens,
        "steps": workload.steps,
        "step_ms": 1000 * median(seconds),
        "worst_over_median": max(seconds) / median(seconds),
        "transformers_step_ms": 1000 * transformers_s,
    }
