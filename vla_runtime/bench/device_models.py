"""Random weights in real models' shapes, and how much work each kind of device is given."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from vla_runtime.backends.base import Backend

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "tiny": (512, 128, 256, 2, 2, 1),
    "135m": (49152, 576, 1536, 30, 9, 3),
    "1.7b": (49152, 2048, 8192, 24, 32, 32),
}


@dataclass(frozen=True, kw_only=True)
class Workload:
    context_tokens: int = 2048
    checked_prompts: tuple[int, ...] = (3, 32, 61, 90, 119, 148)  # Their lengths.
    checked_tokens: int = 40
    # Sequences, rows for each, and tokens before them: a step, drafts, a tenfold context, tenfold sessions, a prompt.
    passes: tuple[tuple[int, int, int], ...] = (
        (1, 1, 100),
        (1, 4, 100),
        (1, 8, 100),
        (1, 16, 100),
        (1, 1, 1000),
        (10, 1, 100),
        (1, 256, 0),
    )
    timings: int = 9  # Of each pass.
    requests: tuple[int, ...] = (1, 32)  # How many are decoded at once.
    prompt_tokens: int = 280
    steps: int = 200
    times_heads: bool = True


ON_GPU = Workload()
ON_CPU = Workload(prompt_tokens=32, steps=16)
# Triton's interpreter takes some 20 ms for a row in a layer. Its times mean nothing, and this only shows that all runs.
INTERPRETED = Workload(
    context_tokens=16,
    checked_prompts=(1, 3),
    checked_tokens=5,
    passes=((1, 1, 2),),
    timings=1,
    requests=(1, 2),
    prompt_tokens=1,
    steps=2,
    times_heads=False,
)


def workload_for(backend: Backend) -> Workload:
    if backend.device.type != "cpu":
        return ON_GPU
    return INTERPRETED if backend.name == "cuda" else ON_CPU


def random_model(shape: str, spread: float, context_tokens: int, device: torch.device, dtype: torch.dtype) -> Any:
    """The same arguments give the same weights. They are made on the device, which for a GPU is far quicker."""
    torch.manual_seed(0)
    others = {"initializer_range": spread, "max_position_embeddings": context_tokens, "eos_token_id": None}
    config = LlamaConfig.from_dict(dict(zip(SIZES, SHAPES[shape], strict=True)) | others)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def random_prompt(length: int, vocabulary: int, seed: int) -> list[int]:
    return torch.randint(vocabulary, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
