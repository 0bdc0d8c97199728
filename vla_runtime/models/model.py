"""A network made ready to serve: with its KV cache, a back end that has passed its check, and a model of its costs."""

import logging
import time
from collections.abc import Callable, Collection, Generator
from itertools import islice

import torch
from torch import Tensor

from vla_runtime.backends.base import Executor, Stage, completed
from vla_runtime.backends.batch import BLOCK_TOKENS, Batch, BlockTable, Segment
from vla_runtime.backends.cache import KVCache, Taps
from vla_runtime.backends.choices import Choices, Sampled
from vla_runtime.backends.reference.backend import TorchExecutor
from vla_runtime.common.exclusive import engine_held
from vla_runtime.config import Batching
from vla_runtime.errors import DecodeError, named
from vla_runtime.models import budget, checks
from vla_runtime.models.blocks import BlockPool, blocks_for
from vla_runtime.models.costs import CostModel, PassSize
from vla_runtime.models.limits import check_ids
from vla_runtime.models.loading import AnyNetwork

MAX_PREFILL_ROWS = 504  # A longer prompt goes in chunks, which bounds a pass's memory.
MEMORY_SHARE = 0.25  # A cache that is given no size may take this share of the free memory.
TIMED_ROWS = (1, 2, 4, 8, 16, 32)
TIMING_S = 0.1  # The sizes are timed again while this lasts.
TIMED_WEIGHT_BYTES = 2**28  # A larger model is timed on as many layers as hold this much, which is beyond any cache.
# For runs that must repeat, and for Triton's interpreter: the shape of a small policy's costs, in seconds by rows.
FIXED_COSTS = {1: 0.001, 32: 0.002}

# A pass hands control back with the predicted seconds of its next slice, or with IN_FLIGHT while a GPU works.
Progress = float | Stage


