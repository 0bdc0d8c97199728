"""Checks and times the core on one device, on random weights of real models' shapes. It downloads nothing."""

import copy
import time
import warnings
from statistics import median
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from vla_runtime.bench.bandwidth import decoding_limit
from vla_runtime.common.progress import OnProgress
from vla_runtime.decode.acceptance import Guess
from vla_runtime.decode.batch import Feed
from vla_runtime.decode.blocks import BLOCK_TOKENS, BlockTable
from vla_runtime.decode.decoder import Decoder
from vla_runtime.decode.devices import INT8, resolve_device, resolve_dtype
from vla_runtime.decode.runner import PREFILL_ROWS, Runner
from vla_runtime.decode.sampling import Sampling
from vla_runtime.decode.sequence import Sequence
from vla_runtime.errors import EngineError

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "tiny": (512, 128, 256, 2, 4, 2),
    "135m": (49152, 576, 1536, 30, 9, 3),
    "1.7b": (49152, 2048, 8192, 24, 32, 32),
}
# Sequences, rows for each, and tokens before them: a step, drafts, a tenfold context, tenfold sessions, a prompt.
PASSES = ((1, 1, 100), (1, 4, 100), (1, 8, 100), (1, 16, 100), (1, 1, 1000), (10, 1, 100), (1, 256, 0))
TIMINGS, CHECKED_TOKENS = 9, 40


class Knowing:
    """Drafts the answer, with every third token wrong and the right one on a branch."""

    def __init__(self, answer: list[int]) -> None:
        self._answer = answer

    def propose(self, sequence: Sequence, depth: int) -> Guess:
        right = self._answer[len(sequence.output) :][:3]
        if len(right) < 3:
            return Guess("knowing", right, [0] * len(right))
        return Guess("knowing", [*right[:2], right[2] ^ 1, right[2]], [0] * 4, [-1, 0, 1, 1])

    def observe(self, sequence: Sequence, predicted: list[int]) -> None:
        pass


def measure(
    *, on_progress: OnProgress, shape: str = "135m", device: str = "auto", dtype: str = "auto", portable: bool = False
) -> dict[str, Any]:
    place = resolve_device(device)
    precision = resolve_dtype(dtype, place)
    exactness = [_exactness(place, own, portable) for own in dict.fromkeys((torch.float32, precision))]
    if not all(exactness[0][name] == 1 for name in ("plain_equals_transformers", "speculated_equals_plain")):
        raise EngineError(f"Decoding is not exact on this device: {exactness[0]}. Try --portable, and tell us.")
    on_progress("checks", 1, 1)
    ways = dict.fromkeys((portable, True))
    int8 = dtype == INT8
    runners = [
        Runner(_model(shape, 0.02).bfloat16(), place, precision, portable=own, rounding="int8" if int8 else None)
        for own in ways
    ]
    passes = []
    for done, size in enumerate(PASSES, 1):
        passes.append(dict(zip(("sequences", "rows", "context"), size, strict=True)) | _time(runners, *size))
        on_progress("passes", done, len(PASSES))
    paths = {"path": runners[0].path, "portable_path": runners[-1].path}
    return {"shape": shape, **paths, "exactness": exactness, "passes": passes, "limit": decoding_limit(runners[0])}


def _model(shape: str, spread: float) -> Any:
    torch.manual_seed(0)
    others = {"initializer_range": spread, "max_position_embeddings": 2048, "eos_token_id": None}
    config = LlamaConfig.from_dict(dict(zip(SIZES, SHAPES[shape], strict=True)) | others)
    return AutoModelForCausalLM.from_config(config).eval()


def _exactness(device: torch.device, dtype: torch.dtype, portable: bool) -> dict[str, Any]:
    """The shares of sequences that agree. Only in float32 must they be 1: in 16 bits near-ties fall either way."""
    model = _model("tiny", 0.2)  # wide weights, or it would repeat two tokens
    stock, decoder = copy.deepcopy(model).to(device), Decoder(Runner(model, device, dtype, portable=portable))
    prompts = [list(range(n, 30 * n + 3)) for n in range(6)]
    samplings = [Sampling(temperature=0.9 * (n % 2), top_p=0.9, seed=n) for n in range(6)]

    def begun(n: int, **more: Any) -> Sequence:
        decoder.add(own := Sequence(prompt=prompts[n], max_tokens=CHECKED_TOKENS, sampling=samplings[n], **more))
        return own

    def finished(*sequences: Sequence) -> list[list[int]]:
        while decoder.sequences:
            decoder.step()
        return [sequence.output for sequence in sequences]

    plain = [finished(begun(n))[0] for n in range(6)]
    together = [begun(n, drafter=Knowing(plain[n]), depth=4) for n in range(6)]
    for _ in range(5):
        decoder.step()
    waits = _waits_in_a_step(decoder) if device.type == "cuda" else None
    speculated = finished(*together)
    ids = [torch.tensor([prompt], device=device) for prompt in prompts[::2]]
    theirs = [stock.generate(own, attention_mask=own * 0 + 1, max_new_tokens=CHECKED_TOKENS) for own in ids]
    same = [out[0, -CHECKED_TOKENS:].tolist() == ours for out, ours in zip(theirs, plain[::2], strict=True)]
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "path": decoder.runner.path,
        "plain_equals_transformers": sum(same) / len(same),
        "speculated_equals_plain": sum(a == b for a, b in zip(speculated, plain, strict=True)) / len(plain),
        "host_waits_in_a_step": waits,
    }


def _waits_in_a_step(decoder: Decoder) -> int:
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            decoder.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


def _time(runners: list[Runner], sequences: int, rows: int, context: int) -> dict[str, float]:
    """The runners take turns. The median leaves out the passes that record and check a graph."""
    tables, seconds = [[BlockTable() for _ in range(sequences)] for _ in runners], [list[float]() for _ in runners]
    for runner, own in zip(runners, tables, strict=True):
        for table in own:
            while table.length < context:
                runner.forward([Feed(table, [1] * min(context - table.length, PREFILL_ROWS), 0)])
    for _ in range(TIMINGS):
        for runner, own, timings in zip(runners, tables, seconds, strict=True):
            for table in own:
                table.length = context
            started = time.perf_counter()
            runner.forward([Feed(table, [2] * rows, rows if context else 1) for table in own])[0][0, 0].item()
            timings.append(time.perf_counter() - started)
    cache_bytes = runners[0].cache.pool.used_blocks * BLOCK_TOKENS * runners[0].token_bytes
    for runner, own in zip(runners, tables, strict=True):
        for table in own:
            runner.cache.pool.release(table)
    return {"ms": 1000 * median(seconds[0]), "portable_ms": 1000 * median(seconds[-1]), "cache_mb": cache_bytes / 2**20}
