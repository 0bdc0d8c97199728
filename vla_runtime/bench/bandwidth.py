"""The machine's limit on plain decoding: each token reads every weight once. And how near a draft model gets."""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from vla_runtime.decode.acceptance import Guess
from vla_runtime.decode.draft_model import ModelDrafter
from vla_runtime.decode.kernels.arena import Arena
from vla_runtime.decode.runner import Runner
from vla_runtime.decode.sequence import Sequence

READ_BYTES = 2**30  # far beyond any cache
READINGS = 6
STEPS, STEP_CONTEXT = 300, 100


def decoding_limit(runner: Runner) -> dict[str, float]:
    bandwidth = read_bandwidth(runner.device)
    return {
        "weights_gb": runner.weight_bytes / 1e9,
        "bandwidth_gb_per_s": bandwidth / 1e9,
        "tokens_per_second": bandwidth / runner.weight_bytes,
    }


def draft_step_ms(runner: Runner) -> float:
    """The median time to draft a token after a short prompt: the pass, the choice and its probability."""
    drafter, seconds = ModelDrafter(runner, runner.vocabulary), []
    sequence = Sequence(prompt=[0] * min(STEP_CONTEXT, runner.context_tokens - 1), max_tokens=1)
    for _ in range(STEPS):
        started = time.perf_counter()
        drafter.extend({sequence: Guess("")})
        seconds.append(time.perf_counter() - started)
    drafter.release(sequence)
    return 1000 * median(seconds)


def read_bandwidth(device: torch.device) -> float:
    """Bytes a second, on all of torch's threads: the best that any of three of its reductions reaches."""
    memory = (
        Arena().take(READ_BYTES) if device.type == "cpu" else torch.empty(READ_BYTES, dtype=torch.uint8, device=device)
    )
    floats, best_s = memory.view(torch.float32).fill_(1), float("inf")
    ways: list[Callable[[Tensor], Tensor]] = [torch.sum, torch.amax, lambda x: x.view(-1, 4096) @ x[:4096]]
    for read in ways * READINGS:
        started = time.perf_counter()
        read(floats).sum().item()
        best_s = min(best_s, time.perf_counter() - started)
    return READ_BYTES / best_s