class Model:
    """Several of these may share one network's weights."""

    def __init__(
        self,
        network: AnyNetwork,
        cache_blocks: int | None = None,
        start_blocks: int = 0,
        max_batch: int = Batching.max_batch,
        memory_option: str = "--max-batch",
        costs: CostModel | None = None,
        taps: Collection[int] = (),
    ) -> None:
        """A cache on a CPU grows from `start_blocks` as the load needs it. On a GPU it has its full size at once."""
        self.network = network
        self.vocabulary = network.vocabulary
        self.context_tokens = network.context_tokens
        self.device = network.backend.device
        self.dtype = network.backend.dtype
        self.layer_count = len(network.windows)
        self.clock: Callable[[], float] = time.perf_counter
        self.busy_s = 0.0  # The time that all its passes have taken so far.
        if cache_blocks is None:
            cache_blocks = _default_blocks(network, max_batch)
        is_fixed = budget.is_allocated_once(network)
        self.pool = BlockPool(cache_blocks, cache_blocks if is_fixed else start_blocks)
        if taps:
            network.allow_taps()
        kept = Taps(tuple(sorted(set(taps))), network.hidden_size)
        self.cache = KVCache(network.cache_shapes, self.device, self.dtype, self._slots(), kept)
        size = budget.gigabytes(self.cache.slots // BLOCK_TOKENS * budget.block_bytes([network]))
        needs = f"a KV cache of {size} and its passes, beside {budget.gigabytes(network.weight_bytes)} of weights"
        without_graphs = " --backend torch also spares the graphs' memory." if network.backend.name == "cuda" else ""
        with budget.memory_for(needs, self.device, f"Lower {memory_option}.{without_graphs}"):
            if is_fixed:
                self.cache.allocate()
            self.executor = self._checked_executor(max_batch)
            self.costs = costs or self._measure_costs()

    @property
    def backend(self) -> str:
        return self.executor.backend

    @property
    def path(self) -> str:
        """How it is run, for reports."""
        layers = ", in transformers' layers" if self.network.weights is None else ""
        return f"{self.backend} back end, {self.executor.method}{layers}"

    def run(
        self, segments: list[Segment], choices: Choices, sliced: bool = False
    ) -> Generator[Progress, None, Sampled]:
        """One pass, which caches every row and moves the tables on. Each table must already have room for its rows.

        If `sliced`, it hands control back before it starts and, on a CPU, after each layer.
        """
        batch = Batch(segments)
        self._check(batch)
        self.cache.slots = self._slots()
        if sliced:
            slice_s = self.costs.seconds(_size_of(batch)) / self.slices_in_a_pass
            yield slice_s
        steps = self.executor.run(batch, choices, sliced and self.executor.can_slice)
        seconds = 0.0
        started = self.clock()
        try:
            while True:
                if next(steps) is Stage.IN_FLIGHT:
                    yield Stage.IN_FLIGHT
                else:
                    seconds += self.clock() - started
                    yield slice_s
                    started = self.clock()
        except StopIteration as stop:
            sampled: Sampled = stop.value
        seconds += self.clock() - started
        self.busy_s += seconds
        if self.costs.is_due(batch.rows):
            self.costs.observe(_size_of(batch), seconds)
        for segment, (_, rows, cached) in zip(segments, batch.spans, strict=True):
            segment.table.length = cached + rows
        return sampled

    @property
    def slices_in_a_pass(self) -> int:
        return self.layer_count if self.executor.can_slice else 1

    def logits(self, segments: list[Segment]) -> Tensor:
        """Makes room for the segments and runs them, for a caller that wants no tokens chosen."""
        for segment in segments:
            if not self.pool.reserve(segment.table, segment.table.length + segment.rows):
                raise DecodeError("The KV cache is full.")
        count = sum(segment.logit_rows for segment in segments)
        return completed(self.run(segments, Choices([0] * count, [1] * count))).logits().clone()

    def _slots(self) -> int:
        return max(self.pool.capacity_blocks, checks.PROBE_BLOCKS) * BLOCK_TOKENS

    def _check(self, batch: Batch) -> None:
        """Kernels trust their indices. On a GPU a bad one would end every sequence, and our use of the device."""
        longest = batch.longest
        if batch.has_rope_positions:
            longest = max(longest, int(batch.rope_positions().max()) + 1)
        if longest > self.context_tokens:
            raise DecodeError(f"Position {longest} is past the model's context of {self.context_tokens}.")
        if batch.embeddings or min(batch.tokens) < 0 or max(batch.tokens) >= self.vocabulary:
            check_ids([token for segment in batch.segments for token in segment.tokens], self.vocabulary)

    def _checked_executor(self, max_batch: int) -> Executor:
        """The back end's own executor if it compiles and agrees with torch's. Otherwise it says so, and gives that."""
        network = self.network
        try:
            executor = network.backend.executor(network, self.cache, self.context_tokens, max_batch)
            if (problem := checks.backend_problem(network, executor)) is None:
                return executor
        except (torch.OutOfMemoryError, DecodeError):
            raise
        except Exception as error:  # A compiler or a driver may raise anything.
            problem = f"failed ({named(error)})"
        logging.getLogger(__name__).warning(
            "Using the torch back end, which is slower: the %s back end %s.", network.backend.name, problem
        )
        return TorchExecutor(network, self.cache)

    def _measure_costs(self) -> CostModel:
        """A first look at what rows cost. Every pass after this corrects it."""
        padded_rows = self.executor.padded_rows
        if padded_rows and self.device.type == "cpu":
            return CostModel(FIXED_COSTS, learns=False)
        most_rows = min(self.context_tokens, self.cache.slots)
        sizes = sorted({min(rows, most_rows) for rows in padded_rows or TIMED_ROWS}, reverse=True)
        seconds = dict.fromkeys(sizes, float("inf"))
        until = time.perf_counter() + TIMING_S
        for _ in range(5):
            for rows in sizes:
                with engine_held():
                    seconds[rows] = min(seconds[rows], self._time_pass(rows))
            if time.perf_counter() > until:
                break
        return CostModel(seconds, padded_rows)

    def _time_pass(self, rows: int) -> float:
        logit_rows = min(rows, TIMED_ROWS[-1])
        batch = Batch([Segment(BlockTable(list(range(rows // BLOCK_TOKENS + 1))), [0] * rows, logit_rows)])
        choices = Choices([0] * logit_rows, [self.vocabulary] * logit_rows)
        layers = -(-self.layer_count * TIMED_WEIGHT_BYTES // max(self.network.weight_bytes, 1))
        started = time.perf_counter()
        weights = self.network.weights
        if weights is None or layers >= self.layer_count or not self.executor.can_slice:
            completed(self.executor.run(batch, choices, False))
            return time.perf_counter() - started
        list(islice(self.executor.run(batch, choices, True), layers))
        layer_bytes = (self.network.weight_bytes - weights.head.weight_bytes) / self.layer_count
        return (time.perf_counter() - started) * self.network.weight_bytes / (layers * layer_bytes)


def _default_blocks(network: AnyNetwork, max_batch: int) -> int:
    """A cache that grows may always hold one context. A policy has no option to raise it, and the host can swap."""
    if budget.is_allocated_once(network):
        return budget.cache_blocks([network], max_batch, None, MEMORY_SHARE)
    affordable = budget.free_bytes(network.backend.device) * MEMORY_SHARE // budget.block_bytes([network])
    return max(int(affordable), blocks_for(network.context_tokens))


def _size_of(batch: Batch) -> PassSize:
    context = sum(cached for _, _, cached in batch.spans)
    attended = sum(rows * (cached + rows // 2) for _, rows, cached in batch.spans)
    return PassSize(batch.rows, batch.rows - len(batch.logit_rows), len(batch.spans), context, attended)
