"""Times single passes, and whole steps of decoding by our runner and by transformers."""

import time
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor

from vla_runtime.backends.base import completed
from vla_runtime.backends.batch import BlockTable, Segment
from vla_runtime.backends.choices import Choices
from vla_runtime.bench.device_checks import require_no_errors
from vla_runtime.bench.device_models import Workload, random_prompt
from vla_runtime.common.collector import frozen_heap
from vla_runtime.models import budget
from vla_runtime.models.blocks import blocks_for
from vla_runtime.models.model import MAX_PREFILL_ROWS, Model
from vla_runtime.runners.tokens import TokenRunner
from vla_runtime.speculation.sequence import Sequence

HEAD_START_TOKENS = 128  # The first requests decode while the others' prompts go in, and need room for that.


def blocks_for_passes(workload: Workload) -> int:
    return max(sequences * blocks_for(rows + context) for sequences, rows, context in workload.passes)


def blocks_for_decoding(workload: Workload) -> int:
    return max(workload.requests) * blocks_for(workload.prompt_tokens + workload.steps + HEAD_START_TOKENS)


def time_pass(models: list[Model], size: tuple[int, int, int], timings: int) -> dict[str, float]:
    """The models take turns. The first is the chosen back end's, and the last is torch's."""
    sequences, rows, context = size
    tables = {model: [_prefilled(model, context, rows) for _ in range(sequences)] for model in models}
    seconds: dict[Model, list[float]] = {model: [] for model in models}
    logit_rows = rows if context else 1
    for _ in range(timings):
        for model in models:
            segments = [Segment(BlockTable(table.blocks, context), [2] * rows, logit_rows) for table in tables[model]]
            choices = Choices([0] * sequences * logit_rows, [model.vocabulary] * sequences * logit_rows)
            started = time.perf_counter()
            completed(model.run(segments, choices))
            seconds[model].append(time.perf_counter() - started)
    cache_bytes = models[0].pool.used_blocks * budget.block_bytes([models[0].network])
    for model in models:
        for table in tables[model]:
            model.pool.release(table)
    return {
        "sequences": sequences,
        "rows": rows,
        "context": context,
        "ms": 1000 * median(seconds[models[0]]),
        "portable_ms": 1000 * median(seconds[models[-1]]),
        "cache_mb": cache_bytes / budget.MEGABYTE,
    }


def our_steps_s(model: Model, requests: int, workload: Workload) -> list[float]:
    """Each step gives every request one token, without speculation. It counts all the host's work, and no warm-up."""
    runner = TokenRunner(model)
    prompts = _prompts(requests, model.vocabulary, workload)
    sequences = [Sequence(prompt=prompt, max_tokens=model.context_tokens) for prompt in prompts]
    for sequence in sequences:
        runner.add(sequence)
    with frozen_heap():
        while not all(sequence.output or sequence.finish_reason for sequence in sequences):
            runner.step()
        times = [time.perf_counter()]
        for _ in range(workload.steps):
            runner.step()
            times.append(time.perf_counter())
    require_no_errors(sequences)
    for sequence in sequences:
        runner.cancel(sequence)
    return [end - start for start, end in pairwise(times)]


def transformers_steps_s(module: Any, requests: int, workload: Workload) -> list[float]:
    """The same steps in `generate`, with its defaults."""
    ids = torch.tensor(_prompts(requests, module.config.vocab_size, workload), device=module.device)
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": workload.steps + 1}
    if not ids.is_cpu:
        # Where torch attends with cuDNN, it builds a plan for each new length. A warm server has them already.
        module.generate(ids, **options)
    streamer = _Stopwatch()
    with frozen_heap():
        module.generate(ids, streamer=streamer, **options)
    return [end - start for start, end in pairwise(streamer.times[1:])]


class _Stopwatch:
    """`generate` hands a streamer the prompt, and then each step's tokens once they are on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _prompts(requests: int, vocabulary: int, workload: Workload) -> list[list[int]]:
    """They differ, so that no two requests share their keys."""
    return [random_prompt(workload.prompt_tokens, vocabulary, seed) for seed in range(requests)]


def _prefilled(model: Model, context: int, spare: int) -> BlockTable:
    table = BlockTable()
    model.pool.reserve(table, context + spare)
    while table.length < context:
        chunk = [1] * min(context - table.length, MAX_PREFILL_ROWS)
        completed(model.run([Segment(table, chunk, 0)], Choices()))
    return table
