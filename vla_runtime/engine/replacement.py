"""Loads, checks and warms a policy on a thread of its own, while the engine serves the one that it is to replace."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace

import torch
from safetensors import SafetensorError, safe_open

from vla_runtime.backends.choose import resolve_placement
from vla_runtime.common import checkpoints, plugins
from vla_runtime.common.collector import collect_frozen
from vla_runtime.common.compatibility import Layout
from vla_runtime.common.exclusive import engine_held
from vla_runtime.common.overrides import overridden
from vla_runtime.config import EngineOptions
from vla_runtime.contracts import ChunkRequest
from vla_runtime.engine.policy import PolicyRunner
from vla_runtime.engine.warm_up import blank_request, run_chunks, time_chunks
from vla_runtime.errors import InputError
from vla_runtime.models import budget

LOAD_MEMORY = 1.3  # A load takes up to so many times the weights' size.
MAX_TRIALS = 8


@dataclass(frozen=True)
class Trial:
    """A request that a robot has really made."""

    robot: str
    layout: Layout
    request: ChunkRequest


def load_replacement(options: EngineOptions) -> PolicyRunner:
    """The options are those of `swap_options`."""
    if checkpoints.is_checkpoint(options.policy):
        _check_memory(options)
    with _guarding_default_dtype():
        return PolicyRunner.load(options, fingerprinted=True)


def swap_options(options: EngineOptions, ref: str) -> EngineOptions:
    """A swap's reference comes over the network, so it may name weights or an installed policy, and never code."""
    if checkpoints.is_checkpoint(ref):
        location = checkpoints.locate(ref)
        if location.downloaded_to is None:
            # A running training moves its link named last, and the fingerprint must be that of what was loaded.
            ref = str(location.folder.resolve())
    elif not plugins.is_named("policy", ref):
        raise InputError(
            f"{ref!r} is no checkpoint's folder on the engine's machine, Hugging Face id or installed policy. "
            "A swap never runs code that it is given, so module:factory needs a restart."
        )
    # The consent to run a checkpoint's own code was given for the old one, and a head was trained for that.
    kept = {name: value for name, value in options.policy_options.items() if name != "trust_remote_code"}
    return replace(options, policy=ref, policy_options=kept, draft=None)


def warm_replacement(runner: PolicyRunner, trials: Sequence[Trial]) -> None:
    """Every chunk must be whole and finite. Without any robot's request, it is tried on a blank one."""
    for number, trial in enumerate(trials[:MAX_TRIALS]):
        try:
            # The first chunk may compile, so the engine is not held for it.
            run_chunks(runner, _without_prefix(trial.request), trial.layout, 1, engine_held if number else nullcontext)
        except Exception as error:  # A policy's own check of the task may raise anything.
            raise InputError(f"It fails on what the robot {trial.robot} last saw. {error}") from error
    try:
        if trials:
            chunk_s = time_chunks(runner, _without_prefix(trials[0].request), trials[0].layout)
        else:
            chunk_s = time_chunks(runner, blank_request(runner))
    except InputError as error:
        raise InputError(f"It fails its warm-up. {error}") from error
    runner.meter.start_from(chunk_s)


def _without_prefix(request: ChunkRequest) -> ChunkRequest:
    return replace(request, prefix=request.prefix[:0], prefix_steps=0)


def _check_memory(options: EngineOptions) -> None:
    """Running out of it would fail the serving policy's chunks on a GPU, and end the whole process on a CPU."""
    location = checkpoints.locate(options.policy)
    if location.downloaded_to and (
        problems := checkpoints.describe_before_weights(location, options.policy_options).problems
    ):
        raise problems[0]
    location.fetch_weights()
    parameters = 0
    for file in location.folder.glob(checkpoints.WEIGHT_FILES):
        # The loader has the better words for a file that is damaged.
        with suppress(SafetensorError, OSError), safe_open(file, "pt") as weights:
            parameters += sum(math.prod(weights.get_slice(name).get_shape()) for name in weights.offset_keys())
    device, dtype = resolve_placement(options)
    needed = LOAD_MEMORY * parameters * dtype.itemsize
    if needed > budget.free_bytes(device):
        collect_frozen()  # A policy that was swapped away may still be there.
    if needed > (free := budget.free_bytes(device)):
        raise InputError(
            f"It needs about {budget.gigabytes(needed)} beside the old one, and {device} has {budget.gigabytes(free)} "
            "free. Restart the engine with it instead."
        )


@contextmanager
def _guarding_default_dtype() -> Iterator[None]:
    """transformers changes the default for all threads while it builds a model, which would change the actions."""
    usual = torch.get_default_dtype()
    set_default_dtype = torch.set_default_dtype
    loader = threading.current_thread()
    with ExitStack() as holding:

        def guarded(dtype: torch.dtype) -> None:
            is_loader = threading.current_thread() is loader
            if is_loader and dtype != usual:
                holding.enter_context(engine_held())
            set_default_dtype(dtype)
            if is_loader and dtype == usual:
                holding.close()

        try:
            with overridden(torch, "set_default_dtype", guarded):
                yield
        finally:
            set_default_dtype(usual)
