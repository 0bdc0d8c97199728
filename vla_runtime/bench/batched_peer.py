"""transformers' batched generation. It runs in a worker process, so that its memory is its own."""

import time
from functools import cache
from typing import Any

from vla_runtime.bench.text_contenders import encode

MODES = ("padded", "continuous")


def time_batch(
    model: str, device: str, dtype: str, mode: str, prompts: list[str], max_tokens: int
) -> tuple[int, float]:
    """Greedy. Returns the tokens written, up to each end token, and the seconds."""
    import torch
    from transformers import ContinuousBatchingConfig, GenerationConfig

    checkpoint, network = _load(model, device, dtype)
    ids, ends = [encode(checkpoint, prompt) for prompt in prompts], sorted(checkpoint.stop_tokens)
    config = GenerationConfig(max_new_tokens=max_tokens, do_sample=False, eos_token_id=ends or None, pad_token_id=0)
    longest, started = max(map(len, ids)), time.perf_counter()
    if mode == "continuous":
        blocks = len(ids) * ((longest + max_tokens) // 32 + 2)
        paging = ContinuousBatchingConfig(block_size=32, num_blocks=blocks, max_batch_tokens=512)
        results = network.generate_batch(ids, config, continuous_batching_config=paging, progress_bar=False)
        outputs = [result.generated_tokens for result in results.values()]
    else:
        padded = torch.tensor([[-1] * (longest - len(own)) + own for own in ids], device=network.device)
        out = network.generate(padded.clamp(min=0), config, attention_mask=(padded >= 0).long())
        outputs = out[:, longest:].tolist()
    seconds = time.perf_counter() - started
    return sum(next((i for i, token in enumerate(own, 1) if token in ends), len(own)) for own in outputs), seconds


@cache
def _load(model: str, device: str, dtype: str) -> tuple[Any, Any]:
    from transformers import AutoModelForCausalLM

    from vla_runtime.backends.choose import resolve_device
    from vla_runtime.text.checkpoint import Checkpoint

    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return Checkpoint(model), network.to(resolve_device(device))
