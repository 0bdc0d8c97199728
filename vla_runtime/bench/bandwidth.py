"""The machine's limit on plain decoding: each token reads every weight once. And how near a draft model gets."""

import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from vla_runtime.backends.base import completed
from vla_runtime.backends.memory import Arena
from vla_runtime.models.loading import AnyNetwork
from vla_runtime.models.model import Model
from vla_runtime.speculation.draft import Draft
from vla_runtime.speculation.drafters.model import ModelDrafter
from vla_runtime.speculation.sequence import Sequence

READ_BYTES = 2**30  # far beyond any cache
READINGS = 6
STEPS, STEP_CONTEXT = 300, 100


def decoding_limit(network: AnyNetwork) -> dict[str, float]:
    bandwidth = read_bandwidth(network.backend.device)
    return {
        "weights_gb": network.weight_bytes / 1e9,
        "bandwidth_gb_per_s": bandwidth / 1e9,
        "tokens_per_second": bandwidth / network.weight_bytes,
    }


def draft_step_ms(model: Model) -> float:
    """The median time to draft a token after a short prompt: the pass, the choice and its probability."""
    drafter, seconds = ModelDrafter(model, model.vocabulary), []
    sequence = Sequence(prompt=[0] * min(STEP_CONTEXT, model.context_tokens - 1), max_tokens=1)
    for _ in range(STEPS):
        started = time.perf_counter()
        completed(drafter.extend({sequence: Draft("")}))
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
